"""Joins and leaves the job of processes that a launcher started."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from lockstep._errors import Error
from lockstep._files import runtime
from lockstep._gloo import Workers
from lockstep._rendezvous import connect

if TYPE_CHECKING:
    from lockstep import _runtime

# MPI starts once in a process's life.
_jobs: list["_runtime.Job"] = []
_JOINING = threading.Lock()
# How long a process that has failed waits for the others to hear of it, in seconds.
_FAILURE_TIMEOUT = 3.0

# Leaves a job, given the script's uncaught exception if there is one. It raises an Error if the job has failed.
_Leave = Callable[[str | None], None]


def _join_over_mpi(timeout: float) -> tuple["_runtime.Job", _Leave]:
    job = runtime().join(timeout)
    return job, lambda failure: job.leave(timeout, failure)


def _join_over_gloo(timeout: float) -> tuple["_runtime.Job", _Leave]:
    group = connect(timeout)
    job, queues = runtime().queued_job(group.rank(), group.size(), timeout)
    workers = Workers(group, queues)

    # It does not wait for the others to exit, since they may be waiting for this process in the script's own groups.
    def leave(failure: str | None) -> None:
        try:
            job.leave_alone(failure or "the script exited while other processes still needed it")
        except Error:
            workers.stop(_FAILURE_TIMEOUT)
            raise
        workers.stop(timeout if failure is None else _FAILURE_TIMEOUT)

    return job, leave


def _at_exit(leave: _Leave) -> None:
    uncaught = getattr(sys, "last_value", None)
    failure = None if uncaught is None else f"{type(uncaught).__name__}: {uncaught}".encode(errors="replace").decode()
    try:
        leave(failure)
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
            job, leave = (_join_over_gloo if runtime().under_torch_launcher() else _join_over_mpi)(timeout)
            _jobs.append(job)
            if job.processes > 1:
                atexit.register(_at_exit, leave)
                os.register_at_fork(after_in_child=lambda: atexit.unregister(_at_exit))
        return _jobs[0]
