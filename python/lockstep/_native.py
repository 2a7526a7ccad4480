"""Keeps the runtime's client safe from threads, forks and signals."""

import atexit
import contextlib
import ctypes
import os
import signal
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from lockstep._errors import Error
from lockstep._files import runtime
from lockstep._job import join

if TYPE_CHECKING:
    from lockstep import _runtime

_clients: "weakref.WeakSet[Client]" = weakref.WeakSet()


def _abandon_clients() -> None:
    """Freeing a client waits for its threads. A forked child has none of them, and at exit they may be in a step."""
    for client in _clients:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(client._native))


os.register_at_fork(after_in_child=_abandon_clients)
atexit.register(_abandon_clients)


class Client:
    """Devices, and the plans that are loaded on them. They are freed with it."""

    def __init__(self, devices: str, split: str, memory_limit: str, timeout: float | None) -> None:
        timeout = timeout or runtime().DEFAULT_TIMEOUT
        self.job = join(timeout)
        self._native: _runtime.Client = runtime().Client(self.job, devices, split, memory_limit, timeout)
        self._owner = os.getpid()
        # A signal handler runs between calls, but may find its own thread holding the lock.
        self._lock = threading.RLock()
        _clients.add(self)

    def __reduce__(self) -> Any:
        raise TypeError("a trainer cannot be copied or pickled; use its save() or state_dict()")

    @contextlib.contextmanager
    def calling(self, together: str | None = None) -> Iterator[tuple["_runtime.Client", "_runtime.Call"]]:
        """For one call. With `together`, a description of it, all the job's processes must make it."""
        if os.getpid() != self._owner:
            raise Error("a trainer cannot be used in a forked process")
        # A handler of the user's own may want the step to finish.
        interruptible = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        with self._lock:
            yield self._native, runtime().Call(together, interruptible)
