"""Whatever goes wrong in one process stops them all, with one message."""

import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.harness import LOCKSTEP, Results, layout
from tests.mpi.jobs import ONE_MACHINE, Job, error_of, joined, steps_of, wait_until, write_own

FOREVER = 10**9


def assert_kept(c, out, processes, data=None, plan=None):
    """The stopped weights must be those of a run that ends after the last recorded step."""
    steps = len(Results(out).metrics)
    whole = c.exported.run(plan or c.plan, data or c.data, steps=steps, **layout((1,) * processes))
    assert (out / "stopped.safetensors").read_bytes() == (whole.folder / "model.safetensors").read_bytes()
    assert not (out / "model.safetensors").exists()


def assert_gone(pids):
    def alive(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
        except OSError:
            return False

    wait_until(lambda: not any(map(alive, pids)))


def test_different_plans_weights_and_options(classifier):
    c = classifier
    weights = c.exported.run(c.plan, c.data).folder / "model.safetensors"
    changes = {1: {"plan": c.exported.compile(lr=0.1)}, 2: {"seed": 7, "weights": weights}}
    error = error_of(c.exported, 3, c.plan, c.data, changes=changes)
    assert re.match(r"the processes disagree about the plan: checksum \w+ on processes 0 and 2; checksum", error)
    assert re.search(r"--weights: none on processes 0 and 1; checksum \w+ on process 2", error)
    assert "--seed: 0 on processes 0 and 1; 7 on process 2" in error


def test_copies_of_the_data_that_differ(classifier):
    c = classifier
    other = c.exported.write([c.batches[0], c.rows(3), *c.batches[2:]])
    error = error_of(c.exported, 2, c.plan, c.data, changes={1: {"data": other}})
    assert error.startswith("step 2: the processes read different data: input 'x'")


def test_one_process_fails_at_start(classifier, tmp_path):
    c = classifier
    with Job(3, c.plan, tmp_path / "out", {2: {"plan": tmp_path / "absent.plan"}}, data=c.data) as job:
        assert re.match(r"process 2: .*absent\.plan", job.error())
    assert not (tmp_path / "out").exists()


def test_a_process_never_joins(classifier, tmp_path):
    c = classifier
    launcher = [*ONE_MACHINE, "-n", 1, "sleep", 50, ":"]
    with Job(1, c.plan, tmp_path / "out", launcher=launcher, data=c.data, timeout=1) as job:
        assert job.error().startswith("not every process joined the job within 1 s")


def test_a_mistyped_option_is_explained_once(classifier):
    c = classifier
    assert error_of(c.exported, 2, c.plan, c.data, epochs=0).startswith("--epochs needs a whole number")


@pytest.mark.parametrize("damage", ["label", "file"])
def test_bad_data_in_one_process(classifier, damage):
    c = classifier
    shards = [[c.rows(4) for _ in range(3)] for _ in range(2)]
    shards[1][2]["label"][1] = 5
    data = write_own(c.exported, shards)
    if damage == "file":
        (data.parent / "1/00002.safetensors").write_text("not tensors")
    with Job(2, c.plan, c.exported.new_path("out"), data=data) as job:
        error = job.error()
    assert re.match(r"process 1: step 3.*1/00002\.safetensors", error)
    assert ("5 is out of range [0, 5)" if damage == "label" else "it is neither") in error
    assert "the weights after step 2 are in" in error
    assert_kept(c, job.out, 2, c.exported.write([joined(parts) for parts in steps_of(shards)]))


def test_a_process_is_killed(classifier):
    c = classifier
    with Job(3, c.plan, c.exported.new_path("out"), data=c.data, steps=FOREVER) as job:
        pids = job.signal_when_running(1, signal.SIGKILL)
        start = time.monotonic()
        text = job.failure()
        assert_gone(pids)
    assert time.monotonic() - start < 10
    assert re.search(r"rank 1 .*signal 9", text, re.DOTALL)
    # Whether there are sound weights to keep depends on where in the step it died.
    if (job.out / "stopped.safetensors").exists():
        assert_kept(c, job.out, 3)


@pytest.mark.parametrize("stalled", [0, 2])
def test_a_process_stalls(classifier, stalled):
    c = classifier
    with Job(3, c.plan, c.exported.new_path("out"), data=c.data, steps=FOREVER, timeout=3) as job:
        pids = job.signal_when_running(stalled, signal.SIGSTOP)
        start = time.monotonic()
        assert f"process {stalled} did not answer for 3 s" in job.error()
        assert_gone(pids)
    assert time.monotonic() - start < 15


@pytest.mark.parametrize(("process", "number"), [(2, signal.SIGTERM), (None, signal.SIGUSR1)])
def test_a_signal_stops_all_at_one_step(classifier, process, number):
    c = classifier
    with Job(3, c.plan, c.exported.new_path("out"), data=c.data, steps=FOREVER) as job:
        job.signal_when_running(process, number)
        assert re.search(rf"stopped by {number.name}.*\nnote: the weights after step", job.error())
    assert_kept(c, job.out, 3)


@pytest.mark.parametrize("zero", [0, 3])
def test_ctrl_c_on_mpirun(classifier, zero):
    c = classifier
    plan = c.exported.compile(zero=zero, **c.recipe)
    with Job(2, plan, c.exported.new_path("out"), data=c.data, steps=FOREVER) as job:
        job.signal_when_running(None, signal.SIGINT)
        job.failure()
    wait_until(lambda: (job.out / "stopped.safetensors").exists() and list(job.out.glob("checkpoints/step-*")))
    assert_kept(c, job.out, 2, plan=plan)


def test_the_clock_saves_shards_together_and_elsewhere_if_it_must(classifier, tmp_path, monkeypatch):
    c = classifier
    plan = c.exported.compile(zero=3, **c.recipe)
    monkeypatch.chdir(tmp_path)
    with Job(2, plan, tmp_path / "out", data=c.data, steps=FOREVER, checkpoint_seconds=1) as job:
        wait_until(lambda: list(job.out.glob("checkpoints/step-*")))
        job.out.rename(tmp_path / "moved")
        job.out.write_text("in the way")
        wait_until(lambda: list(tmp_path.glob("lockstep-rescued-*/checkpoints/step-*")))
        job.mpirun.send_signal(signal.SIGUSR1)
        steps, path = re.search(r"the weights after step (\d+) are in (\S+)", job.error()).groups()
    whole = c.exported.run(plan, c.data, steps=steps, **layout((1, 1)))
    assert Path(path).read_bytes() == (whole.folder / "model.safetensors").read_bytes()


def test_mpi_is_needed_only_under_a_launcher(classifier, tmp_path):
    c = classifier
    command = [LOCKSTEP, "run", c.plan, "--data", c.data, "--out", tmp_path / "out"]
    without = {**os.environ, "LOCKSTEP_MPI_LIBRARY": str(tmp_path / "libmpi.so")}
    assert subprocess.run(command, env=without, capture_output=True).returncode == 0
    shutil.rmtree(tmp_path / "out")
    launched = {**without, "OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}
    done = subprocess.run(command, env=launched, capture_output=True, text=True)
    assert done.returncode == 1
    assert "Open MPI cannot be loaded" in done.stderr
