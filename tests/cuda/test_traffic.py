"""What a GPU's step keeps out of memory, and how `inspect` counts the rest."""

import json

import pytest
import torch
from torch import nn

from benchmarks.models import LanguageModel, text
from tests.end_to_end.reports import inspect
from tests.end_to_end.stack import assert_as_near_as_autocast, autocast
from tests.end_to_end.wrappers import SEQUENCE_AXES, program
from tests.harness import layout, lockstep, refusal, train

WORDS = 2051


def report(plan, **options):
    return json.loads(inspect(plan, json=True, **options))


@pytest.mark.parametrize("recipe", [{}, {"zero": 3, "recompute": "blocks.*"}, {"micro_batch": 2}], ids=str)
def test_epilogues_round_no_worse_than_autocast(export, recipe):
    model, batches = LanguageModel(WORDS, 32, 2, 2, 40), [text(5, 12, WORDS), text(3, 33, WORDS)]
    exported = export(model, batches[0], SEQUENCE_AXES)
    plan = exported.compile(precision="bf16", lr=0.05, **recipe)
    assert "GELU" in inspect(plan)
    exact, mixed = train(model, batches, lr=0.05), autocast(model, batches, "bf16", lr=0.05)
    assert_as_near_as_autocast(exported.run(plan, batches, **layout((1, 2))), exact, mixed, model.state_dict())


def test_one_launch_casts_all_the_weights(export):
    layers = nn.Sequential(*(nn.Linear(8 * i, 8 * i + 8) for i in range(1, 7)))
    model = program(lambda self, x: self.layers(x).float().sum(), layers=layers)
    calls = report(export(model, {"x": torch.randn(4, 8)}).compile(precision="bf16"), batch_size=4)["calls"]
    before = [call["name"] for call in calls].index("matmul")
    assert before == 2  # The other one casts the input.
    assert [call["name"] for call in calls[before:][:6]] == ["matmul"] * 6


def test_roofline_counts_a_product(export):
    model = program(lambda self, x: self.layer(x).sum(), layer=nn.Linear(512, 256, bias=False))
    exported = export(model, {"x": torch.randn(4, 512)})
    plan = exported.compile(optimizer="none")
    found = report(plan, batch_size=1000, gpu="h100")
    (product,) = [call for call in found["calls"] if call["name"] == "matmul"]
    assert (product["operations"], product["bytes"]) == (2 * 1000 * 512 * 256, 4 * (1000 * 768 + 512 * 256))
    assert product["estimated_seconds"] == pytest.approx(product["operations"] / 67e12)
    outside = found["roofline"]["estimated_seconds_outside_libraries"]
    assert outside == pytest.approx(4 * 1000 * 256 / 3.35e12, rel=0.1)
    assert found["roofline"]["estimated_seconds"] == pytest.approx(outside + product["estimated_seconds"])
    assert "no measurement" in lockstep("inspect", plan, "--batch-size", 8, "--gpu", "a100").stdout
    assert "--batch-size" in refusal("inspect", plan, "--gpu", "h100")
    assert "h100" in refusal("inspect", plan, "--gpu", "v100")
