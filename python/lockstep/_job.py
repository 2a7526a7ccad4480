"""Joins and leaves the job of processes that a launcher started."""

import atexit
import os
import sys
import threading
from typing import TYPE_CHECKING

from lockstep._errors import Error
from lockstep._files import runtime

if TYPE_CHECKING:
    from lockstep import _runtime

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
