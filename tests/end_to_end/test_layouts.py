"""Models whose tensors lie in another order than they are written in, against PyTorch."""

import pytest
import torch
from torch import nn

from tests.end_to_end.wrappers import program

WIDTH = 32


def batch(rows, length):
    return {"x": torch.randn(rows, length, WIDTH), "pad": torch.arange(length) > torch.randint(length, (rows, 1))}


def attends_to_another(self, x, pad):
    first = x.transpose(0, 1)
    return self.attention(first.sin(), first, first, key_padding_mask=pad, need_weights=False)[0].cos().mean()


def attends_to_itself(self, x, pad):
    hidden = self.one(x).transpose(0, 1)
    hidden = hidden + self.attention(hidden, hidden, hidden, key_padding_mask=pad, need_weights=False)[0]
    return (self.two(hidden).sin() * ~pad.T[..., None]).mean()


def rotates_three_axes(self, x, pad):
    parts = torch.stack([x, x.cos(), x * pad[..., None]], 2).permute(1, 2, 0, 3)
    return (self.two(self.one(parts).tanh()) * parts).mean()


def cuts_after_turning(self, x, pad):
    turned = self.one(x * ~pad[..., None]).unflatten(2, (8, 4)).permute(2, 1, 0, 3).flatten(1, 2)
    return (self.two(turned[1::2].permute(1, 0, 2).flatten(1).repeat(1, 2)) * turned[7, :, 2:3]).sin().mean()


@pytest.mark.parametrize("forward", [attends_to_another, attends_to_itself, rotates_three_axes, cuts_after_turning])
def test_trains_as_written(export, forward):
    model = program(
        forward, one=nn.Linear(WIDTH, WIDTH), two=nn.Linear(WIDTH, WIDTH), attention=nn.MultiheadAttention(WIDTH, 2)
    )
    batches = [batch(4, 11), batch(1, 1), batch(3, 3), batch(5, 40)]
    export(model, batches[0], {"x": (0, 1), "pad": (0, 1)}).check_training(batches)
