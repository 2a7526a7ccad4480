"""Help, inspection, dumps, and plans as input."""

import json
import re
import subprocess

import pytest
import torch

from tests.end_to_end.reports import bits, inspect, table
from tests.harness import LOCKSTEP_OPT, flags, layout, lockstep, refusal


def test_version():
    assert re.fullmatch(r"lockstep \d+\.\d+\.\d+\n", lockstep("--version").stdout)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ([], ["compile", "run", "inspect", "--version"]),
        (["compile"], ["--optimizer", "--config", "--dump-ir", "--eval", "lockstep compile model.pt2"]),
        (["run"], ["--data", "--devices", "--split", "--weights", "metrics.jsonl"]),
        (["inspect"], ["--size", "--batch-size"]),
    ],
)
def test_help(command, words):
    text = lockstep(*command, "--help").stdout
    assert [word for word in words if word not in text] == []


@pytest.mark.parametrize(
    ("arguments", "message"), [(["compile"], "model"), (["train"], "train"), (["inspect", "a", "--fast"], "--fast")]
)
def test_wrong_usage(arguments, message):
    assert message in refusal(*arguments)


def test_run_reports_each_step_in_plain_lines(convnet, convnet_plan, pictures, tmp_path):
    done = lockstep("run", convnet_plan, "--data", convnet.write(pictures), "--out", tmp_path)
    assert re.search(r"^step 4/4  loss [\d.]+  [\d,.]+ rows/s", done.stderr, re.MULTILINE)
    assert "\x1b" not in done.stderr
    assert {path.name for path in tmp_path.iterdir()} == {
        "checkpoints",
        "metrics.jsonl",
        "model.safetensors",
        "tensorboard",
    }


def test_inspect_shows_the_model(convnet, convnet_plan):
    report = inspect(convnet_plan)
    assert [(row["name"], row["type"], row["shape"]) for row in table(report, "Inputs")] == [
        ("x", "float32", "[batch, 2, 5, 6]"),
        ("y", "int64", "[batch]"),
    ]
    for title, tensors in ("Parameters", convnet.model.named_parameters()), ("Buffers", convnet.model.named_buffers()):
        shapes = {name: str(list(tensor.shape)) for name, tensor in tensors}
        assert {row["name"]: row["shape"] for row in table(report, title)} == shapes
    assert "momentum = 0.9" in report
    assert table(report, "Kernels")
    assert {"convolution", "matmul"} <= {row["kind"] for row in table(report, "Library calls")}
    assert "--size batch=N" in report


@pytest.fixture(scope="module")
def dumps(convnet):
    folder = convnet.new_path("ir")
    convnet.compile(lr=0.05, momentum=0.9, dump_ir=folder)
    found = sorted(folder.glob("*.mlir"))
    assert found
    return found


def test_dumps_are_numbered_and_named_for_their_pass(dumps):
    numbers, names = zip(*(dump.stem.split("-", 1) for dump in dumps), strict=True)
    assert list(map(int, numbers)) == list(range(len(dumps)))
    assert {"import", "infer-shapes", "differentiate", "insert-collectives", "fuse"} <= set(names)


def test_dumps_print_back_as_they_are(dumps):
    def ops(text):
        locations = r" loc\(#\w+\)|^#\w+ = loc\(.*\n|(?<=source = )(#\w+|loc\(.*?\)+(?=,))"
        return re.sub(locations, "", text, flags=re.MULTILINE).strip()

    for dump in dumps:
        printed = subprocess.run([LOCKSTEP_OPT, dump, "--mlir-print-debuginfo"], capture_output=True, text=True)
        assert printed.returncode == 0, printed.stderr
        assert ops(printed.stdout + "\n") == ops(dump.read_text()), dump.name


def test_dumps_have_short_locations(dumps):
    for dump in dumps:
        text = dump.read_text()
        assert '"/' not in text, dump.name
        assert sum(map(len, re.findall(r"loc\(.*", text))) < len(text) / 3, dump.name


def compile_again(exported, source, **recipe):
    plan = exported.new_path("plan")
    lockstep("compile", source, "-o", plan, *flags(recipe))
    return plan


def test_dumps_compile_to_the_same_training(convnet, convnet_plan, pictures, dumps):
    data, devices = convnet.write(pictures), layout((1, 2))
    expected = bits(convnet.run(convnet_plan, data, **devices))
    for dump in dumps:
        assert bits(convnet.run(compile_again(convnet, dump), data, **devices)) == expected, dump.name


def test_inspect_reads_a_dump(convnet_plan, dumps):
    assert inspect(dumps[len(dumps) // 2], batch_size=9) == inspect(convnet_plan, batch_size=9)


@pytest.mark.parametrize(
    ("change", "recipe"),
    [
        ({}, {"lr": 0.05, "momentum": 0.9}),
        ({"lr": 0.2}, {"lr": 0.2, "momentum": 0.9}),
        ({"optimizer": "adam"}, {"lr": 0.05, "optimizer": "adam"}),
    ],
    ids=["unchanged", "another rate", "another optimiser"],
)
def test_plan_recompiles_with_its_own_recipe_and_the_changes(convnet, convnet_plan, pictures, change, recipe):
    data = convnet.write(pictures)
    again = compile_again(convnet, convnet_plan, **change)
    assert bits(convnet.run(again, data)) == bits(convnet.run(convnet.compile(**recipe), data))


def test_training_plan_recompiles_for_evaluation(convnet, convnet_plan, pictures):
    data = convnet.write(pictures)
    again = convnet.run(compile_again(convnet, convnet_plan, eval=True), data)
    torch.testing.assert_close(again.outputs, convnet.run(convnet.compile(eval=True), data).outputs, rtol=0, atol=0)


def test_profile(convnet, convnet_plan, pictures):
    plain, timed = (
        convnet.run(convnet_plan, pictures, **options, **layout((1, 1))) for options in ({}, {"profile": True})
    )
    assert timed.losses == plain.losses
    report = (timed.folder / "profile.txt").read_text()
    assert sum(float(share) for share in re.findall(r"([\d.]+)%", report)) == pytest.approx(300, abs=5)
    assert re.search(r"wrappers.py:\d+ +net.0 +convolution's filter gradient", report)
    events = json.loads((timed.folder / "trace.json").read_text())["traceEvents"]
    assert {event["args"]["name"] for event in events if event["ph"] == "M"} == {"cpu:0", "cpu:1"}
    first = next(event for event in events if event["name"] == "convolution")
    assert first["dur"] > 0
    assert first["args"]["operations"] == 2 * (4 * 5 * 3 * 4) * (2 * 3 * 3)
