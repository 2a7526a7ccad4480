"""Each choice of vector instructions against PyTorch, on sizes that no vector width divides."""

import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.end_to_end.reports import inspect
from tests.end_to_end.wrappers import program
from tests.harness import Exported

NEEDS = {"portable": "sse2", "avx2": "avx2", "avx512": "avx512vl"}


class Mixture(nn.Module):
    """Kernels of every kind: pointwise, reducing along and across rows, pooling, gathering and scattering."""

    def __init__(self):
        super().__init__()
        self.conv, self.batch_norm = nn.Conv2d(3, 19, 3, padding=1, bias=False), nn.BatchNorm2d(19)
        self.embed, self.layer_norm, self.head = nn.Embedding(7, 19), nn.LayerNorm(19), nn.Linear(19, 7)

    def forward(self, x, y):
        features = F.max_pool2d(F.silu(self.batch_norm(self.conv(x))), 3, 2, 1)
        tokens = self.layer_norm(features.flatten(2).transpose(1, 2) + self.embed(y)[:, None])
        pooled = (F.gelu(tokens) * tokens.softmax(1)).sum(1)
        return F.cross_entropy(self.head(pooled.where(pooled > 0.9, pooled.tanh())), y)


def batch(rows, height, width):
    return {"x": torch.randn(rows, 3, height, width), "y": torch.randint(7, (rows,))}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    torch.manual_seed(0)
    return Exported(tmp_path_factory.mktemp("mixture"), Mixture(), batch(5, 7, 9), {"x": (0, 2, 3)})


@pytest.fixture(params=NEEDS)
def cpu(request):
    if NEEDS[request.param] not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip(f"this processor lacks {request.param}")
    return request.param


def test_kernels_agree_with_pytorch(mixture, cpu):
    batches = [batch(5, 7, 9), batch(1, 3, 33), batch(17, 5, 1), batch(33, 9, 13)]
    plan = mixture.check_training(batches, splits=((1,), (1, 2)), cpu=cpu, momentum=0.9, clip_norm=1)
    assert f"for cpu ({cpu})" in inspect(plan)


def test_tanh_and_erf_reach_one_without_fused_multiply_add(export):
    batch = {"x": torch.tensor([9.5, -20, 1e4, -torch.inf])}
    exported = export(program(lambda _, x: torch.stack([x.tanh(), x.erf()], 1)), batch)
    (result,) = exported.run(exported.compile(eval=True, cpu="portable"), [batch]).outputs.values()
    assert torch.equal(result, batch["x"].sign()[:, None].expand(4, 2))


GELUS = [
    F.gelu,
    lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
]


def by_column(x):
    """Each GELU of one column, and tanh of the last."""
    return torch.stack([f(column) for f, column in zip([*GELUS, torch.tanh], x.unbind(1), strict=True)], 1)


def values_and_slopes(x):
    """As PyTorch computes them in the type of `x`."""
    x = x[:, None].repeat(1, len(GELUS) + 1).requires_grad_()
    values = by_column(x)
    return values.detach(), torch.autograd.grad(values.sum(), x)[0]


def test_gelu_and_tanh_are_as_exact_as_stated(export, cpu):
    x = torch.cat([torch.linspace(-12, 12, 20001), torch.tensor([0, 1e-30, -1e-12, 1e4, -1e4, 1e11, -1e11])])

    def forward(self, x):
        values = by_column(x[:, None] + self.offsets)
        return values.sum(), values

    # After one step at a rate of 1, the offsets are minus the slopes.
    model = program(forward, offsets=nn.Parameter(torch.zeros(len(x), len(GELUS) + 1)))
    exported, batches = export(model, {"x": x}, {"x": ()}), [{"x": x}]
    plan = exported.compile(lr=1, cpu=cpu, batch_axis="x=none")
    assert all(name in inspect(plan) for name in (" gelu_gradient", " erf_gelu_gradient"))
    slopes = -exported.run(plan, batches).weights["offsets"]
    outputs = exported.run(exported.compile(eval=True, cpu=cpu, batch_axis="x=none"), batches).outputs
    (values,) = [output[0] for output in outputs.values() if output.dim() == 3]
    exact_values, exact_slopes = values_and_slopes(x.double())
    assert ((values - exact_values).abs() <= 4e-7 * x.abs()[:, None]).all()
    # Near 1, tanh may be off by 3e-7. Its slope doubles that, and GELU's multiplies it by up to 12.
    assert ((slopes - exact_slopes).abs() <= torch.tensor([2e-7, 2e-7, 4e-6, 4e-6, 7e-7])).all()
