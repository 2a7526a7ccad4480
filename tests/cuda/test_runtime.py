"""How a run uses its GPUs, and how it ends when they fail. All on the doubles."""

import subprocess

import pytest

from tests.end_to_end.reports import bits, inspect, memory_used, table
from tests.end_to_end.stack import text
from tests.end_to_end.wrappers import labelled
from tests.harness import LOCKSTEP_OPT, Results, assert_trained_alike, flags, layout, lockstep, refusal, train
from tests.mpi import jobs

ON_CPU = LOCKSTEP_OPT.with_name("lockstep")
RECIPE = {"lr": 0.05, "momentum": 0.9}


def a_step(counted, exported, plan, batch):
    data = exported.write([batch])
    fewer, more = (counted(exported, plan, data, steps=steps) for steps in (10, 20))
    return {name: (more[name] - fewer.get(name, 0)) / 10 for name in more}


def test_recurring_step_is_a_graph_and_the_host_waits_only_at_its_end(counted, convnet, convnet_plan, pictures):
    step = a_step(counted, convnet, convnet_plan, pictures[0])
    assert step["graph_launches"] >= 1
    assert step["allocations"] == 0
    assert step["downloads"] == 4  # the faults, the loss, grad_norm and lr


def test_updates_share_launches(counted, stack):
    parameters = len(list(stack.model.parameters()))
    plans = (stack.compile(optimizer="adam", group=group) for group in ([], ["blocks.*.feed.1.weight:frozen"]))
    every, fewer = (a_step(counted, stack, plan, text()[0])["kernels"] for plan in plans)
    assert parameters > 10
    assert every == fewer


def test_any_order_of_the_streams_gives_the_same_bits(monkeypatch, stack):
    plan, data, seen = stack.compile(optimizer="adam", zero=3, clip_norm=1), stack.write(text()), []
    for seed in range(5):
        monkeypatch.setenv("LOCKSTEP_DOUBLES_SEED", str(seed))
        seen.append(bits(stack.run(plan, data, epochs=4, **layout((1, 2)))))
    assert all(each == seen[0] for each in seen)


def test_tf32_is_a_choice(convnet, convnet_plan, pictures):
    exact, rounded = (
        convnet.run(plan, pictures).losses for plan in (convnet_plan, convnet.compile(tf32=True, **RECIPE))
    )
    assert rounded != pytest.approx(exact, rel=1e-5)
    assert rounded == pytest.approx(exact, rel=1e-2)


@pytest.mark.parametrize("mapping", ["0", "1"])
def test_predicted_peak_is_the_measured_peak(monkeypatch, convnet, convnet_plan, tmp_path, mapping):
    monkeypatch.setenv("LOCKSTEP_DOUBLES_MAPPING", mapping)
    options = {"data": convnet.write([labelled(37, 2, 5, 6, classes=3)]), "out": tmp_path / "out", "steps": 3}
    measured = memory_used(lockstep("run", convnet_plan, *flags({**options, **layout((1, 3))})))
    predicted = table(inspect(convnet_plan, batch_size=37, **layout((1, 3))), "Peak memory")
    assert [row["peak"] for row in predicted] == [peak for peak, _ in measured]


def test_bad_label_changes_no_weight(convnet, convnet_plan, pictures, tmp_path):
    healthy = convnet.run(convnet_plan, pictures[:1], **layout((1, 1)))
    pictures[1]["y"][4] = 3
    assert "wrappers.py" in convnet.refused_run(convnet_plan, pictures, tmp_path / "out", **layout((1, 1)))
    assert (tmp_path / "out/stopped.safetensors").read_bytes() == bits(healthy)[1]


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("FAULT", "kernel:1:30", "ILLEGAL_ADDRESS"),
        ("FAULT", "stall:1:5", "--timeout"),
        ("FAULT", "network:0:5", "network failed"),
        ("MEMORY", "4194304", "out of memory"),
        ("CAPABILITY", "75", "sm_80 or later"),
        ("GPUS", "1", "1 GPU"),
    ],
)
def test_trouble_stops_every_rank_with_its_cause(monkeypatch, convnet, convnet_plan, pictures, setting, value, message):
    monkeypatch.setenv("LOCKSTEP_DOUBLES_" + setting, value)
    assert message in convnet.refused_run(convnet_plan, pictures, timeout=1, **layout((1, 1)))


def test_devices_lists_gpus_and_libraries():
    report = lockstep("devices").stdout
    for word in ("cpu:N", "cuda:3", "sm_90", "cuBLASLt", "cuDNN", "cuFFT", "cuSOLVER", "NVRTC", "NCCL"):
        assert word in report


def test_processes_and_threads(convnet, convnet_plan, pictures):
    expected, data = train(convnet.model, pictures, **RECIPE), convnet.write(pictures)
    for changes in (None, {0: {"devices": "cuda:2"}, 1: {"devices": "cuda:0,cuda:1"}}):
        results = jobs.run(convnet, 2, convnet_plan, data, changes=changes)
        assert_trained_alike(results, expected, convnet.model.state_dict())


def test_a_mesh_spans_processes_and_its_watchdog_ends_a_stall(monkeypatch, stack):
    plan, batches = stack.compile(mesh="tensor=2,pipeline=2", micro_batch=2, **RECIPE), text()
    data, changes = stack.write(batches), {0: {"devices": "cuda:0,cuda:1,cuda:2"}, 1: {"devices": "cuda:3"}}
    results = jobs.run(stack, 2, plan, data, changes=changes)
    assert_trained_alike(results, train(stack.model, batches, **RECIPE), stack.model.state_dict())

    monkeypatch.setenv("LOCKSTEP_DOUBLES_FAULT", "stall:2:9")
    options = {"data": data, "out": stack.new_path("out"), "devices": "cuda:0,cuda:1,cuda:2,cuda:3", "timeout": 1}
    assert "has waited 1 s for the others" in refusal("run", plan, *flags(options))


def test_checkpoints_cross_back_ends(convnet, pictures, tmp_path):
    out, data, on_cpu = tmp_path / "out", convnet.write(pictures), tmp_path / "cpu.plan"
    on_gpu = convnet.compile(zero=3, **RECIPE)
    subprocess.run([ON_CPU, "compile", on_gpu, "-o", on_cpu, "--target", "cpu", "--zero", "0"], check=True)
    convnet.run(on_gpu, data, out, steps=1, resume=True, **layout((1, 1)))
    subprocess.run([ON_CPU, "run", on_cpu, "--data", data, "--out", out, "--steps", "3", "--resume"], check=True)
    convnet.run(on_gpu, data, out, steps=4, resume=True, **layout((1, 1, 1)))
    assert_trained_alike(Results(out), train(convnet.model, pictures, **RECIPE), convnet.model.state_dict())
