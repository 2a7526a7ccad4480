"""Carries the backward of each custom autograd.Function into the traced graph.

The backward is traced right after the forward, on placeholders for the gradients. One op then ties the
outputs, the placeholders, the inputs and their gradients together.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from lockstep._errors import ExportError
from lockstep._tracing import grad_enabled_in, replaced, traced_graph


class _Context:
    """Stands for the `ctx` of forward and backward."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Tensor | None, ...] = ()
        self.dirty_tensors: tuple[Tensor, ...] = ()
        self.non_differentiable: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        self.dirty_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.non_differentiable = tensors

    def save_for_forward(self, *tensors: Tensor) -> None:
        """Forward-mode differentiation is never asked for."""

    def set_materialize_grads(self, value: bool) -> None:
        """An output that the loss does not use always gets zeros."""


def _among(tensor: Any, others: tuple[Tensor, ...]) -> bool:
    return any(tensor is other for other in others)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _trace_backward(
    kind: Any, context: _Context, args: tuple[Any, ...], given: list[Any]
) -> list[tuple[Tensor, Tensor]]:
    """Each input that needs a gradient and gets one, with it."""
    # The backward may overwrite what it saved, which the rest of the forward pass still needs. Copies cost nothing.
    copies = torch.utils._pytree.tree_map_only(Tensor, Tensor.clone, vars(context))
    vars(context).update(copies)
    backward = kind.vjp if kind.vjp is not Function.vjp else kind.backward
    try:
        returned = (
            backward(context, list(given)) if getattr(kind, "boxed_grads_call", False) else backward(context, *given)
        )
    except Exception as error:
        raise ExportError(f"the backward of {kind.__qualname__} cannot be traced: {error}") from error
    gradients = returned if isinstance(returned, tuple) else (returned,)
    if len(gradients) < len(args) or any(extra is not None for extra in gradients[len(args) :]):
        raise ExportError(
            f"the backward of {kind.__qualname__} returns {len(gradients)} gradients for {len(args)} inputs"
        )
    return [
        (x, gradient.sum_to_size(x.shape).to(x.dtype))
        for x, gradient, needed in zip(args, gradients, context.needs_input_grad, strict=False)
        if needed and gradient is not None
    ]


def _trace(kind: Any, forward: Callable[[_Context], Any], args: tuple[Any, ...], wanted: bool) -> Any:
    """Ends with gradients switched as `wanted` says."""
    context = _Context(tuple(wanted and _is_float(x) and x.requires_grad for x in args))
    torch._C._set_grad_enabled(False)
    returned = forward(context)
    outputs = list(returned) if isinstance(returned, tuple) else [returned]
    places = [i for i, x in enumerate(outputs) if _is_float(x) and not _among(x, context.non_differentiable)]
    if not places or not any(context.needs_input_grad):
        outputs = [x.detach() if _is_float(x) and not _among(x, context.dirty_tensors) else x for x in outputs]
        torch._C._set_grad_enabled(wanted)
        return tuple(outputs) if isinstance(returned, tuple) else outputs[0]

    dirty = context.dirty_tensors
    incoming = {i: torch.ops.lockstep.incoming_gradient(outputs[i]) for i in places}
    given = [
        incoming[i].clone() if i in incoming else torch.zeros_like(x) if isinstance(x, Tensor) else None
        for i, x in enumerate(outputs)
    ]
    pairs = _trace_backward(kind, context, args, given)
    outputs = [x.detach() if i not in incoming and _is_float(x) else x for i, x in enumerate(outputs)]
    torch._C._set_grad_enabled(True)
    values = [outputs[i] for i in places]
    tied = torch.ops.lockstep.custom_gradient(
        values, list(incoming.values()), [x for x, _ in pairs], [g for _, g in pairs]
    )
    for i, value in zip(places, tied, strict=True):
        outputs[i] = outputs[i].copy_(value) if _among(outputs[i], dirty) else value
    return tuple(outputs) if isinstance(returned, tuple) else outputs[0]


def _carrying(kind: Any) -> Callable[..., Any]:
    """A replacement for the class's forward. Were it named so, export would record its lines as the model's."""
    original = inspect.unwrap(kind.forward, stop=lambda function: not hasattr(function, "carries_backward"))
    separate_setup = kind.setup_context is not Function.setup_context

    def replacement(*args: Any, **kwargs: Any) -> Any:
        graph = traced_graph()
        # Only `apply` brings in the backward. It switches gradients off, and makes a context of its own.
        if graph is None or torch.is_grad_enabled() or (args and isinstance(args[0], _Context)):
            return original(*args, **kwargs)
        inputs = args if separate_setup else args[1:]

        def run(context: _Context) -> Any:
            if not separate_setup:
                return original(context, *inputs, **kwargs)
            output = original(*inputs, **kwargs)
            kind.setup_context(context, inputs, output)
            return output

        return _trace(kind, run, inputs, grad_enabled_in(graph))

    vars(replacement).update(__wrapped__=original, carries_backward=True)
    return replacement


def _descendants(kind: type) -> set[type]:
    return {found for child in kind.__subclasses__() for found in (child, *_descendants(child))}


@contextlib.contextmanager
def carrying_backwards() -> Iterator[None]:
    """It is `forward` that is replaced, because a model may have stored `apply` long before."""
    with contextlib.ExitStack() as undo:

        def adopt(kind: type) -> None:
            if not kind.__module__.startswith(("torch._", "torch.autograd.")):
                undo.enter_context(replaced(kind, "forward", staticmethod(_carrying(kind))))

        for kind in _descendants(Function):
            adopt(kind)
        undo.enter_context(replaced(Function, "__init_subclass__", classmethod(adopt)))
        yield


def identity_with_backward(tensor: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    class GradientHook:
        vjp = staticmethod(lambda _, gradient: function(gradient))

    wanted = torch.is_grad_enabled()
    result: Tensor = _trace(GradientHook, lambda _: tensor.clone(), (tensor,), True)
    torch._C._set_grad_enabled(wanted)
    return result
