"""Learns of the next use of a tensor, by giving it another class until then.

PyTorch's version counters miss writes through `.data` and NumPy, and nothing counts reads. But every function that
takes a tensor of a subclass first asks that class, and so does the `.data` that leads to such a write.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

_RELEASE = "_lockstep_release"
_TENSOR: Any = Tensor
_PROPERTIES = (
    "shape dtype device layout ndim requires_grad grad grad_fn is_leaf is_cuda is_cpu is_meta is_sparse _version"
)
# What neither shows a tensor's values nor leads to them.
_HARMLESS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(_TENSOR.grad.__set__, _TENSOR.requires_grad.__set__, Tensor.requires_grad_, Tensor.__hash__, Tensor.__len__),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.element_size, Tensor.is_floating_point, Tensor.is_complex),
}


class _Held:
    """The methods of such a class. It is no base of theirs, or Python would not let a tensor change to it."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in _HARMLESS:
            for thing in pytree.tree_leaves((args, kwargs)):
                release(thing)
            if not all(hasattr(kind, "_plain") or kind is Tensor for kind in types):
                return func(*args, **kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        release(self)
        return copy.deepcopy(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        release(self)
        return self.__reduce_ex__(protocol)

    def __repr__(self) -> str:
        release(self)
        return repr(self)


@functools.cache
def _held_form(kind: type) -> type:
    return type(
        kind.__name__,
        (kind,),
        {name: x for name, x in vars(_Held).items() if callable(x) or isinstance(x, classmethod)} | {"_plain": kind},
    )


def is_held(thing: Any) -> bool:
    return isinstance(thing, Tensor) and _RELEASE in vars(thing)


def hold(tensor: Tensor, on_release: Callable[[], None]) -> None:
    """If `on_release` raises, the tensor stays held."""
    vars(tensor)[_RELEASE] = on_release
    tensor.__class__ = _held_form(type(tensor))


def release(thing: Any) -> None:
    if not is_held(thing):
        return
    on_release = vars(thing).pop(_RELEASE)
    thing.__class__ = thing._plain
    try:
        on_release()
    except BaseException:
        hold(thing, on_release)
        raise
