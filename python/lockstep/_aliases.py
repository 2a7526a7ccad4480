"""Tensors that share memory."""

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import TypeAlias

import torch
from torch import Tensor
from torch.autograd import grad_mode

Layout: TypeAlias = tuple[int, int, tuple[int, ...], tuple[int, ...], torch.dtype]


def memory_of(tensor: Tensor) -> int:
    """The address of its storage; 0 if it has none."""
    plain = tensor.layout == torch.strided and type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta
    return tensor.untyped_storage().data_ptr() if plain and tensor.numel() else 0


def layout_of(tensor: Tensor) -> Layout:
    """Equal for two tensors that are the same elements in the same order."""
    return memory_of(tensor), int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride(), tensor.dtype


def bytes_spanned(tensor: Tensor) -> range:
    last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset())
    return range(first * tensor.element_size(), (first + last + 1) * tensor.element_size())


def bytes_of(tensor: Tensor) -> memoryview:
    """Its elements in row-major order, on the host."""
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def overlap(a: Tensor, b: Tensor) -> bool:
    """For two on one storage."""
    first, second = bytes_spanned(a), bytes_spanned(b)
    return first.start < second.stop and second.start < first.stop


def as_part_of(alias: Tensor, owner: Tensor) -> Callable[[Tensor], Tensor] | None:
    """The function that takes the alias's elements from the owner; None if it does not have them all."""
    if layout_of(alias) == layout_of(owner):
        return lambda whole: whole
    inner, outer = bytes_spanned(alias), bytes_spanned(owner)
    if alias.dtype != owner.dtype or not owner.is_contiguous() or inner.start < outer.start or inner.stop > outer.stop:
        return None
    start, shape, strides = int(alias.storage_offset() - owner.storage_offset()), alias.shape, alias.stride()
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    dense = [shape[axis] for axis in order]
    if all(shape[axis] == 1 or strides[axis] == math.prod(dense[place + 1 :]) for place, axis in enumerate(order)):
        back = [order.index(axis) for axis in range(len(order))]
        return lambda whole: whole.view(-1).narrow(0, start, math.prod(dense)).view(dense).permute(back)

    def gather(whole: Tensor) -> Tensor:
        places = torch.full((), start, device=whole.device)
        for extent, stride in zip(shape, strides, strict=True):
            places = places[..., None] + torch.arange(extent, device=whole.device) * stride
        return whole.view(-1)[places]

    return gather


def copies_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Detached copies, which share memory among themselves as the originals do."""
    storages: dict[int, torch.UntypedStorage] = {}

    def copy(tensor: Tensor) -> Tensor:
        if not (memory := memory_of(tensor)):
            return tensor.detach().clone()
        if memory not in storages:
            storages[memory] = tensor.untyped_storage().clone()
        return tensor.new_empty(0).set_(storages[memory], tensor.storage_offset(), tensor.shape, tensor.stride())

    return [copy(tensor) for tensor in tensors]


def keeping_versions(tensors: Iterable[Tensor]) -> contextlib.AbstractContextManager[None]:
    """For writes that never reach the tensors' own memory, and so must not count as changes."""
    return grad_mode._unsafe_preserve_version_counter(tuple(x for x in tensors if not x.is_inference()))
