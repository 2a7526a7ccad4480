"""Models whose weights and regions are in half precision."""

import copy
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn, optim
from torch.nn import functional as F

import lockstep
from tests import harness
from tests.python.models import LAYOUTS, Script, Small, rows


class Block(nn.Module):
    """A frozen body, which writes to a buffer and in place, and a float32 adapter."""

    def __init__(self, dtype, frozen):
        super().__init__()
        self.table, self.qkv = nn.Embedding(11, 16), nn.Linear(16, 48)
        self.conv, self.norm, self.last = (
            nn.Conv1d(16, 16, 3, padding=1, bias=False),
            nn.BatchNorm1d(16),
            nn.LayerNorm(16),
        )
        self.to(dtype).requires_grad_(not frozen)
        self.down, self.up = nn.Linear(16, 2), nn.Linear(2, 16)

    def forward(self, tokens):
        x = self.table(tokens)
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x += self.up(self.down(x.float())).to(x.dtype)
        x = self.norm(self.conv(x.mT)).mT.contiguous()
        x[:, 0] = 0.5
        logits = torch.einsum("btd,vd->btv", self.last(F.gelu(x)), self.table.weight)
        return F.cross_entropy(logits.float().flatten(0, 1), tokens.roll(1, 1).flatten())


def tokens():
    return [torch.randint(11, (n, 6)) for n in (5, 8, 3)]


def assert_as_near_as_pytorch(ours, theirs, exact, start):
    """To the result in float64, since PyTorch's own rounds too."""
    for name, right in exact.items():
        assert ours[name].dtype == theirs[name].dtype
        error, allowed = ((x[name].double() - right).norm() for x in (ours, theirs))
        assert error <= 2 * allowed + 0.01 * (right - start[name].double()).norm(), name


def in_float64(model, data):
    model = copy.deepcopy(model).double()
    model.down.register_forward_pre_hook(lambda _, args: args[0].double())
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    for batch in data:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(
    ("dtype", "frozen", "layout"),
    [(torch.bfloat16, True, "uneven"), (torch.bfloat16, False, "zero3"), (torch.float16, False, "one")],
)
def test_half_weights_beside_float32_adapters(dtype, frozen, layout):
    data = tokens()
    script = Script(
        data[0],
        lambda: Block(dtype, frozen),
        partial(optim.SGD, lr=0.1, momentum=0.5),
        lambda m, x: m(x),
        **LAYOUTS[layout],
    )
    exact = in_float64(script.models[1], data)
    for batch in data:
        assert script.trainer.step(batch) == pytest.approx(script.eager_step(batch), rel=0.02)
    assert_as_near_as_pytorch(*(model.state_dict() for model in script.models), exact, script.start)
    assert script.optimizer.state.keys() == {p for p in script.model.parameters() if p.requires_grad}


def test_the_command_takes_half_weights(tmp_path):
    model, batch = Block(torch.bfloat16, frozen=False), tokens()[1]
    start, exact = copy.deepcopy(model.state_dict()), in_float64(model, [batch])
    lockstep.export(model, batch, tmp_path / "model.pt2")
    save_file({"tokens": batch}, tmp_path / "data.safetensors")
    harness.lockstep("compile", tmp_path / "model.pt2", "-o", tmp_path / "plan", "--lr", 0.1, "--momentum", 0.5)
    harness.lockstep(
        "run", tmp_path / "plan", "--data", tmp_path / "data.safetensors", "--batch-size", 8, "--out", tmp_path / "out"
    )
    model(batch).backward()
    optim.SGD(model.parameters(), lr=0.1).step()
    assert_as_near_as_pytorch(load_file(tmp_path / "out/model.safetensors"), model.state_dict(), exact, start)


def test_a_product_keeps_the_type_that_the_model_gives_it():
    def body(m, x):
        half, weight = x.bfloat16(), m.w.bfloat16()
        with torch.autocast("cpu", torch.bfloat16):
            cast = x @ m.w
        return {
            "loss": (half.float() @ weight.float()).sum(),
            "half": (half @ weight).sum(),
            "cast": cast.float().sum(),
        }

    model, x = Small(body), rows(1)[0] * 100
    trainer = lockstep.compile(model, x, lr=0, outputs=True)
    trainer.step(x)
    torch.testing.assert_close(trainer.outputs, model(x), rtol=1e-6, atol=0)
