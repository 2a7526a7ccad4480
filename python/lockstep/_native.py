"""The runtime's client, kept safe from threads, forks and signals."""

import atexit
import contextlib
import ctypes
import dataclasses
import functools
import json
import os
import signal
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from torch import Tensor

from lockstep._dlpack import capsule, capsules
from lockstep._errors import Error
from lockstep._files import runtime
from lockstep._job import join

if TYPE_CHECKING:
    from lockstep import _runtime


class Division(NamedTuple):
    """How a mesh divides a state; see State in runtime/plan/plan.fbs."""

    rows: int
    inner: int
    stage: int


@dataclasses.dataclass(frozen=True)
class State:
    names: list[str]
    kind: str
    divided: bool  # by ZeRO or by a mesh, so that no device need hold all of it
    division: Division
    written: bool  # by the plan's steps
    lent: bool  # the first device works on the memory of the tensor that was offered

    @property
    def is_weight(self) -> bool:
        return self.kind in ("Parameter", "Buffer")


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    number: int
    path: Path
    states: list[State]
    outputs: list[str]
    recipe: dict[str, Any]  # as the compiler has completed it

    @functools.cached_property
    def named(self) -> dict[str, State]:
        return {name: state for state in self.states for name in state.names}

    def divides_as(self, divisions: Mapping[str, Division]) -> bool:
        return all(self.named[name].division == x for name, x in divisions.items() if name in self.named)

    def of_kind(self, *kinds: str) -> list[State]:
        return [state for state in self.states if state.kind in kinds]


# A plan, and the name of one of its states.
StateRef: TypeAlias = tuple[Plan, str]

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

    @property
    def copies(self) -> int:
        """How many devices or processes hold a state that is not divided; at least."""
        return max(self._native.ranks, self.job.processes)

    def share(self, what: str, own: Any) -> list[Any]:
        """Each process's value, through JSON."""
        with self.calling(what) as (native, call):
            return [json.loads(text) for text in native.share(call, json.dumps(own).encode())]

    def add_plan(self, path: Path, aliases: Mapping[str, StateRef], offered: Mapping[str, object]) -> Plan:
        with self.calling("load a plan") as (native, call):
            info = native.add_plan(
                call, path, {name: (plan.number, own) for name, (plan, own) in aliases.items()}, offered
            )
        states = [
            State(x.names, x.kind.name, x.divided, Division(x.rows, x.inner, x.stage), x.written, x.lent)
            for x in info.states
        ]
        return Plan(info.id, path, states, info.outputs, json.loads(info.recipe))

    def move(self, state: StateRef, memory: object) -> bool:
        with self.calling() as (native, _):
            return native.move(state[0].number, state[1], memory)

    def admits(self, plan: Plan, batch: Mapping[str, Tensor]) -> bool:
        with self.calling() as (native, _):
            return native.admits(plan.number, capsules(batch))

    def step(
        self,
        plan: Plan,
        batch: Mapping[str, object],
        own_rows: bool,
        within: tuple[int, int] | None,
        action: str,
        announced: bool,
        next_batch: Mapping[str, object],
    ) -> list[Tensor] | tuple[int, int]:
        """The outputs; or the number of the guard at which the step ended, and the value found there."""
        with self.calling(f"{action} with plan {plan.number}{' on their own batches' * own_rows}") as (native, call):
            return native.step(call, plan.number, batch, own_rows, within, announced, next_batch)

    def read(self, plan: Plan, names: Sequence[str]) -> list[Tensor]:
        together = f"read the states of plan {plan.number}" if any(plan.named[name].divided for name in names) else None
        with self.calling(together) as (native, call):
            return native.read(call, plan.number, names)

    def holds(self, state: StateRef, tensor: Tensor) -> bool:
        with self.calling() as (native, call):
            return native.holds(call, state[0].number, state[1], capsule(state[1], tensor))

    def write(
        self, plan: Plan, names: Sequence[str], tensors: Mapping[str, Tensor], what: str = "set the weights"
    ) -> None:
        """In a job, the first process's values count."""
        with self.calling(f"{what} of plan {plan.number}") as (native, call):
            native.write(call, plan.number, names, capsules(tensors))

    def read_numbers(self, plan: Plan, names: Sequence[str]) -> list[float]:
        with self.calling() as (native, _):
            return native.read_numbers(plan.number, names)

    def write_numbers(self, plan: Plan, numbers: Mapping[str, float]) -> None:
        with self.calling() as (native, _):
            native.write_numbers(plan.number, numbers)

    def save(self, plan: Plan, path: str, omitted: set[str], added: Mapping[str, Tensor]) -> None:
        with self.calling("save") as (native, call):
            native.save(call, plan.number, path, omitted, capsules(added))

    def open(self, path: str) -> "_runtime.Checkpoint":
        with self.calling("load") as (native, call):
            return native.open(call, path)

    def restore(self, plan: Plan, checkpoint: "_runtime.Checkpoint", ignored: set[str]) -> list[str]:
        """Returns warnings."""
        with self.calling("restore") as (native, call):
            return native.restore(call, plan.number, checkpoint, ignored)
