"""The runtime, through tools/binding. Tensors cross as DLPack, and ctypes releases the GIL for each call."""

import atexit
import ctypes
import dataclasses
import functools
import json
import os
import signal
import sys
import threading
import weakref
from collections.abc import Mapping
from ctypes import POINTER, c_char_p, c_double, c_int64, c_void_p, py_object
from typing import Any

import torch
from torch import Tensor
from torch.utils import dlpack

from lockstep import _files
from lockstep._errors import Error

_DLTENSOR = b"dltensor"
_new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
_open_capsule = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _Answer(ctypes.Structure):
    _fields_ = (("fields", c_char_p), ("tensors", POINTER(c_void_p)), ("count", c_int64))


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(_files.library()))
    for name, result, *arguments in (
        ("join", POINTER(_Answer), c_double, POINTER(c_void_p)),
        ("leave", POINTER(_Answer), c_void_p, c_double, c_char_p),
        ("call", POINTER(_Answer), c_void_p, c_char_p, POINTER(c_void_p)),
        ("forget", None, POINTER(_Answer)),
        ("open", c_void_p, c_void_p),
        ("close", None, c_void_p),
    ):
        function = getattr(library, f"lockstep_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def _read(pointer: Any) -> tuple[dict[str, Any], list[Tensor]]:
    answer = pointer.contents
    fields = json.loads(answer.fields)
    tensors = [dlpack.from_dlpack(_new_capsule(tensor, _DLTENSOR, None)) for tensor in answer.tensors[: answer.count]]
    _library().lockstep_forget(pointer)
    if "error" in fields:
        raise Error(fields["error"])
    return fields, tensors


def _capsule(name: str, tensor: Any) -> Any:
    """A contiguous tensor in the host's memory is not copied."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
        raise Error(f"'{name}' must be a dense tensor with values")
    if tensor.dtype in (torch.uint16, torch.uint32):
        tensor = tensor.long()
    return dlpack.to_dlpack(tensor.detach().cpu().resolve_neg().contiguous())  # type: ignore[attr-defined]


def path_tensor(path: str | os.PathLike[str]) -> Tensor:
    """A path is bytes, which JSON cannot hold."""
    return torch.tensor(list(os.fsencode(os.path.abspath(path))), dtype=torch.uint8, device="cpu")


@dataclasses.dataclass(frozen=True)
class Job:
    """The processes that a launcher started, or this one alone."""

    handle: c_void_p
    process: int
    processes: int


# MPI starts once in a process's life.
_jobs: list[Job] = []
_JOINING = threading.Lock()


def _leave(job: Job, timeout: float) -> None:
    uncaught = getattr(sys, "last_value", None)
    failure = None if uncaught is None else f"{type(uncaught).__name__}: {uncaught}".encode(errors="replace")
    try:
        _read(_library().lockstep_leave(job.handle, timeout, failure))
    except Error as error:
        if uncaught is None:
            # Python ignores exceptions at exit, but the launcher must learn that the job failed.
            sys.stdout.flush()
            print(f"lockstep: {error}", file=sys.stderr, flush=True)
            os._exit(1)


def join(timeout: float) -> Job:
    with _JOINING:
        if not _jobs:
            handle = c_void_p()
            fields, _ = _read(_library().lockstep_join(timeout, ctypes.byref(handle)))
            _jobs.append(Job(handle, **fields))
            if _jobs[0].processes > 1:
                atexit.register(_leave, _jobs[0], timeout)
                os.register_at_fork(after_in_child=lambda: atexit.unregister(_leave))
        return _jobs[0]


def _close(handle: int, owner: int) -> None:
    # A forked child has none of the threads that closing would wait for.
    if os.getpid() == owner:
        _library().lockstep_close(handle)


class Workshop:
    """Devices, and the plans that are loaded on them. They are freed with it."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._handle = _library().lockstep_open(job.handle)
        self._owner = os.getpid()
        # A signal handler runs between calls, but may find its own thread holding the lock.
        self._lock = threading.RLock()
        weakref.finalize(self, _close, self._handle, self._owner).atexit = False  # type: ignore[misc]

    def __reduce__(self) -> Any:
        raise TypeError("a trainer cannot be copied or pickled; use its save() or state_dict()")

    def call(self, tensors: Mapping[str, Tensor], **fields: Any) -> tuple[dict[str, Any], list[Tensor]]:
        """With `together`, a description of the call, all the job's processes must make it."""
        if os.getpid() != self._owner:
            raise Error("a trainer cannot be used in a forked process")
        capsules = [_capsule(name, tensor) for name, tensor in tensors.items()]
        pointers = (c_void_p * len(capsules))(*(_open_capsule(capsule, _DLTENSOR) for capsule in capsules))
        # A handler of the user's own may want the step to finish.
        interruptible = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        request = json.dumps({**fields, "tensors": list(tensors), "interruptible": interruptible})
        with self._lock:
            return _read(_library().lockstep_call(self._handle, request.encode(), pointers))
