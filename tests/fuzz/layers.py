"""Layers for the random programs, which give a mesh something to divide. Few of their sizes divide evenly."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 4
VOCABULARY = 7


class Gated(nn.Module):
    """The gate and the value are halves of one projection."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 10), nn.Linear(5, WIDTH)

    def forward(self, x):
        gate, value = self.up(x).chunk(2, -1)
        return self.down(F.silu(gate) * value)


class FusedAttention(nn.Module):
    """Three heads, whose queries, keys and values are slices of one projection."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 18), nn.Linear(6, WIDTH)

    def forward(self, x, causal, written_out):
        query, key, value = (part.unflatten(2, (3, 2)).transpose(1, 2) for part in self.qkv(x).split(6, 2))
        if written_out:
            scores, places = query @ key.transpose(2, 3), torch.arange(x.size(1))
            mixed = (scores.masked_fill(places[:, None] < places, -torch.inf) if causal else scores).softmax(3) @ value
        else:
            mixed = F.scaled_dot_product_attention(query, key, value, is_causal=causal)
        return self.out(mixed.transpose(1, 2).flatten(2))


class GroupedAttention(nn.Module):
    """Six query heads share two key heads, which may come from another sequence."""

    def __init__(self):
        super().__init__()
        self.query, self.memory, self.out = nn.Linear(WIDTH, 12), nn.Linear(WIDTH, 8), nn.Linear(12, WIDTH)

    def forward(self, x, memory, repeated):
        query = self.query(x).unflatten(2, (6, 2)).transpose(1, 2)
        key, value = self.memory(memory).unflatten(2, (2, 2, 2)).permute(3, 0, 2, 1, 4)
        if repeated:
            key, value = key.repeat_interleave(3, 1), value.repeat_interleave(3, 1)
        mixed = F.scaled_dot_product_attention(query, key, value, enable_gqa=not repeated)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Convolutions(nn.Module):
    """Along axis 1. The middle one is depthwise, and looks only back."""

    def __init__(self):
        super().__init__()
        self.up, self.each, self.down = (
            nn.Conv1d(WIDTH, 5, 3, padding=1),
            nn.Conv1d(5, 5, 2, groups=5),
            nn.Conv1d(5, WIDTH, 3),
        )

    def forward(self, x, dilation):
        hidden = self.each(F.pad(self.up(x.transpose(1, 2)).tanh(), (1, 0)))
        return F.conv1d(hidden, self.down.weight, self.down.bias, padding=dilation, dilation=dilation).transpose(1, 2)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 3)
        self.up, self.down = nn.Parameter(torch.randn(3, WIDTH, 2) * 0.5), nn.Parameter(torch.randn(3, 2, WIDTH) * 0.5)

    def forward(self, x):
        hidden = torch.einsum("...d,edh->...eh", x, self.up).tanh() * self.router(x).softmax(-1)[..., None]
        return torch.einsum("...eh,ehd->...d", hidden, self.down)


def make_layers():
    return {
        "mlp": nn.Sequential(nn.Linear(WIDTH, 7), nn.GELU(), nn.Linear(7, WIDTH)),
        "norm": nn.LayerNorm(WIDTH, eps=0.1),
        "embed": nn.Embedding(VOCABULARY, WIDTH),
        "gated": Gated(),
        "attend": FusedAttention(),
        "grouped": GroupedAttention(),
        "convolve": Convolutions(),
        "experts": Experts(),
    }
