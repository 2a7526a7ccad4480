"""One set of weights on one set of devices, and the plans that use it."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import torch
from torch import Tensor

from lockstep import _native
from lockstep._dlpack import batch_capsules, capsule, capsules
from lockstep._writes import WriteWatches

# Sets the plans' random numbers apart: a generator's noise must not repeat its discriminator's.
_SEED_STRIDE = 0x9E3779B97F4A7C15


@dataclasses.dataclass(frozen=True)
class State:
    names: list[str]
    kind: str
    sharded: bool

    @property
    def is_weight(self) -> bool:
        return self.kind in ("Parameter", "Buffer")


@dataclasses.dataclass(frozen=True)
class Plan:
    number: int
    path: Path
    states: list[State]
    outputs: list[str]
    lr: float  # the recipe's

    def of_kind(self, *kinds: str) -> list[State]:
        return [state for state in self.states if state.kind in kinds]


# The number of a plan, and the name of one of its states.
StateRef: TypeAlias = tuple[int, str]


class StateStore:
    def __init__(self, target: str, client: _native.Client) -> None:
        self.target, self.client = target, client
        # By the identity of a model's tensor, which its watch keeps alive.
        self._states: dict[int, StateRef] = {}
        self._watches = WriteWatches()

    def add(self, path: Path, tensors: Mapping[str, Tensor], aliases: Mapping[str, StateRef]) -> Plan:
        """The plan shares the memory of its `aliases`, and of the model's `tensors` that an earlier plan holds."""
        aliases = {name: self._states[id(x)] for name, x in tensors.items() if self.has(x)} | dict(aliases)
        with self.client.calling("load a plan") as (native, call):
            info = native.add_plan(call, path, aliases)
        states = [State(state.names, state.kind.name, state.sharded) for state in info.states]
        plan = Plan(info.id, path, states, info.outputs, info.lr)
        own = [state for state in plan.states if aliases.keys().isdisjoint(state.names)]
        weights = [state.names[0] for state in own if state.is_weight]
        self.write(plan, weights, {name: tensors[name] for name in weights})
        for name in (name for state in own for name in state.names if name in tensors):
            if not self.has(tensors[name]):
                self._watches.add(tensors[name])
            self._states[id(tensors[name])] = plan.number, name
        return plan

    def has(self, tensor: Tensor) -> bool:
        return id(tensor) in self._states

    def written_tensor(self) -> str | None:
        """The plans work on copies, so a write to the model's tensors is in order only if it made them equal those.

        Returns the name of one for which that is not so.
        """
        stray = None
        for watch in self._watches.written():
            plan, name = self._states[id(watch.tensor)]
            if not watch.tensor.is_meta and self._holds(plan, name, watch.tensor):
                watch.accept()
            else:
                stray = stray or name
        return stray

    def step(self, plan: Plan, batch: Mapping[str, Tensor], own_rows: bool, action: str) -> list[Tensor]:
        together = f"{action} with plan {plan.number}{' on their own batches' * own_rows}"
        with self.client.calling(together) as (native, call):
            return native.step(call, plan.number, batch_capsules(batch, self.target == "cuda"), own_rows)

    def set_seed(self, plan: Plan, seed: int) -> None:
        """In a job, the first process's counts."""
        value = torch.tensor((seed + plan.number * _SEED_STRIDE) % 2**63, device="cpu")
        for state in plan.of_kind("Seed"):
            self.write(plan, state.names, {state.names[0]: value}, "seed the random numbers")

    def read(self, plan: Plan, states: list[State]) -> list[Tensor]:
        together = f"read the states of plan {plan.number}" if any(state.sharded for state in states) else None
        with self.client.calling(together) as (native, call):
            return native.read(call, plan.number, [state.names[0] for state in states])

    def write(self, plan: Plan, names: list[str], tensors: Mapping[str, Tensor], what: str = "set the weights") -> None:
        """In a job, the first process's values count."""
        with self.client.calling(f"{what} of plan {plan.number}") as (native, call):
            native.write(call, plan.number, names, capsules(tensors))

    def set_number(self, plan: Plan, name: str, value: float) -> None:
        tensor = torch.tensor(value, dtype=torch.float64, device="cpu")
        with self.client.calling() as (native, call):
            native.write(call, plan.number, [name], capsules({name: tensor}))

    def save(self, plan: Plan, path: str | os.PathLike[str]) -> None:
        with self.client.calling("save") as (native, call):
            native.save(call, plan.number, os.path.abspath(path))

    def load(self, plan: Plan, path: str | os.PathLike[str]) -> list[str]:
        """Returns warnings."""
        with self.client.calling("load") as (native, call):
            return native.load(call, plan.number, os.path.abspath(path))

    def _holds(self, plan: int, name: str, tensor: Tensor) -> bool:
        with self.client.calling() as (native, call):
            return native.holds(call, plan, name, capsule(name, tensor))
