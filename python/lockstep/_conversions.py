"""Versions of `len`, `int` and `float` that leave a traced number symbolic.

Python's own must return plain numbers, which a graph would freeze. So these take their place among the global
variables of the modules that need them, for as long as a trace lasts. Which modules those are shows only when one of
them converts a traced number; the trace then starts again.
"""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

from lockstep._containers import ABSENT


class Restart(BaseException):
    """The trace must start again. It is no Exception, which the traced code might catch."""


class _StandIn(type):
    """The class of a stand-in for `int` or `float`, which must also serve in isinstance()."""

    builtin: type
    convert: Callable[[Any], Any]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        symbol = cls.convert(args[0]) if len(args) == 1 and not kwargs else None
        return cls.builtin(*args, **kwargs) if symbol is None else symbol

    def __instancecheck__(cls, thing: Any) -> bool:
        return isinstance(thing, cls.builtin)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, cls.builtin)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.builtin

    def __hash__(cls) -> int:
        return hash(cls.builtin)


def stand_in(builtin: type, convert: Callable[[Any], Any]) -> type:
    """`convert` gives None for what is not traced."""
    return _StandIn(
        builtin.__name__, (builtin,), {"builtin": builtin, "convert": staticmethod(convert), "__module__": __name__}
    )


def builtin_of(thing: Any) -> Any:
    return thing.builtin if type(thing) is _StandIn else thing


class Conversions:
    """Which modules get which stand-ins."""

    def __init__(self) -> None:
        self._wanted: dict[tuple[int, str], dict[str, Any]] = {}
        self._installed: dict[int, tuple[Any, Any]] = {}  # each stand-in, and what it replaced

    def ask(self, frame: types.FrameType, name: str, current: Any = ABSENT) -> None:
        """Restarts the trace, if the frame calls this name and that has not been replaced yet."""
        scope = frame.f_globals
        if (
            name in frame.f_code.co_names
            and scope.get(name, ABSENT) is current
            and (id(scope), name) not in self._wanted
        ):
            self._wanted[id(scope), name] = scope
            raise Restart

    def uses(self, *names: str) -> bool:
        return any(name in names for _, name in self._wanted)

    def original(self, thing: Any) -> Any:
        return self._installed.get(id(thing), (thing, thing))[1]

    @contextlib.contextmanager
    def installed(self, make: Callable[[str, Any], Any]) -> Iterator[None]:
        """`make` gives the stand-in for a name, and for what the module has under it."""
        with contextlib.ExitStack() as undo:
            for (_, name), scope in self._wanted.items():
                before = scope.get(name, ABSENT)
                scope[name] = make(name, before)
                self._installed[id(scope[name])] = scope[name], before
                undo.callback(scope.pop, name) if before is ABSENT else undo.callback(scope.__setitem__, name, before)
            yield
