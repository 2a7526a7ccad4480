"""Loads the runtime, joins the job, and keeps the runtime's client safe from threads, forks and signals."""

import atexit
import contextlib
import ctypes
import functools
import importlib.util
import os
import signal
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils import dlpack

from lockstep import _files
from lockstep._errors import Error

if TYPE_CHECKING:
    from lockstep import _runtime


@functools.cache
def runtime() -> Any:
    """The module lockstep._runtime. It is loaded on first use, since exporting needs no build."""
    spec = importlib.util.spec_from_file_location("lockstep._runtime", _files.extension())
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def capsule(name: str, tensor: Any) -> object:
    """A contiguous tensor in the host's memory is not copied."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
        raise Error(f"'{name}' must be a dense tensor with values")
    if tensor.dtype in (torch.uint16, torch.uint32):
        tensor = tensor.long()
    return dlpack.to_dlpack(tensor.detach().cpu().resolve_neg().contiguous())  # type: ignore[attr-defined]


def capsules(tensors: Mapping[str, Tensor]) -> dict[str, object]:
    return {name: capsule(name, tensor) for name, tensor in tensors.items()}


# MPI starts once in a process's life.
_jobs: list["_runtime.Job"] = []
_JOINING = threading.Lock()


def _leave(job: "_runtime.Job", timeout: float) -> None:
    uncaught = getattr(sys, "last_value", None)
    failure = None if uncaught is None else f"{type(uncaught).__name__}: {uncaught}".encode(errors="replace").decode()
    try:
        job.leave(timeout, failure)
    except Error as error:
        if uncaught is None:
            # Python ignores exceptions at exit, but the launcher must learn that the job failed.
            sys.stdout.flush()
            print(f"lockstep: {error}", file=sys.stderr, flush=True)
            os._exit(1)


def join(timeout: float) -> "_runtime.Job":
    """The processes that a launcher started, or this one alone."""
    with _JOINING:
        if not _jobs:
            _jobs.append(runtime().join(timeout))
            if _jobs[0].processes > 1:
                atexit.register(_leave, _jobs[0], timeout)
                os.register_at_fork(after_in_child=lambda: atexit.unregister(_leave))
        return _jobs[0]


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
