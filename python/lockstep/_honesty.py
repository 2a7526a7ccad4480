"""What a traced graph would silently lose: refused if it changes gradients, and otherwise warned about."""

import contextlib
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from lockstep._errors import ExportError
from lockstep._tracing import replaced, traced_graph

_REMEDY = "remove it, or write it as the backward of a torch.autograd.Function"


def _name(hooks: dict[Any, Any]) -> str:
    hook = next(iter(hooks.values()))
    hook = getattr(hook, "hook", hook)
    return str(getattr(hook, "__qualname__", type(hook).__name__))


def refuse_hooks(model: nn.Module) -> None:
    everywhere = torch.nn.modules.module
    owners: list[tuple[str, Any, tuple[str, ...]]] = [
        ("every module", everywhere, ("_global_backward_hooks", "_global_backward_pre_hooks"))
    ]
    for path, module in model.named_modules():
        owners.append((f"module '{path}'" if path else "the model", module, ("_backward_hooks", "_backward_pre_hooks")))
    for path, parameter in model.named_parameters():
        owners.append((f"parameter '{path}'", parameter, ("_backward_hooks", "_post_accumulate_grad_hooks")))
    for what, owner, fields in owners:
        for hooks in filter(None, (getattr(owner, field, None) for field in fields)):
            raise ExportError(f"{what} has the gradient hook {_name(hooks)}, which a plan cannot run; {_REMEDY}")


def _refusing(
    owner: Any, name: str, message: str, unless: Callable[..., bool] = lambda *_, **__: False
) -> contextlib.AbstractContextManager[None]:
    original = getattr(owner, name)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if traced_graph() is None or unless(*args, **kwargs):
            return original(*args, **kwargs)
        raise ExportError(message)

    return replaced(owner, name, guarded)


def _python_state(model: nn.Module) -> dict[str, Any]:
    state: dict[str, Any] = {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float) and value == value
    }
    generator: Any = np.random.get_state(legacy=False)
    return state | {
        "the state of `random`": random.getstate(),
        "the state of `numpy.random`": generator["state"].get("pos"),
    }


@contextlib.contextmanager
def losing_nothing(model: nn.Module) -> Iterator[None]:
    refuse_hooks(model)
    before: dict[str, Any] = {}
    changed: list[str] = []

    def compare(*_: Any) -> None:
        changed.extend(name for name, value in _python_state(model).items() if before.get(name, value) != value)

    with (
        _refusing(
            torch.Tensor, "register_hook", f"a plan cannot run the gradient hook of Tensor.register_hook; {_REMEDY}"
        ),
        # Every kind of grad_fn registers its hooks through this.
        _refusing(torch.autograd.Function, "_register_hook", f"a plan cannot run a hook on a grad_fn; {_REMEDY}"),
        _refusing(
            torch.autograd.graph.saved_tensors_hooks,
            "__enter__",
            f"a plan cannot run saved_tensors_hooks, which may change gradients; {_REMEDY}",
            # PyTorch's own, as in save_on_cpu, give back what was saved.
            unless=lambda hooks: str(getattr(hooks.pack_hook, "__module__", "")).startswith("torch."),
        ),
        _refusing(torch.autograd, "grad", "a plan cannot call torch.autograd.grad inside the model"),
        _refusing(
            torch.autograd, "backward", "a plan cannot call backward() inside the model; return the loss instead"
        ),
        _refusing(torch.Tensor, "backward", "a plan cannot call backward() inside the model; return the loss instead"),
        model.register_forward_pre_hook(lambda *_: before.update(_python_state(model))),
        model.register_forward_hook(compare),
    ):
        yield
    if changed:
        warnings.warn(
            f"forward changes {', '.join(changed)}, but a plan repeats at every step what this one call did; "
            "keep what must change in a buffer, and draw random numbers with torch",
            stacklevel=2,
        )
