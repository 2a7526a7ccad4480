"""Mixed precision, against PyTorch's autocast."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.end_to_end.stack import assert_as_near_as_autocast, autocast, text
from tests.end_to_end.wrappers import Classifier, labelled, program
from tests.harness import layout, lockstep, train


@pytest.fixture
def linear(export):
    model = program(
        lambda self, x: (self.f(x) * self.one).sum(),
        f=nn.Linear(2, 2, bias=False),
        one=nn.Parameter(torch.ones(2), requires_grad=False),
    )
    model.f.weight.data.zero_()
    return export(model, {"x": torch.ones(3, 2)})


@pytest.mark.parametrize("recipe", [{"precision": "bf16"}, {"precision": "f16", "loss_scale": 256.0}], ids=str)
def test_convolutions_and_batch_norm(convnet, pictures, recipe):
    exact, mixed = train(convnet.model, pictures, lr=0.05), autocast(convnet.model, pictures, lr=0.05, **recipe)
    results = convnet.run(convnet.compile(lr=0.05, **recipe), pictures, **layout((1, 2)))
    assert_as_near_as_autocast(results, exact, mixed, convnet.model.state_dict())
    assert results.weights["net.0.weight"].dtype == torch.float32


class Residual(nn.Sequential):
    def forward(self, x):
        return F.relu(x + super().forward(x))


@pytest.mark.parametrize("saving", [{}, {"recompute": "net"}], ids=str)
def test_residual_sums_and_their_maxima(export, saving):
    blocks = [Residual(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)) for _ in range(3)]
    model = Classifier(nn.Conv2d(2, 8, 1), *blocks, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    batches = [labelled(rows, 2, 6, 6, classes=3) for rows in (32, 21)]
    exported, recipe = export(model, batches[0]), {"lr": 0.01, "precision": "bf16"}
    results = exported.run(exported.compile(**recipe, **saving), batches, **layout((1, 2)))
    exact, mixed = train(model, batches, **recipe), autocast(model, batches, **recipe)
    assert_as_near_as_autocast(results, exact, mixed, model.state_dict())


def test_widths_that_tensor_cores_dislike(export):
    model = Classifier(nn.Linear(131, 133), nn.ReLU(), nn.Linear(133, 301))
    batches = [labelled(rows, 131, classes=301) for rows in (9, 4, 1)]
    exported, recipe = export(model, batches[0]), {"lr": 0.05, "precision": "bf16"}
    results = exported.run(exported.compile(**recipe), batches, **layout((1, 2)))
    exact, mixed = train(model, batches, **recipe), autocast(model, batches, **recipe)
    assert_as_near_as_autocast(results, exact, mixed, model.state_dict())


def test_generated_attention(stack):
    batches, recipe = text(), {"lr": 0.05, "precision": "bf16"}
    results = stack.run(stack.compile(attention="generated", **recipe), batches)
    exact, mixed = train(stack.model, batches, **recipe), autocast(stack.model, batches, **recipe)
    assert_as_near_as_autocast(results, exact, mixed, stack.model.state_dict())


def test_gradients_are_reduced_in_float32(linear):
    batch = {"x": torch.tensor([[256.0], [1], [1]]).repeat(1, 2)}
    results = linear.run(linear.compile(lr=1, precision="bf16"), [batch], **layout((1, 1, 1)))
    assert results.weights["f.weight"].unique().tolist() == [-258]


@pytest.mark.parametrize("zero", [0, 2, 3])
def test_overflow_on_one_rank_skips_the_step_on_all(linear, zero):
    recipe = {"optimizer": "adam", "lr": 2**-6, "precision": "f16", "loss_scale": 1024.0, "loss_scale_steps": 2}
    batches = [{"x": torch.tensor([[1.0, 1], [1, last]])} for last in (1, 4096, 2, 3, 1, 4096, 4096, 1)]
    _, state, scales = autocast(linear.model, batches, **recipe)
    results = linear.run(linear.compile(zero=zero, **recipe), batches, **layout((1, 1)))
    assert [row["loss_scale"] for row in results.metrics] == scales == [1024, 1024, 512, 512, 1024, 1024, 512, 256]
    torch.testing.assert_close(results.weights, dict(state))


@pytest.mark.parametrize("recipe", [{"precision": "bf16"}, {"precision": "f16", "loss_scale": 256.0}], ids=str)
def test_disabled_autocast_keeps_float32_in_both_directions(export, recipe):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            x = self.convolution(x).mT.contiguous()
            x = F.scaled_dot_product_attention(*[self.projection(x)[:, None]] * 3)
            return ((x @ x.mT).softmax(-1) @ x * 20).cos().mean()

    model = program(forward, convolution=nn.Conv1d(3, 8, 2), projection=nn.Linear(8, 8))
    batches = [{"x": torch.randn(rows, 3, 6)} for rows in (4, 3)]
    exported = export(model, batches[0])
    exported.check_training(batches, splits=[(1, 2)], lr=0.01, **recipe)


def test_disabled_autocast_ends_with_its_region_and_is_stored(export, tmp_path):
    def forward(self, x):
        before = self.f(x).sum()
        with torch.autocast("cpu", enabled=False):
            inside, shared = self.g(x).sum(), self.f(x).sum()
        return {"loss": before * 0, "inside": inside, "shared": shared, "after": self.h(x).sum()}

    model = program(forward, **{name: nn.Linear(2, 1, bias=False) for name in "fgh"})
    for weight in model.parameters():
        nn.init.ones_(weight)
    exported = export(model, {"x": torch.ones(2, 2)})
    plan = exported.compile(dump_ir=tmp_path / "dump")
    for source in plan, tmp_path / "dump/00-import.mlir":
        lockstep("compile", source, "-o", mixed := exported.new_path("plan"), "--precision", "bf16")
        [row] = exported.run(mixed, [{"x": torch.tensor([[1001.0, 0]])}]).metrics
        assert (row["inside"], row["shared"], row["after"]) == (1001, 1001, 1000)
