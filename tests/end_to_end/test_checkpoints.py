"""A run that is stopped in any way goes on as if it had not been."""

import resource
import signal
import subprocess
import time

import pytest
import torch
from torch import nn

from tests.end_to_end.kills import Victim, survive
from tests.end_to_end.reports import bits
from tests.end_to_end.wrappers import program
from tests.harness import LOCKSTEP, Results, assert_trained_alike, flags, layout, train


@pytest.fixture(scope="module")
def victim(tmp_path_factory):
    return Victim(tmp_path_factory.mktemp("victim"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def kept(out):
    return sorted(int(path.name.removeprefix("step-")) for path in (out / "checkpoints").iterdir())


def refused(victim, out, **options):
    return victim.exported.refused_run(victim.plan, victim.data, out, **{**victim.options, **options})


def test_resumes_inside_the_second_epoch(victim, out):
    victim.run(out, steps=11, checkpoint_every=4, resume=True)
    assert kept(out) == [8, 11]
    resumed = victim.run(out, epochs=3, resume=True)
    assert [row["step"] for row in resumed.metrics] == list(range(1, 25))
    assert bits(resumed) == bits(victim.run(epochs=3))


def test_kills_lose_nothing(victim):
    assert survive(victim, 12) >= 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signal_saves_and_exits(victim, out, number):
    process, metrics = victim.start(out, steps=10**7), out / "metrics.jsonl"
    while process.poll() is None and not (metrics.exists() and metrics.stat().st_size):
        time.sleep(0.002)
    process.send_signal(number)
    assert "--resume" in process.communicate(timeout=60)[1]
    assert process.returncode > 0
    steps = len(Results(out).metrics)
    assert kept(out) == [steps]
    assert bits(victim.run(out, steps=steps + 3, resume=True)) == bits(victim.run(steps=steps + 3))


@pytest.mark.parametrize(("zero", "split"), [(0, (1,)), (3, (1, 1, 1)), (1, (1,)), (0, (1, 1, 1))])
def test_loads_on_other_ranks_and_stages(export, out, zero, split):
    model = program(lambda self, x: (x * self.w).sin().sum(), w=nn.Parameter(torch.randn(5)))
    batches, recipe = [{"x": torch.randn(4, 5)} for _ in range(4)], {"optimizer": "adam", "lr": 0.1}
    exported = export(model, batches[0])
    data = exported.write(batches)
    exported.run(exported.compile(zero=2, **recipe), data, out, steps=2, checkpoint_every=2, **layout((1, 1)))
    resumed = exported.run(exported.compile(zero=zero, **recipe), data, out, steps=4, resume=True, **layout(split))
    assert_trained_alike(resumed, train(model, batches, **recipe), model.state_dict())


@pytest.mark.parametrize("damage", ["header", "manifest", "tensor", "cut", "missing"])
def test_damaged_newest_falls_back_on_the_one_before(victim, out, damage):
    victim.run(out, steps=6, checkpoint_every=3)
    part = max((out / "checkpoints/step-00000006").iterdir())
    contents = bytearray(part.read_bytes())
    contents[{"header": 20, "manifest": 90}.get(damage, -100)] ^= 1
    part.write_bytes(contents[:-200] if damage == "cut" else contents)
    if damage == "missing":
        part.unlink()
    message = victim.start(out, steps=9, resume=True).communicate()[1]
    assert part.name in message
    assert "Resuming after step 3" in message
    assert bits(Results(out)) == bits(victim.run(steps=9))


def test_all_damaged_is_an_error_and_nothing_is_removed(victim, out):
    victim.run(out, steps=3, checkpoint_every=3)
    min((out / "checkpoints/step-00000003").iterdir()).write_bytes(b"")
    assert "every checkpoint is damaged" in refused(victim, out, steps=9, resume=True)
    assert kept(out) == [3]
    assert len(Results(out).metrics) == 3


def test_full_disk_loses_nothing_older(export, out):
    def small_files_only():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

    batch = {"x": torch.randn(3, 600)}
    exported = export(program(lambda self, x: self.f(x).square().mean(), f=nn.Linear(600, 600)), batch)
    plan, data, options = (
        exported.compile(),
        exported.write([batch]),
        {"steps": 6, "checkpoint_every": 2, "resume": True},
    )
    exported.run(plan, data, out, steps=2, checkpoint_every=2)
    command = [LOCKSTEP, *map(str, ["run", plan, "--data", data, "--out", out, *flags(options)])]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=small_files_only)
    assert done.returncode == 1
    assert "cannot save the checkpoint of step 4" in done.stderr
    assert kept(out) == [2]
    assert bits(exported.run(plan, data, out, **options)) == bits(exported.run(plan, data, steps=6))


def test_earlier_run_is_neither_overwritten_nor_misread(victim, convnet, convnet_plan, pictures, out):
    before = bits(victim.run(out, steps=2, checkpoint_every=2))
    assert "--resume" in refused(victim, out, steps=4)
    assert "--seed" in refused(victim, out, steps=4, resume=True, seed=6)
    assert "cannot resume" in convnet.refused_run(convnet_plan, pictures, out, resume=True)
    assert bits(Results(out)) == before


def test_one_run_at_a_time_has_a_folder(victim, out):
    first = victim.start(out, steps=10**7, resume=True)
    try:
        assert "afresh" in first.stderr.readline()
        assert "another" in refused(victim, out, steps=2, resume=True)
    finally:
        first.kill()
        first.communicate()
