"""What stands for tensors and for Python's numbers while an optimiser is traced."""

import builtins
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from lockstep._containers import ABSENT, is_number
from lockstep._conversions import Conversions, stand_in
from lockstep._optim.graph import NUMBER, TRUTH, WRITE, Graph, Node, Type, Untraceable, View, aten
from lockstep._tracing import calling_frame, replaced
from lockstep._variables import is_whole


class Run(Protocol):
    graph: Graph
    conversions: Conversions

    def decide(self, condition: Node) -> bool: ...


@dataclasses.dataclass(eq=False)
class Memory:
    """What a tensor and its views hold at this point of the step."""

    value: Node


class Traced(Tensor):
    """It has a shape, strides, a type and a device, and no values."""

    memory: Memory
    views: tuple[View, ...]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(memory: Memory, like: Tensor, device: torch.device, views: tuple[View, ...] = ()) -> "Traced":
        tensor: Traced = Tensor._make_wrapper_subclass(
            Traced, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        tensor.memory, tensor.views = memory, views
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        raise Untraceable("it keeps a tensor from one step to the next outside its state")

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<a traced tensor {list(self.shape)}>"

    def read(self, graph: Graph) -> Node:
        return functools.reduce(graph.view, self.views, self.memory.value)

    def write(self, graph: Graph, value: Node) -> None:
        base = self.memory.value
        arguments = ("base", base), ("value", value), ("views", self.views)
        self.memory.value = graph.add(WRITE, arguments, base.type) if self.views else value


def type_of(tensor: Tensor) -> Type:
    return Type(tuple(tensor.shape), tensor.dtype)


def _operator(
    op: Any, keeps_whole: bool = True, reflected: bool = False, **settings: Any
) -> Callable[["Number", Any], Any]:
    def apply(self: "Number", other: Any) -> Any:
        if not isinstance(other, int | float) and not is_number(other):
            return NotImplemented
        operands = [self, self.like(other)][:: -1 if reflected else 1]
        return self.apply(op, *operands, whole=keeps_whole and all(x.whole for x in operands), **settings)

    return apply


def _comparison(op: Any) -> Callable[["Number", Any], Any]:
    def compare(self: "Number", other: Any) -> Any:
        if not isinstance(other, int | float) and not is_number(other):
            return NotImplemented
        return self.run.decide(self.compared(op, other))

    return compare


class Number(torch.SymFloat):
    """An int or a float, held in a float64 scalar. Its base class is what PyTorch's functions take for a number."""

    def __init__(self, run: Run, value: Node, whole: bool) -> None:
        self.run, self.value, self.whole = run, value, whole

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int if self.whole else float

    def like(self, other: Any) -> "Number":
        return (
            other if type(other) is Number else Number(self.run, self.run.graph.constant(float(other)), is_whole(other))
        )

    def apply(self, op: Any, *operands: "Number", whole: bool = False, **settings: Any) -> "Number":
        arguments = [(formal.name, x.value) for formal, x in zip(op._schema.arguments, operands, strict=False)]
        return Number(self.run, self.run.graph.add(op, (*arguments, *settings.items()), NUMBER), whole)

    def compared(self, op: Any, other: Any) -> Node:
        return self.run.graph.add(op, (("self", self.value), ("other", self.like(other).value)), TRUTH)

    __add__, __radd__ = _operator(aten.add.Tensor), _operator(aten.add.Tensor, reflected=True)
    __sub__, __rsub__ = _operator(aten.sub.Tensor), _operator(aten.sub.Tensor, reflected=True)
    __mul__, __rmul__ = _operator(aten.mul.Tensor), _operator(aten.mul.Tensor, reflected=True)
    __mod__, __rmod__ = _operator(aten.remainder.Tensor), _operator(aten.remainder.Tensor, reflected=True)
    __truediv__, __rtruediv__ = _operator(aten.div.Tensor, False), _operator(aten.div.Tensor, False, reflected=True)
    __floordiv__ = _operator(aten.div.Tensor_mode, rounding_mode="floor")
    __rfloordiv__ = _operator(aten.div.Tensor_mode, reflected=True, rounding_mode="floor")
    __rpow__ = _operator(aten.pow.Tensor_Tensor, False, reflected=True)
    __eq__, __ne__ = _comparison(aten.eq.Tensor), _comparison(aten.ne.Tensor)
    __lt__, __le__ = _comparison(aten.lt.Tensor), _comparison(aten.le.Tensor)
    __gt__, __ge__ = _comparison(aten.gt.Tensor), _comparison(aten.ge.Tensor)

    def __pow__(self, other: Any) -> Any:
        if type(other) in (int, float):
            return self.apply(aten.pow.Tensor_Scalar, self, exponent=other)
        return _operator(aten.pow.Tensor_Tensor, False)(self, other)

    def __neg__(self) -> "Number":
        return self.apply(aten.neg.default, self, whole=self.whole)

    def __pos__(self) -> "Number":
        return self

    def __abs__(self) -> "Number":
        return self.apply(aten.abs.default, self, whole=self.whole)

    def __floor__(self) -> "Number":
        return self.apply(aten.floor.default, self, whole=True)

    def __ceil__(self) -> "Number":
        return self.apply(aten.ceil.default, self, whole=True)

    def __trunc__(self) -> "Number":
        return self.apply(aten.trunc.default, self, whole=True)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __float__(self) -> NoReturn:
        refuse_plain_number(self.run, "float")

    def __int__(self) -> NoReturn:
        refuse_plain_number(self.run, "int")

    def __hash__(self) -> NoReturn:
        refuse_plain_number(self.run, "hash")

    def __index__(self) -> NoReturn:
        refuse_plain_number(self.run, "index")

    def __repr__(self) -> str:
        return "<a traced number>"


_MATH = {
    name: getattr(aten, name).default
    for name in ["sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan", "tanh", "erf"]
}
_PLAIN = {name: getattr(math, name) for name in (*_MATH, "pow", "fabs")}


def refuse_plain_number(run: Run, conversion: str) -> NoReturn:
    """Unless a stand-in for the function that the caller used can do without."""
    frame = calling_frame()
    if conversion in ("int", "float"):
        run.conversions.ask(frame, conversion)
    for name, function in _PLAIN.items():
        run.conversions.ask(frame, name, function)
    raise Untraceable(
        f"{frame.f_code.co_filename}:{frame.f_lineno} needs a number that changes as a plain Python number"
    )


def _as_number(thing: Any) -> Any:
    return thing.item() if isinstance(thing, Traced) else thing


def _from_math(name: str) -> Callable[..., Any]:
    def function(*given: Any) -> Any:
        x, *rest = args = list(map(_as_number, given))
        if not any(type(x) is Number for x in args):
            return _PLAIN[name](*args)
        if name in ("pow", "fabs"):
            return 1.0 * (x ** rest[0] if rest else abs(x))
        return math.log(x) / math.log(rest[0]) if rest else x.apply(_MATH[name], x)

    return function


def _choosing(plain: Callable[..., Any], op: Any) -> Callable[..., Any]:
    """For `max` and `min`, which would each be a branch."""

    def choose(*args: Any, **kwargs: Any) -> Any:
        symbol = next((x for x in args if type(x) is Number), None)
        if symbol is None or kwargs or not all(isinstance(x, int | float) for x in args):
            return plain(*args, **kwargs)
        best, *others = map(symbol.like, args)
        for other in others:
            value = symbol.run.graph.where(other.compared(op, best), other.value, best.value)
            best = Number(symbol.run, value, best.whole and other.whole)
        return best

    return choose


def _converted(name: str, before: Any) -> Any:
    if before is not ABSENT:
        return _from_math(name)

    def convert(thing: Any) -> Any:
        if type(number := _as_number(thing)) is not Number:
            return None
        return math.trunc(number) if name == "int" else Number(number.run, number.value, whole=False)

    return stand_in(int if name == "int" else float, convert)


@contextlib.contextmanager
def symbolic_functions(conversions: Conversions) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.enter_context(conversions.installed(_converted))
        for name in _PLAIN:
            undo.enter_context(replaced(math, name, _from_math(name)))
        undo.enter_context(replaced(builtins, "max", _choosing(max, aten.gt.Tensor)))
        undo.enter_context(replaced(builtins, "min", _choosing(min, aten.lt.Tensor)))
        yield
