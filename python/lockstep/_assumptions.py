"""Notices when the model no longer is what was traced. Each step asks, so the usual answer takes a few calls of C."""

import itertools
import operator
from collections.abc import Hashable, Iterable
from typing import Any

from lockstep._containers import ABSENT, Container, Items, Variables, is_value, same
from lockstep._trace import Trace

_GRADIENT_SETTINGS = operator.attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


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
