"""A plan that an earlier release wrote must still run, and still recompile.

version_1.plan is never made again. A new format gets a plan of its own beside it, from

    tools/python -m tests.end_to_end.test_stored_plan tests/end_to_end/version_N.plan
"""

import sys
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.end_to_end.wrappers import Classifier, labelled
from tests.harness import Exported, Results, assert_trained_alike, flags, layout, lockstep, train

STORED = Path(__file__).with_name("version_1.plan")
RECIPE = {"lr": 0.05, "momentum": 0.9}


def stored_model():
    """Its weights come from a formula, as PyTorch's generator may change."""
    model = Classifier(nn.Conv2d(1, 2, 2, bias=False), nn.BatchNorm2d(2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3))
    for index, weight in enumerate(model.parameters()):
        weight.data = ((torch.arange(weight.numel()) * 5 + index) % 11 / 8 - 0.5).view_as(weight)
    return model


@pytest.mark.parametrize("recompile", [False, True], ids=["as stored", "recompiled"])
def test_stored_plan_trains_as_pytorch_does(tmp_path, recompile):
    plan, data, out = STORED, tmp_path / "data.safetensors", tmp_path / "out"
    if recompile:
        plan = tmp_path / "new.plan"
        lockstep("compile", STORED, "-o", plan, "--cpu", "host")
    batch, model = labelled(7, 1, 3, 3, classes=3), stored_model()
    save_file(batch, data)
    lockstep("run", plan, "--data", data, "--batch-size", 7, "--steps", 3, "--out", out, *flags(layout((1, 2))))
    assert_trained_alike(Results(out), train(model, [batch] * 3, **RECIPE), model.state_dict())


def store(path):
    """Goes by way of the IR, to take this machine's folders out of the source locations."""
    with tempfile.TemporaryDirectory() as folder:
        exported = Exported(folder, stored_model(), labelled(2, 1, 3, 3, classes=3))
        exported.compile(cpu="portable", dump_ir=folder, **RECIPE)
        source = Path(folder) / "00-import.mlir"
        source.write_text(source.read_text().replace(f"{Path(__file__).parents[2]}/", ""))
        lockstep("compile", source, "-o", path)


if __name__ == "__main__":
    store(sys.argv[1])
