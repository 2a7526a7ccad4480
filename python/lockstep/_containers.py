"""Python's mutable things behind one interface: each is a dict of entries that can be compared and put back."""

import abc
import collections
import enum
import types
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
import torch

ABSENT: Any = object()
_VALUES = (int, float, complex, str, bytes, range, slice, frozenset, enum.Enum, np.generic, torch.dtype, torch.device)
SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
# Of a larger array, only so many elements are looked at.
_ARRAY_ELEMENTS = 1 << 14


def is_value(thing: Any) -> bool:
    """Whether it is immutable, and so is compared by what it says."""
    return thing is None or isinstance(thing, _VALUES)


def is_number(thing: Any) -> bool:
    return isinstance(thing, int | float | np.integer | np.floating) and not isinstance(thing, bool | enum.Enum)


def same(a: Any, b: Any, original: Callable[[Any], Any] = lambda thing: thing) -> bool:
    """Whether forward could not tell them apart. `original` gives the tensor that a traced one stands for."""
    if original(a) is original(b):
        return True
    if type(a) is not type(b) or isinstance(a, SYMBOLIC):
        return False
    if is_value(a) or isinstance(a, types.MethodType | set):
        return bool(a == b or (a != a and b != b))
    if isinstance(a, weakref.ref):
        return same(a(), b(), original)
    if isinstance(a, dict):
        return list(a) == list(b) and same(list(a.values()), list(b.values()), original)
    return (
        isinstance(a, list | tuple)
        and len(a) == len(b)
        and all(same(x, y, original) for x, y in zip(a, b, strict=True))
    )


class Container(abc.ABC):
    """Something mutable, with the entries that it had when it was first met."""

    def __init__(self, name: str, owner: Any) -> None:
        self.name, self.owner = name, owner
        self.before = self.entries()

    @abc.abstractmethod
    def entries(self) -> dict[Any, Any]: ...

    @abc.abstractmethod
    def fill(self, entries: dict[Any, Any]) -> None: ...

    def name_of(self, key: Hashable) -> str:
        return f"{self.name}[{key!r}]"

    def get(self, key: Hashable) -> Any:
        return self.entries().get(key, ABSENT)

    def put(self, key: Hashable, value: Any) -> None:
        self.fill(self.entries() | {key: value})

    def keys_read(self) -> Iterable[Hashable] | None:
        """Those whose first value forward has read. None if that cannot be known."""
        return None

    def restore(self) -> None:
        now = self.entries()
        if list(now) != list(self.before) or any(now[key] is not self.before[key] for key in now):
            self.fill(self.before)


class Items(Container):
    """A dict."""

    def entries(self) -> dict[Any, Any]:
        return dict(dict.items(self.owner))

    def get(self, key: Hashable) -> Any:
        return dict.get(self.owner, key, ABSENT)

    def put(self, key: Hashable, value: Any) -> None:
        kind: Any = collections.OrderedDict if isinstance(self.owner, collections.OrderedDict) else dict
        kind.__setitem__(self.owner, key, value)

    def fill(self, entries: dict[Any, Any]) -> None:
        kind: Any = collections.OrderedDict if isinstance(self.owner, collections.OrderedDict) else dict
        kind.clear(self.owner)
        for key, value in entries.items():
            kind.__setitem__(self.owner, key, value)


class Members(Items):
    """A dict whose entries go by the names of attributes, as a module's parameters do."""

    def name_of(self, key: Hashable) -> str:
        return f"{self.name}.{key}".lstrip(".")


class Attributes(Members):
    """An object's __dict__. Each key is noted at its first use, as read or as overwritten."""

    def __init__(self, name: str, owner: Any) -> None:
        super().__init__(name, owner)
        self.first_uses: dict[str, bool] = {}  # true for a read

    def keys_read(self) -> Iterable[Hashable]:
        return [key for key, read in self.first_uses.items() if read]


class Slots(Container):
    """An object's __slots__."""

    def _slots(self) -> dict[str, Any]:
        members = (item for kind in type(self.owner).__mro__ for item in vars(kind).items())
        return {name: slot for name, slot in members if isinstance(slot, types.MemberDescriptorType)}

    def entries(self) -> dict[Any, Any]:
        return {name: getattr(self.owner, name, ABSENT) for name in self._slots() if not name.startswith("__")}

    def fill(self, entries: dict[Any, Any]) -> None:
        for name, value in entries.items():
            if value is not ABSENT:
                self._slots()[name].__set__(self.owner, value)

    def name_of(self, key: Hashable) -> str:
        return f"{self.name}.{key}"


class Variables(Container):
    """Some names of a Python module or a class. Only those that are in `used` count as read."""

    def __init__(self, name: str, owner: Any, used: set[str]) -> None:
        self._used = used
        self.namespace = owner if isinstance(owner, dict) else vars(owner)
        self.before = {}
        super().__init__(name, owner)

    def add(self, key: str) -> None:
        self.before.setdefault(key, self.namespace.get(key, ABSENT))

    def entries(self) -> dict[Any, Any]:
        return {key: self.namespace.get(key, ABSENT) for key in self.before}

    def fill(self, entries: dict[Any, Any]) -> None:
        for key, value in entries.items():
            if self.namespace.get(key, ABSENT) is value:
                continue
            if not isinstance(self.owner, dict):
                setattr(self.owner, key, value)
            elif value is ABSENT:
                del self.owner[key]
            else:
                self.owner[key] = value

    def name_of(self, key: Hashable) -> str:
        return f"{self.name}.{key}".lstrip(".")

    def keys_read(self) -> Iterable[Hashable]:
        return [key for key in self.before if key in self._used]


class Elements(Container):
    """A list or a deque."""

    def entries(self) -> dict[Any, Any]:
        return dict(enumerate(self.owner))

    def fill(self, entries: dict[Any, Any]) -> None:
        self.owner.clear()
        self.owner.extend(entries.values())


class _Whole(Container):
    """A container with one entry, which is all of it."""

    def name_of(self, key: Hashable) -> str:
        return self.name

    def restore(self) -> None:
        if not same(self.entries(), self.before):
            self.fill(self.before)


class Set(_Whole):
    def entries(self) -> dict[Any, Any]:
        return {None: frozenset(self.owner)}

    def fill(self, entries: dict[Any, Any]) -> None:
        self.owner.clear()
        self.owner.update(entries[None])


class Cell(_Whole):
    """A variable of a closure."""

    def entries(self) -> dict[Any, Any]:
        try:
            return {None: self.owner.cell_contents}
        except ValueError:
            return {}

    def fill(self, entries: dict[Any, Any]) -> None:
        if entries:
            self.owner.cell_contents = entries[None]
        else:
            del self.owner.cell_contents


class Array(_Whole):
    """A NumPy array."""

    def entries(self) -> dict[Any, Any]:
        return {None: self.owner.flat[:_ARRAY_ELEMENTS].tobytes()}

    def fill(self, entries: dict[Any, Any]) -> None:
        self.owner.flat[:_ARRAY_ELEMENTS] = np.frombuffer(entries[None], self.owner.dtype)


class Memo(_Whole):
    """A function under functools.lru_cache. It is emptied if it has grown, or traced tensors would stay in it."""

    def entries(self) -> dict[Any, Any]:
        return {None: self.owner.cache_info().misses}

    def fill(self, entries: dict[Any, Any]) -> None:
        self.owner.cache_clear()

    def keys_read(self) -> Iterable[Hashable]:
        return ()
