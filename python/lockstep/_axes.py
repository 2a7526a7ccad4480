"""Which axes of a batch's tensors hold its rows, and which others vary."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from lockstep._batches import Leaves, by_place, name_of, tensors_of
from lockstep._errors import Error
from lockstep._trees import Place

Dynamic: TypeAlias = Mapping[str, int | Sequence[int]]
BatchAxes: TypeAlias = Mapping[str, int | None]


def _axis(place: Place, tensor: Tensor, axis: Any) -> int:
    if not (isinstance(axis, int) and -tensor.dim() <= axis < tensor.dim()):
        raise Error(f"'{name_of(place)}' has shape {list(tensor.shape)}, and so no axis {axis!r}")
    return axis % tensor.dim()


def listed_axes(given: Dynamic, leaves: Leaves, key: str | None) -> dict[Place, frozenset[int]]:
    """With a `key`, each name must be a tensor's."""
    return {
        place: frozenset(_axis(place, leaves[place], axis) for axis in (axes if isinstance(axes, Sequence) else [axes]))
        for place, axes in by_place(given, leaves, key).items()
    }


def batch_axes(given: BatchAxes, leaves: Leaves, key: str | None) -> dict[Place, int | None]:
    """Of every tensor. It is 0 unless another is given, or the tensor is a scalar."""
    chosen = by_place(given, leaves, key)
    axes = {place: chosen.get(place, 0 if tensor.dim() else None) for place, tensor in tensors_of(leaves).items()}
    return {place: None if axis is None else _axis(place, leaves[place], axis) for place, axis in axes.items()}
