"""Each choice of vector instructions against PyTorch, on sizes that no vector width divides."""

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


@pytest.mark.parametrize("cpu", NEEDS)
def test_kernels_agree_with_pytorch(mixture, cpu):
    if NEEDS[cpu] not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip(f"this processor lacks {cpu}")
    batches = [batch(5, 7, 9), batch(1, 3, 33), batch(17, 5, 1), batch(33, 9, 13)]
    plan = mixture.check_training(batches, splits=((1,), (1, 2)), cpu=cpu, momentum=0.9, clip_norm=1)
    assert f"for cpu ({cpu})" in inspect(plan)


def test_tanh_and_erf_reach_one_without_fused_multiply_add(export):
    batch = {"x": torch.tensor([9.5, -20, 1e4, -torch.inf])}
    exported = export(program(lambda _, x: torch.stack([x.tanh(), x.erf()], 1)), batch)
    (result,) = exported.run(exported.compile(eval=True, cpu="portable"), [batch]).outputs.values()
    assert torch.equal(result, batch["x"].sign()[:, None].expand(4, 2))
