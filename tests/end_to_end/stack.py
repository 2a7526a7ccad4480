"""A small language model with all that the memory-saving rewrites could trip over, and its references."""

import copy
import math

import torch
from torch import nn
from torch.nn import functional as F

from tests.end_to_end.wrappers import sentences
from tests.harness import allowed_error, distance, optimizer_for

VOCABULARY = 23
HALVES = {"bf16": torch.bfloat16, "f16": torch.float16}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        query, key, value = self.mix(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.feed(x)


class Stack(nn.Module):
    """Has a tied, a frozen and an unused weight, and sizes that no rank count divides."""

    def __init__(self, width=16, depth=2):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        self.embed.weight = self.head.weight
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.frozen = nn.Parameter(torch.rand(width) + 0.5, requires_grad=False)
        self.unused = nn.Parameter(torch.randn(5))

    def forward(self, tokens, labels):
        scores = self.head(self.blocks(self.embed(tokens) * self.frozen))
        return F.cross_entropy(scores.flatten(0, 1), labels.flatten())


def text():
    return [sentences(rows, length, VOCABULARY) for rows, length in ((7, 9), (3, 14), (1, 5), (5, 2))]


def autocast(model, batches, precision, clip_norm=None, loss_scale=65536.0, loss_scale_steps=2000, **recipe):
    """The losses, the final state_dict and the loss scales of PyTorch's mixed precision."""
    model = copy.deepcopy(model)
    update = optimizer_for(model, **recipe)
    scaler = torch.amp.GradScaler("cpu", loss_scale, growth_interval=loss_scale_steps, enabled=precision == "f16")
    losses, scales = [], []
    for batch in batches:
        update.zero_grad()
        with torch.autocast("cpu", HALVES[precision]):
            loss = model(**batch)
        losses.append(loss.item())
        scales.append(scaler.get_scale())
        scaler.scale(loss).backward()
        scaler.unscale_(update)
        if clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        scaler.step(update)
        scaler.update()
    return losses, model.state_dict(), scales


def assert_as_near_as_autocast(results, exact, mixed, start, label=""):
    """Two roundings differ, so each is measured against float64. Overall, ours may be twice as far off as PyTorch's.

    Each tensor is also held to its own update. One tensor's error varies more than the total, so it may be four times
    PyTorch's, which counts as no less than PyTorch's average for an update of that size.
    """
    weights, state = results.weights, exact[1]
    assert weights.keys() == state.keys()
    ours, theirs, moved = (
        {name: distance(other[name], tensor) for name, tensor in state.items()} for other in (weights, mixed[1], start)
    )
    assert 0 < math.hypot(*ours.values()) <= 2 * math.hypot(*theirs.values()), label
    average = math.hypot(*theirs.values()) / math.hypot(*(moved[n] for n in state if state[n].is_floating_point()))
    for name, tensor in state.items():
        allowed = 4 * max(theirs[name], average * moved[name]) + allowed_error(tensor, start[name])
        assert ours[name] <= allowed, (
            f"{label}: {name} off by {ours[name]} and in PyTorch by {theirs[name]}, moved {moved[name]}"
        )
    torch.testing.assert_close(results.losses, exact[0], rtol=2**-7, atol=0, msg=lambda text: f"{label}: {text}")
