"""Notices when the model no longer is what was traced. Each step asks, so the usual answer takes a few calls of C."""

import itertools
import operator
from collections.abc import Collection, Hashable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from lockstep._containers import ABSENT, Container, Items, Variables, is_value, same
from lockstep._python_state import PythonState
from lockstep._variables import entry_of

if TYPE_CHECKING:
    from lockstep._trace import Trace

_GRADIENT_SETTINGS = operator.attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
# The values of a tensor up to this size are compared, since PyTorch does not count every write.
_FEW_ELEMENTS = 64


class Difference(NamedTuple):
    text: str
    container: Container | None = None
    key: Hashable = None
    old: Any = None
    new: Any = None
    tensor: str | None = None  # the name of one whose values the graph may have built in


def _shown(value: Any) -> str:
    return "unset" if value is ABSENT else repr(value)[:60] if is_value(value) else f"a {type(value).__name__}"


def _mapping(container: Container) -> Any:
    """The dict in which its entries can be looked up directly, if there is one."""
    return container.owner if isinstance(container, Items | Variables) and isinstance(container.owner, dict) else None


class EntryAssumptions:
    """The Python state that a call read, apart from the `free` entries. `filling` has the identities of caches."""

    def __init__(
        self, state: PythonState, free: Collection[tuple[int, Hashable]] = (), filling: Collection[int] = ()
    ) -> None:
        self._free = free
        self._watched: list[tuple[Container, list[Hashable] | None]] = []
        for container in state.containers:
            if (keys := container.keys_read()) is not None:
                self._watched.append((container, [key for key in keys if entry_of(container, key) not in free]))
            elif id(container) not in filling:
                self._watched.append((container, None))
        self._index()

    def _index(self) -> None:
        direct = [(_mapping(c), c, keys) for c, keys in self._watched if _mapping(c) is not None]
        entries = [(owner, key, c) for owner, c, keys in direct for key in (c.before if keys is None else keys)]
        entries = [(owner, key, c) for owner, key, c in entries if entry_of(c, key) not in self._free]
        self._dicts, self._keys = [owner for owner, _, _ in entries], [key for _, key, _ in entries]
        self._values = [container.before.get(key, ABSENT) for _, key, container in entries]
        self._whole = [owner for owner, _, keys in direct if keys is None]
        self._lengths = [len(container.before) for _, container, keys in direct if keys is None]
        self._others = [(container, keys) for container, keys in self._watched if _mapping(container) is None]

    def changes(self) -> Iterator[Difference]:
        now = map(dict.get, self._dicts, self._keys, itertools.repeat(ABSENT))
        alike = all(map(operator.is_, now, self._values)) and list(map(dict.__len__, self._whole)) == self._lengths
        for container, keys in self._others if alike else self._watched:
            entries = container.entries()
            for key in container.before | entries if keys is None else keys:
                old, new = container.before.get(key, ABSENT), entries.get(key, ABSENT)
                if not same(old, new) and entry_of(container, key) not in self._free:
                    told = _shown(old) != _shown(new) and not isinstance(old, bytes)
                    how = f"was {_shown(old)} and is now {_shown(new)}" if told else "is no longer the same"
                    yield Difference(f"'{container.name_of(key)}' {how}", container, key, old, new)

    def holders(self, tensor: Tensor) -> int:
        """How many entries held it, also within tuples."""
        values = (value for container, _ in self._watched for value in container.before.values())
        return sum(x is tensor for value in values for x in (value if isinstance(value, tuple) else [value]))

    def substitute(self, old: Tensor, new: Tensor) -> None:
        for container, _ in self._watched:
            container.before.update({key: new for key, value in container.before.items() if value is old})
        self._index()


def _contents(tensor: Tensor) -> tuple[Any, ...]:
    values = repr(tensor.tolist()) if tensor.numel() <= _FEW_ELEMENTS and tensor.is_cpu else None
    return not tensor.is_inference() and tensor._version, values


class Assumptions(EntryAssumptions):
    """The Python state that forward read, the tensors whose values it may have read, and which parameters train."""

    def __init__(self, trace: "Trace") -> None:
        # Caches may fill when the user calls the model.
        caches = trace.assignments.unsettled
        free = {entry_of(x.container, x.key) for x in caches} | {variable.entry for variable in trace.variables}
        super().__init__(trace.state, free, {id(change.container) for change in caches})
        self._visible = [(name, tensor, _contents(tensor)) for name, tensor in trace.visible]
        self._parameters = {} if trace.evaluating else trace.parameters
        self._settings = [
            (trains, *(None if x is None else x.copy() for x in hooks))
            for trains, *hooks in map(_GRADIENT_SETTINGS, self._parameters.values())
        ]

    def changes(self) -> Iterator[Difference]:
        for change in super().changes():
            yield change._replace(tensor=next((name for name, x, _ in self._visible if x is change.old), None))
        for name, tensor, contents in self._visible:
            if _contents(tensor) != contents:
                yield Difference(f"'{name}' was written to", tensor=name)
        with torch._C.DisableTorchFunctionSubclass():
            settings = list(map(_GRADIENT_SETTINGS, self._parameters.values()))
        for name, then, now in (
            zip(self._parameters, self._settings, settings, strict=True) if settings != self._settings else ()
        ):
            if then[0] != now[0]:
                yield Difference(f"'{name}' had requires_grad={then[0]} and now has {now[0]}")
            elif [hooks or None for hooks in then[1:]] != [hooks or None for hooks in now[1:]]:
                yield Difference(f"'{name}' has other gradient hooks")

    def has_in_sight(self, tensor: Tensor) -> bool:
        return any(tensor is x for _, x, _ in self._visible)
