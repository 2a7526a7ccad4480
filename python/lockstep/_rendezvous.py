"""Connects the processes of torchrun, or of a launcher like it, in a Gloo group that only Lockstep uses."""

import contextlib
import os
import time
import uuid
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch

from lockstep._errors import Error

if TYPE_CHECKING:
    from torch._C._distributed_c10d import ProcessGroupGloo, Store


def connect(timeout: float) -> "ProcessGroupGloo":
    """The group is not registered with torch.distributed, so the script's own groups are not affected."""
    dist: Any = torch.distributed  # What it holds depends on the build.
    if not (dist.is_available() and dist.is_gloo_available()):
        raise Error("this build of PyTorch has no Gloo to connect the processes with; start them with mpirun")
    limit = timedelta(seconds=timeout)
    try:
        # As init_process_group does. The two share the store's server, whichever comes first.
        shared, process, processes = next(dist.rendezvous("env://", timeout=limit))
        if not 0 <= process < processes:
            raise ValueError(f"RANK is {process}, but WORLD_SIZE is {processes}")
        store = dist.PrefixStore("lockstep", shared)
        name = _name_job(store, processes, timeout) if process == 0 else _ask_name(store, process, timeout)
        with _batch_scheduling(), _stdout_to_stderr():
            group: ProcessGroupGloo = dist.ProcessGroupGloo(dist.PrefixStore(name, store), process, processes, limit)
        return group
    except (RuntimeError, ValueError, TimeoutError) as error:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise Error(f"cannot join the job at {address}: {error}") from None


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Gloo announces its connections from C++, and the standard output is the script's."""
    stdout = os.dup(1)
    try:
        os.dup2(2, 1)
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


@contextlib.contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Threads that are started inside do not preempt others when they wake.

    Gloo's thread spins while a sender holds a connection's lock. If it took that sender's core, it would spin until the
    scheduler's next tick, which is milliseconds away.
    """
    changed = False
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


# torchrun keeps its store when it restarts the processes, with the addresses of the dead ones in it. So each attempt's
# keys go under a new random name, which process 0 gives in answer to a random token from each of the others.


def _name_job(store: "Store", processes: int, timeout: float) -> str:
    name, deadline = uuid.uuid4().hex, time.monotonic() + timeout
    missing = list(range(1, processes))
    while missing := [peer for peer in missing if not store.check([f"{name}/joined/{peer}"])]:
        for peer in missing:
            if store.check([f"token/{peer}"]):
                store.set(f"name/{store.get(f'token/{peer}').decode()}", name)
        _pause(missing[0], deadline, timeout)
    return name


def _ask_name(store: "Store", process: int, timeout: float) -> str:
    token, deadline = uuid.uuid4().hex, time.monotonic() + timeout
    store.set(f"token/{process}", token)
    while not store.check([f"name/{token}"]):
        _pause(0, deadline, timeout)
    name = store.get(f"name/{token}").decode()
    store.set(f"{name}/joined/{process}", "yes")
    return name


def _pause(awaited: int, deadline: float, timeout: float) -> None:
    if time.monotonic() > deadline:
        raise TimeoutError(
            f"process {awaited} did not join within {timeout:g} s; if that is no sign of trouble, raise `timeout`"
        )
    time.sleep(0.01)
