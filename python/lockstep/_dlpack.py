"""Hands tensors to the runtime."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import dlpack

from lockstep._errors import Error


def capsule(name: str, tensor: Any) -> object:
    """A contiguous tensor in the host's memory is not copied."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
        raise Error(f"'{name}' must be a dense tensor with values")
    if tensor.dtype in (torch.uint16, torch.uint32):
        tensor = tensor.long()
    return dlpack.to_dlpack(tensor.detach().cpu().resolve_neg().contiguous())  # type: ignore[attr-defined]


def capsules(tensors: Mapping[str, Tensor]) -> dict[str, object]:
    return {name: capsule(name, tensor) for name, tensor in tensors.items()}
