"""Replacements, while a model is traced, for the parts of PyTorch 2.10 that would fix a free size or number."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lockstep._tracing import replaced

_NATIVE: Any = torch._C._nn
_CROSS_ENTROPY = _NATIVE.cross_entropy_loss
_NONE, _MEAN = 0, 1  # PyTorch's numbers for `reduction`


def _pooled_size(size: int, kernel: int, before: int, after: int, stride: int, dilation: int, ceil_mode: bool) -> int:
    """PyTorch's own rule branches on the remainder by the stride."""
    overhang = after - dilation * (kernel - 1) - 1
    if ceil_mode:
        # A last window may be short, but must start within the input or the padding before it.
        overhang = min(overhang + stride - 1, -1)
    return (size + before + overhang) // stride + 1


def _cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """PyTorch's own reads every size as a number if the targets are probabilities. It still reports misuse."""
    probabilities = target.is_floating_point() and logits.dim() > 1 and target.shape == logits.shape
    fitting = weight is None or (probabilities and weight.shape == logits.shape[1:2])
    if not (probabilities and fitting and ignore_index < 0 and label_smoothing <= 1):
        loss: Tensor = _CROSS_ENTROPY(logits, target, weight, reduction, ignore_index, label_smoothing)
        return loss
    if label_smoothing > 0:
        target = target * (1 - label_smoothing) + label_smoothing / logits.shape[1]
    terms = logits.log_softmax(1) * target
    if weight is not None:
        terms = terms * weight.reshape(-1, *[1] * (logits.dim() - 2))
    losses = -terms.sum(1)
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training or running_mean is None or running_var is None:
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, 0.0, eps)
    mean, variance = torch.zeros_like(running_mean), torch.zeros_like(running_var)
    result = F.batch_norm(input, mean, variance, weight, bias, True, 1.0, eps)
    for running, seen in (running_mean, mean), (running_var, variance):
        running.detach().mul_(1 - momentum).add_(seen.detach() * momentum)
    return result


def _dropout(input: Tensor, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not training:
        return input
    scale: Tensor = torch.ops.lockstep.dropout_scale(input.detach(), torch.scalar_tensor(p, dtype=torch.float64))
    return input.mul_(scale) if inplace else input * scale


# For when a number among the arguments changes from step to step.
WITH_SYMBOLIC_NUMBERS: dict[Callable[..., Any], Callable[..., Tensor]] = {
    F.batch_norm: _batch_norm,
    F.dropout: _dropout,
}


@contextlib.contextmanager
def leaving_sizes_free() -> Iterator[None]:
    with (
        replaced(sys.modules["torch._meta_registrations"], "pooling_output_shape_pad_lr", _pooled_size),
        replaced(_NATIVE, "cross_entropy_loss", _cross_entropy),
    ):
        yield
