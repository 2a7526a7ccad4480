"""A step that would put NaN into the weights fails, and changes nothing."""

import math

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.end_to_end.wrappers import program
from tests.harness import Exported, Results, layout


@pytest.fixture(scope="module")
def distance(tmp_path_factory):
    """A row of zeros gives 'far.weight', and only that, a NaN gradient. It is summed in several blocks."""

    def forward(self, x):
        return self.far(x).square().sum(1).sqrt().mean() + self.near(x).mean()

    torch.manual_seed(0)
    model = program(forward, near=nn.Linear(150, 2), far=nn.Linear(150, 131, bias=False))
    return Exported(tmp_path_factory.mktemp("distance"), model, {"x": torch.ones(4, 150)})


def zero_row_in_third_batch():
    batches = [{"x": torch.randn(5, 150)} for _ in range(3)]
    batches[2]["x"][4] = 0
    return batches


def assert_stops_at_last_batch(exported, plan, batches, cause):
    out, split = exported.new_path("out"), layout((1, 0, 2))
    healthy = exported.run(plan, batches[:-1], **split)
    assert cause in exported.refused_run(plan, batches, out, **split)
    assert Results(out).losses == healthy.losses
    torch.testing.assert_close(load_file(out / "stopped.safetensors"), healthy.weights, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "recipe",
    [
        {},
        {"optimizer": "adam", "zero": 1, "precision": "bf16"},
        {"optimizer": "adamw", "zero": 3, "micro_batch": 2},
        {"clip_norm": 1, "zero": 2},
        {"micro_batch": 2, "inexact_micro_batch": True},
    ],
    ids=str,
)
def test_nan_gradient_of_a_finite_loss(distance, recipe):
    cause = "the gradient of 'far.weight' is NaN or infinite"
    assert_stops_at_last_batch(distance, distance.compile(**recipe), zero_row_in_third_batch(), cause)


def test_allow_non_finite_trains_on(distance):
    weights = distance.run(distance.compile(allow_non_finite=True), zero_row_in_third_batch()).weights
    assert weights["far.weight"].isnan().all()


def test_loss_scaling_skips_until_no_scale_is_left(distance):
    plan, batches = distance.compile(precision="f16", loss_scale=1), zero_row_in_third_batch()
    skipping = distance.run(plan, batches)
    torch.testing.assert_close(skipping.weights, distance.run(plan, batches[:2]).weights, rtol=0, atol=0)
    assert "at any loss scale" in distance.refused_run(plan, batches[2:], steps=200)


@pytest.fixture(scope="module")
def gain(tmp_path_factory):
    """The gradient is the sum of the rows."""
    model = program(lambda self, x: (x * self.w).sum(), w=nn.Parameter(torch.zeros(4)))
    return Exported(tmp_path_factory.mktemp("gain"), model, {"x": torch.ones(2, 4)})


def test_gradient_that_overflows_only_among_the_ranks(gain):
    batches = [{"x": torch.zeros(3, 4)}, {"x": torch.tensor([[2e38], [2e38], [0]]).repeat(1, 4)}]
    assert_stops_at_last_batch(gain, gain.compile(), batches, "the gradient of 'w' is NaN or infinite")


@pytest.mark.parametrize(("recipe", "moved"), [({"lr": 1e-30}, 3e8), ({"lr": 1, "clip_norm": 1}, 0.5)], ids=str)
def test_largest_finite_gradients_are_applied(gain, recipe, moved):
    weights = gain.run(gain.compile(**recipe), [{"x": torch.full((1, 4), 3e38)}]).weights
    torch.testing.assert_close(weights["w"], torch.full((4,), -moved))


@pytest.mark.parametrize("optimizer", ["sgd", "none"])
def test_only_a_new_nan_in_a_buffer_is_a_fault(export, optimizer):
    def forward(self, x):
        self.seen.add_(x.mean(0).log())
        return (x * self.w).sum()

    model = program(forward, w=nn.Parameter(torch.ones(3)), seen=torch.tensor([0, math.nan, math.inf]))
    batches = [{"x": torch.ones(4, 3)}, {"x": -torch.ones(4, 3)}]
    exported = export(model, batches[0])
    assert_stops_at_last_batch(exported, exported.compile(optimizer=optimizer), batches, "writes NaN to 'seen'")
