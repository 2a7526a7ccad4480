"""Connects the processes of torchrun, or of a launcher like it, in a Gloo group that only Lockstep uses."""

import os
import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from lockstep._errors import Error


def connect(timeout: float) -> "dist.ProcessGroupGloo":
    """The group is not registered with torch.distributed, so the script's own groups are not affected."""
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
        return dist.ProcessGroupGloo(dist.PrefixStore(name, store), process, processes, limit)
    except (RuntimeError, ValueError, TimeoutError) as error:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise Error(f"cannot join the job at {address}: {error}") from None


# torchrun keeps its store when it restarts the processes, with the addresses of the dead ones in it. So each attempt's
# keys go under a new random name, which process 0 gives in answer to a random token from each of the others.


def _name_job(store: "dist.Store", processes: int, timeout: float) -> str:
    name, deadline = uuid.uuid4().hex, time.monotonic() + timeout
    missing = list(range(1, processes))
    while missing := [peer for peer in missing if not store.check([f"{name}/joined/{peer}"])]:
        for peer in missing:
            if store.check([f"token/{peer}"]):
                store.set(f"name/{store.get(f'token/{peer}').decode()}", name)
        _pause(missing[0], deadline, timeout)
    return name


def _ask_name(store: "dist.Store", process: int, timeout: float) -> str:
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
