"""Trains in plain PyTorch, so that each example can say how closely Lockstep follows."""

from collections.abc import Iterable, Mapping, Sequence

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
