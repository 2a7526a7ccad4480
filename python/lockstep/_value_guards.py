"""Branches on the values of tensors.

A trace takes one side of each, and leaves a guard in the graph. A step that finds another value there ends with nothing
changed, and is taken again under a plan for that value.
"""

import collections
import contextlib
import os
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.overrides import TorchFunctionMode

from lockstep._conversions import Conversions, stand_in
from lockstep._tracing import current_line, is_models, replaced

# A line that reads a value, how it does, and how often it has done so before in this call of the model.
Site: TypeAlias = tuple[str, int, str, int]

_OURS = os.path.dirname(__file__) + os.sep
_READS: dict[Callable[..., Any], str] = {
    Tensor.__bool__: "truth",
    Tensor.is_nonzero: "truth",
    Tensor.__index__: "index",
    Tensor.__int__: "number",
    Tensor.__float__: "number",
    Tensor.item: "number",
}


class Branch(NamedTuple):
    site: Site
    value: int
    place: str  # the user's line


def _caller() -> types.FrameType:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    passing = "__torch_function__", "handle_torch_function", "__len__", "__index__"
    return next(x for x in frames if not x.f_code.co_filename.startswith(_OURS) and x.f_code.co_name not in passing)


class _Sites:
    def __init__(self) -> None:
        self._counts: collections.Counter[tuple[str, int, str]] = collections.Counter()

    def next(self, kind: str) -> Site:
        frame = _caller()
        key = frame.f_code.co_filename, frame.f_lineno, kind
        self._counts[key] += 1
        return *key, self._counts[key]


class EagerBranches(TorchFunctionMode):
    """Notes the values that the eager model reads, and makes it take the `forced` sides."""

    def __init__(self, forced: Sequence[Branch]) -> None:
        super().__init__()
        self.values: dict[Site, Any] = {}
        self._sites = _Sites()
        self._forced = {branch.site: branch.value for branch in forced if branch.site[2] == "truth"}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func in _READS:
            site = self._sites.next(_READS[func])
            result = self.values[site] = bool(self._forced[site]) if site in self._forced else result
        return result


class NeedsValues(BaseException):
    """The trace has met its first branch on a value. It starts again once the eager model has shown the way."""


class TracedBranches:
    """`values` has what the eager model read, or is None if that has not run."""

    def __init__(
        self,
        forced: Sequence[Branch],
        values: Mapping[Site, Any] | None,
        conversions: Conversions,
        converts_values: bool,
    ) -> None:
        self.taken: list[Branch] = []
        self._forced, self._values = {branch.site: branch.value for branch in forced}, values
        self._conversions, self._converts_values = conversions, converts_values
        self._sites = _Sites()
        self._hints: dict[Any, Any] = {}  # for symbols

    def hint(self, symbol: Any, value: Any) -> None:
        if isinstance(symbol, torch.SymInt | torch.SymFloat) and value is not None:
            self._hints[symbol.node.expr] = value

    def read(self, func: Callable[..., Any], tensor: Any) -> Any:
        """What `func` gives for the tensor, if that is this class's to say. Otherwise None."""
        if func is Tensor.__len__ and tensor.dim() and isinstance(tensor.shape[0], torch.SymInt):
            self._ask_for("len")
        if func not in _READS:
            return None
        site = self._sites.next(_READS[func])
        if not isinstance(tensor, FakeTensor) or tensor.constant is not None or tensor.numel() != 1:
            return None
        if func is Tensor.item or func is Tensor.__float__:
            if func is Tensor.__float__ and self._converts_values:
                self._ask_for("float")
            self.hint(number := func(tensor), (self._values or {}).get(site))
            return number
        if _READS[func] == "truth":
            return bool(self._decide(site, tensor != 0, lambda values: values.get(site, False)))
        if func is Tensor.__int__ and self._converts_values:
            self._ask_for("int")
        return self._decide(site, tensor, lambda values: values.get(site, 1))

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Covers the numbers that have come out of tensors, and the sizes that the data decides."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(self._conversions.installed(_symbolic_form))
            for kind, method, convert in (
                (torch.SymBool, "__bool__", bool),
                (torch.SymInt, "__bool__", bool),
                (torch.SymFloat, "__bool__", bool),
                (torch.SymInt, "__int__", int),
                (torch.SymInt, "__index__", int),
            ):
                undo.enter_context(replaced(kind, method, self._deciding(getattr(kind, method), convert, method)))
            undo.enter_context(
                replaced(
                    torch.SymInt, "__float__", self._asking(getattr(torch.SymInt, "__float__", lambda x: float(int(x))))
                )
            )
            undo.enter_context(replaced(torch.SymFloat, "__float__", self._asking(torch.SymFloat.__float__)))
            yield

    def _ask_for(self, name: str) -> None:
        if is_models(frame := _caller()):
            self._conversions.ask(frame, name)

    def _asking(self, original: Callable[[Any], float]) -> Callable[[Any], float]:
        def to_float(number: Any) -> float:
            if self._converts_values and is_models(sys._getframe(1)):
                self._ask_for("float")
            return original(number)

        return to_float

    def _deciding(self, original: Callable[..., Any], convert: type, method: str) -> Callable[[Any], Any]:
        def decide(number: Any) -> Any:
            frame = sys._getframe(1)
            if not is_models(frame):
                return original(number)
            if method == "__int__" and self._converts_values:
                self._ask_for("int")
            if not has_free_unbacked_symbols(number.node.expr):
                return original(number)
            if convert is bool:
                number = number if isinstance(number, torch.SymBool) else number != 0
                if (holds := statically_known_true(number)) or statically_known_true(torch.sym_not(number)):
                    return holds
            state = torch.scalar_tensor(number, dtype=torch.bool if convert is bool else torch.int64)
            return convert(self._decide(self._sites.next("symbol"), state, lambda _: convert(self._guess(number))))

        return decide

    def _guess(self, number: Any) -> Any:
        expression, shape_env = number.node.expr, number.node.shape_env
        known = {**shape_env.var_to_val, **self._hints}
        return expression.subs({symbol: known.get(symbol, 2) for symbol in expression.free_symbols})

    def _decide(self, site: Site, tensor: Tensor, guess: Callable[[Mapping[Site, Any]], Any]) -> int:
        if self._values is None:
            raise NeedsValues
        value = int(self._forced[site] if site in self._forced else guess(self._values))
        torch.ops.lockstep.guard(tensor.detach(), value, len(self.taken))
        self.taken.append(Branch(site, value, "{}:{}".format(*current_line(sys._getframe()))))
        return value


def _length(thing: Any) -> Any:
    return thing.shape[0] if isinstance(thing, Tensor) and thing.dim() else len(thing)


def _symbolic_form(name: str, _: Any) -> Any:
    if name == "len":
        return _length
    dtype, of_symbol = (torch.int64, torch.sym_int) if name == "int" else (torch.float64, torch.sym_float)

    def convert(thing: Any) -> Any:
        if isinstance(thing, torch.SymInt | torch.SymFloat):
            return of_symbol(thing)
        return thing.detach().to(dtype).item() if isinstance(thing, FakeTensor) else None

    return stand_in(int if name == "int" else float, convert)
