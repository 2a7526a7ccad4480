"""Parameters and buffers: tied, frozen, unused, written in place, quantised, saved and loaded."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

from tests.end_to_end.reports import inspect, table
from tests.end_to_end.wrappers import labelled, program
from tests.harness import assert_trained_alike, layout, lockstep, refusal, train

ADAMW = {"optimizer": "adamw", "lr": 0.01, "weight_decay": 0.5}


def test_buffers_are_read_and_written_alike_on_all_ranks(export):
    def forward(self, x):
        # Every rank reads what the step before wrote, so a buffer that differed by rank would show in the loss.
        hidden = self.layer(x + self.position - self.average) * self.gain
        self.average.lerp_(x.mean((0, 1)), 0.5)
        self.largest.copy_(torch.maximum(self.largest, hidden.detach().amax()))
        self.rows.add_(x.shape[0])
        return hidden.square().mean() / self.largest

    model = program(
        forward,
        layer=nn.Linear(4, 4),
        position=nn.Parameter(torch.randn(3, 4)),
        gain=torch.rand(4),
        average=torch.zeros(4),
        largest=torch.tensor(0.1),
        rows=torch.tensor(0),
    )
    batches = [{"x": torch.randn(n, 3, 4)} for n in (6, 1, 5, 2)]
    export(model, batches[0]).check_training(batches)


def test_tied_embedding_is_one_parameter_through_save_and_load(export):
    model = program(
        lambda self, x, y: F.cross_entropy(self.head(self.embed(x).tanh()), y),
        embed=nn.Embedding(7, 4),
        head=nn.Linear(4, 7, bias=False),
    )
    model.head.weight = model.embed.weight
    batches = [{"x": torch.randint(7, (n,)), "y": torch.randint(7, (n,))} for n in (6, 3, 5)]
    exported = export(model, batches[0])
    plan = exported.check_training(batches, **ADAMW)
    report = inspect(plan)
    assert len(table(report, "Parameters")) == 1
    # Two moments, the step at which they began, and the count of skipped steps.
    assert [row["tensors"] for row in table(report, "Other state") if row["kind"] == "optimiser"] == ["4"]

    first = exported.run(plan, batches)
    loaded = copy.deepcopy(model)
    loaded.load_state_dict(first.weights)
    second = exported.run(plan, batches, weights=first.folder / "model.safetensors", **layout((1, 2)))
    assert_trained_alike(second, train(loaded, batches, **ADAMW), first.weights)
    assert torch.equal(second.weights["head.weight"], second.weights["embed.weight"])


def test_unused_and_frozen_weights_stay_put(export, tmp_path):
    model = program(
        lambda self, x: self.frozen(self.used(x)).square().mean(),
        used=nn.Linear(3, 3),
        frozen=nn.Linear(3, 3).requires_grad_(False),
        unused=nn.Linear(3, 3),
    )
    batches = [{"x": torch.randn(n, 3)} for n in (4, 3)]
    exported = export(model, batches[0])
    weights = exported.run(exported.check_training(batches, **ADAMW), batches).weights
    moved = {name for name, start in model.state_dict().items() if not torch.equal(weights[name], start)}
    assert moved == {"used.weight", "used.bias"}
    warnings = lockstep("compile", exported.archive, "-o", tmp_path / "model.plan").stderr
    assert "unused.weight" in warnings
    assert "frozen.weight" not in warnings


def by_hand(weight, step, zero):
    step, zero = step.view(-1, 1, 1, 1), zero.view(-1, 1, 1, 1)
    level = (weight / step + zero).clamp(-8, 7)
    return (level + (level.round() - level).detach() - zero) * step


# PyTorch has these ops in float32 only.
QUANTISERS = {
    "by hand": by_hand,
    "per tensor": lambda w, step, zero: torch.fake_quantize_per_tensor_affine(w.float(), 0.02, 1, -8, 7),
    "per channel": lambda w, step, zero: torch.fake_quantize_per_channel_affine(
        w.float(), step.detach().float(), zero.detach().int(), 0, -8, 7
    ),
    "learnable per tensor": lambda w, step, zero: torch._fake_quantize_learnable_per_tensor_affine(
        w.float(), step[:1].float(), zero[:1].float(), -8, 7, 0.1
    ),
    "learnable per channel": lambda w, step, zero: torch._fake_quantize_learnable_per_channel_affine(
        w.float(), step.float(), zero.float(), 0, -8, 7, 0.1
    ),
}


@pytest.mark.parametrize("quantise", QUANTISERS.values(), ids=QUANTISERS)
def test_quantised_weights_train(export, quantise):
    def forward(self, x, y):
        weight = quantise(self.weight, self.step, self.zero).to(x.dtype)
        return F.cross_entropy(F.conv2d(x, weight).mean((2, 3)), y)

    # Some of the weights lie beyond the last level, where the gradient goes to the step instead.
    model = program(
        forward,
        weight=nn.Parameter(torch.randn(4, 2, 3, 3) * 0.15),
        step=nn.Parameter(torch.tensor([0.02, 0.03, 0.04, 0.05])),
        zero=nn.Parameter(torch.tensor([1.0, 0.0, -2.0, 0.0])),
    )
    batches = [labelled(n, 2, 5, 5, classes=4) for n in (6, 1, 5)]
    export(model, batches[0]).check_training(batches, splits=((1,), (0, 1, 3)), lr=0.003)


def test_saved_weights_load_strictly_into_pytorch(convnet, convnet_plan, pictures):
    weights = convnet.run(convnet_plan, pictures).weights
    model = copy.deepcopy(convnet.model)
    model.load_state_dict(weights, strict=True)
    assert {name: w.dtype for name, w in weights.items()} == {name: w.dtype for name, w in model.state_dict().items()}
    assert model.net[1].num_batches_tracked == len(pictures)


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (torch.ones(1), "weight 'net.1.weight' has shape [1], but the plan wants [5]"),
        (torch.ones(5, 1), "weight 'net.1.weight' has shape [5, 1], but the plan wants [5]"),
        (None, "missing: 'net.1.weight'"),
    ],
)
def test_weights_that_do_not_fit_are_refused_by_name(convnet, convnet_plan, pictures, tmp_path, weight, message):
    weights = {**convnet.model.state_dict(), "net.1.weight": weight}
    path, out = tmp_path / "weights.safetensors", tmp_path / "out"
    save_file({name: tensor for name, tensor in weights.items() if tensor is not None}, path)
    assert message in refusal("run", convnet_plan, "--data", convnet.write(pictures), "--weights", path, "--out", out)
    assert not out.exists()
