"""Sums of very many terms. The terms are alike, so rounding errors would add up and not cancel."""

import pytest
import torch
from torch import nn

from tests.end_to_end.wrappers import program
from tests.harness import train

THIRD = 1 / 3


def assert_accurate(exported, batch, **recipe):
    losses, state = train(exported.model, [batch], lr=1)
    results = exported.run(exported.compile(lr=1, **recipe), [batch])
    torch.testing.assert_close(results.losses, losses, rtol=2e-5, atol=0)
    torch.testing.assert_close(results.weights, dict(state), rtol=2e-5, atol=0, check_dtype=False)


@pytest.mark.parametrize("columns", [2, 5])
def test_columns(export, columns):
    model = program(lambda self, x: ((x + self.bias) * x).mean(), bias=nn.Parameter(torch.zeros(columns)))
    assert_accurate(export(model, {"x": torch.ones(2, columns)}), {"x": torch.full((1_500_001, columns), THIRD)})


def test_rows_and_their_running_sums(export):
    def forward(self, x):
        return (x + self.bias).sum(1).square().mean() + (x + self.bias).cumsum(1)[:, -1].square().mean()

    exported = export(program(forward, bias=nn.Parameter(torch.zeros(()))), {"x": torch.ones(2, 3)}, {"x": (0, 1)})
    assert_accurate(exported, {"x": torch.full((2, 1_000_003), THIRD)})


def test_axes_that_lie_apart(export):
    model = program(lambda self, x: ((x + self.bias) * x).mean(), bias=nn.Parameter(torch.zeros(2, 1)))
    exported = export(model, {"x": torch.ones(2, 2, 3)}, {"x": (0, 2)})
    assert_accurate(exported, {"x": torch.full((600_001, 2, 3), THIRD)})


def test_micro_batches(export):
    model = program(lambda self, x: ((x + self.bias) * x).mean(), bias=nn.Parameter(torch.zeros(2)))
    exported, batch = export(model, {"x": torch.ones(2, 2)}), {"x": torch.full((100_000, 2), THIRD)}
    assert_accurate(exported, batch, micro_batch=1)
    assert_accurate(exported, batch, micro_batch=1, inexact_micro_batch=True)


def test_depth_of_a_product(export):
    model = program(lambda self, x: self.f(x).mean(), f=nn.Linear(2, 3, bias=False))
    nn.init.zeros_(model.f.weight)
    assert_accurate(export(model, {"x": torch.ones(2, 2)}), {"x": torch.full((4_000_001, 2), THIRD)})


def test_deep_product_keeps_its_bias_and_relu(export):
    model = program(lambda self, x: self.f(x).relu().square().sum(), f=nn.Linear(70_001, 4))
    model.f.weight.data = torch.tensor([[1], [-1], [2], [-2]]) * torch.rand(4, 70_001) / 70_001
    batches = [{"x": torch.rand(3, 70_001)}]
    export(model, batches[0]).check_training(batches, splits=[(1,)])


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(2, 3, 3, padding=1, bias=False), (10_001, 2, 9, 8)),
        (nn.Conv2d(2, 2, 3, padding=2, dilation=2, groups=2, bias=False), (2, 2, 700, 501)),
        (nn.Conv1d(2, 3, 4, stride=3, padding=5, bias=False), (2, 2, 1_000_001)),
    ],
    ids=["many images", "large images", "long sequences"],
)
def test_filter_gradients(export, layer, shape):
    nn.init.zeros_(layer.weight)
    model = program(lambda self, x: self.f(x).mean(), f=layer)
    assert_accurate(export(model, {"x": torch.ones(2, *shape[1:])}), {"x": torch.full(shape, THIRD)})


def test_bands_of_an_image_cover_it_once(export):
    layer = nn.Conv2d(2, 3, (4, 3), stride=(2, 1), padding=(3, 1))
    batches = [{"x": torch.randn(2, 2, 901, 300)}]
    model = program(lambda self, x: self.f(x).square().mean(), f=layer)
    export(model, batches[0]).check_training(batches, splits=[(1,)])
