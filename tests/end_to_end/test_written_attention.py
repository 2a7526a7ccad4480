"""Attention that a model spells out is fused when that changes nothing."""

import math

import pytest
import torch
from torch import nn

from tests.end_to_end.wrappers import program
from tests.harness import lockstep


def causal(scores):
    return torch.ones(scores.shape[-2:], dtype=torch.bool).tril()


# Each gives the weights from the scores and the padding, and says whether they can be fused.
WEIGHTS = {
    "scaled": (lambda self, s, pad: (0.5 * s / math.sqrt(8)).softmax(-1), True),
    "filled": (lambda self, s, pad: s.masked_fill(~causal(s), -math.inf).softmax(-1), True),
    "chosen": (lambda self, s, pad: torch.where(~pad, s * 0.3, -math.inf).softmax(-1), True),
    "added": (lambda self, s, pad: (s + pad * torch.finfo(torch.float32).min).softmax(-1), True),
    "learned": (lambda self, s, pad: (s + self.bias(pad[..., None].to(s.dtype))[..., 0] * 9).softmax(-1), False),
    "finite": (lambda self, s, pad: s.masked_fill(pad, -3).softmax(-1), False),
    "across": (lambda self, s, pad: s.softmax(-2), False),
    "reused": (lambda self, s, pad: s.softmax(-1) * s.softmax(-1).amax(), False),
}


def attending(weigh, heads):
    def forward(self, x, pad):
        q, k, v = self.project(x).unflatten(2, (3, heads, 8)).permute(2, 0, 3, 1, 4)
        pad = pad[:, None, None]
        if heads == 1:
            q, k, v, pad = q[:, 0], k[:, 0], v[:, 0], pad[:, 0]
        return (weigh(self, q @ k.transpose(-2, -1), pad) @ v).sin().mean()

    return program(forward, project=nn.Linear(5, 24 * heads), bias=nn.Linear(1, 1))


def batch(rows, length):
    return {"x": torch.randn(rows, length, 5), "pad": torch.arange(length) > torch.randint(length, (rows, 1))}


@pytest.mark.parametrize(("name", "heads"), [*((name, 2) for name in WEIGHTS), ("chosen", 1)])
def test_forms(export, name, heads):
    weigh, fused = WEIGHTS[name]
    batches = [batch(4, 11), batch(1, 1), batch(3, 20)]
    plan = export(attending(weigh, heads), batches[0], {"x": (0, 1), "pad": (0, 1)}).check_training(batches)
    assert ("attention gradient" in lockstep("inspect", plan).stdout) == fused


def test_a_query_that_sees_no_key_is_nan_as_in_pytorch(export):
    exported, blind = export(attending(WEIGHTS["chosen"][0], 2), batch(4, 6)), batch(4, 6)
    blind["pad"][2] = True
    assert exported.model(**blind).isnan()
    assert "NaN" in exported.refused_run(exported.compile(), [blind])
