"""Notices when the model no longer is what was traced. Each step asks, so the usual answer takes a few calls of C."""

import ctypes
import itertools
import operator
from collections.abc import Hashable, Iterable
from typing import Any

from torch import Tensor

from lockstep._aliases import memory_of
from lockstep._containers import ABSENT, Container, Items, Variables, is_value, same
from lockstep._trace import Trace

_GRADIENT_SETTINGS = operator.attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
# A write through `.data` does not count in a tensor's version, so its first bytes are watched as well.
_WATCHED_BYTES = 256


def _shown(value: Any) -> str:
    return "unset" if value is ABSENT else repr(value)[:60] if is_value(value) else f"a {type(value).__name__}"


def _mapping(container: Container) -> Any:
    """The dict in which its entries can be looked up directly, if there is one."""
    return container.owner if isinstance(container, Items | Variables) and isinstance(container.owner, dict) else None


class Assumptions:
    """The Python state that forward read, and which parameters train."""

    def __init__(self, trace: Trace) -> None:
        # Caches may fill when the user calls the model.
        caches = {(id(change.container), change.key) for change in trace.assignments.unsettled}
        filling = {container for container, _ in caches}
        self._watched: list[tuple[Container, list[Hashable] | None]] = []
        for container in trace.state.containers:
            if (keys := container.keys_read()) is not None:
                self._watched.append((container, [key for key in keys if (id(container), key) not in caches]))
            elif id(container) not in filling:
                self._watched.append((container, None))

        direct = [(_mapping(c), c, keys) for c, keys in self._watched if _mapping(c) is not None]
        entries = [(owner, key, c) for owner, c, keys in direct for key in (c.before if keys is None else keys)]
        self._dicts, self._keys = [owner for owner, _, _ in entries], [key for _, key, _ in entries]
        self._values = [container.before.get(key, ABSENT) for _, key, container in entries]
        self._whole = [owner for owner, _, keys in direct if keys is None]
        self._lengths = [len(container.before) for _, container, keys in direct if keys is None]
        self._others = [(container, keys) for container, keys in self._watched if _mapping(container) is None]

        self._parameters = {} if trace.evaluating else dict(trace.model.named_parameters())
        self._settings = [(parameter.requires_grad, None, None) for parameter in self._parameters.values()]

    def broken(self) -> str | None:
        """What has changed, if anything has."""
        now = map(dict.get, self._dicts, self._keys, itertools.repeat(ABSENT))
        alike = all(map(operator.is_, now, self._values)) and list(map(dict.__len__, self._whole)) == self._lengths
        return self._changed_entry(self._others if alike else self._watched) or self._changed_parameter()

    def _changed_entry(self, watched: Iterable[tuple[Container, list[Hashable] | None]]) -> str | None:
        for container, keys in watched:
            now = container.entries()
            for key in container.before | now if keys is None else keys:
                old, new = container.before.get(key, ABSENT), now.get(key, ABSENT)
                if not same(old, new):
                    told = _shown(old) != _shown(new) and not isinstance(old, bytes)
                    return f"'{container.name_of(key)}' " + (
                        f"was {_shown(old)} and is now {_shown(new)}" if told else "is no longer the same"
                    )
        return None

    def _changed_parameter(self) -> str | None:
        if list(map(_GRADIENT_SETTINGS, self._parameters.values())) == self._settings:
            return None
        for (name, parameter), (trained, _, _) in zip(self._parameters.items(), self._settings, strict=True):
            trains, *hooks = _GRADIENT_SETTINGS(parameter)
            if trains != trained:
                return f"'{name}' had requires_grad={trained} and now has {trains}"
            if any(hooks):
                return f"'{name}' has gained a gradient hook"
        return None


class WriteWatch:
    """Notices writes to one of the model's tensors."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.accept()

    def accept(self) -> None:
        """Takes the tensor as it is now."""
        tensor = self.tensor
        self._counted = not tensor.is_inference()
        room = tensor.untyped_storage().nbytes() if tensor.is_cpu and memory_of(tensor) else 0
        after = room - int(tensor.storage_offset()) * tensor.element_size()
        self._length = max(0, min(_WATCHED_BYTES, tensor.nbytes, after))
        self._address = tensor.data_ptr()
        self._version = self._counted and tensor._version
        self._head = ctypes.string_at(self._address, self._length)

    def written(self) -> bool:
        tensor = self.tensor
        return (
            (self._counted and tensor._version) != self._version
            or tensor.data_ptr() != self._address
            or ctypes.string_at(self._address, self._length) != self._head
        )
