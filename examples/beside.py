"""Trains in plain PyTorch, so that each example can say how closely Lockstep follows."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

Batch = Mapping[str, Tensor]


def eager_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch, clip_norm: float | None = None
) -> float:
    """In the model's own float type."""
    dtype = next(model.parameters()).dtype
    model.zero_grad()
    loss = pytree.tree_leaves(
        model(**{name: x.to(dtype) if x.is_floating_point() else x for name, x in batch.items()})
    )[0]
    loss.backward()
    if clip_norm is not None:
        nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
    optimizer.step()
    return float(loss.detach())


def report(name: str, ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Prints and returns the largest relative gap between two loss curves."""
    gap = max(abs(a - b) / abs(b) for a, b in zip(ours, theirs, strict=True))
    print(
        f"{name}: the loss goes from {ours[0]:.4f} to {ours[-1]:.4f}, at most {gap:.1e} from the reference's",
        flush=True,
    )
    return gap


def largest_gap(ours: Iterable[Tensor], theirs: Iterable[Tensor]) -> float:
    return max(float((a - b.detach()).abs().max()) for a, b in zip(ours, theirs, strict=True))


@torch.no_grad()
def weight_gap(ours: nn.Module, theirs: nn.Module, start: nn.Module) -> float:
    """The distance between two trained models, as a share of how far the second has moved from `start`."""

    def distance(a: nn.Module, b: nn.Module) -> float:
        pairs = zip(a.parameters(), b.parameters(), strict=True)
        return math.hypot(*(float(torch.dist(x.double(), y.double())) for x, y in pairs))

    return distance(ours, theirs) / distance(theirs, start)


class Trained(NamedTuple):
    model: nn.Module
    losses: list[float]


class Gaps(NamedTuple):
    loss: float
    weights: float


def compare(start: nn.Module, ours: Trained, stock: Trained, precise: Trained, precision: str) -> tuple[Gaps, ...]:
    """Prints and returns the gaps of each pair of runs. The last pair shows what PyTorch's own rounding does."""
    found = []
    for name, a, b in [
        ("Lockstep against PyTorch", ours, stock),
        (f"Lockstep against PyTorch in {precision}", ours, precise),
        (f"PyTorch against PyTorch in {precision}", stock, precise),
    ]:
        found.append(Gaps(report(name, a.losses, b.losses), weight_gap(a.model, b.model, start)))
        print(f"  the weights differ by {found[-1].weights:.1e} of the distance that the reference's have moved")
    return tuple(found)
