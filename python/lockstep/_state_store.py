"""One set of weights on one set of devices, and the plans that use it."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import torch
from torch import Tensor

from lockstep import _native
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

    def of_kind(self, *kinds: str) -> list[State]:
        return [state for state in self.states if state.kind in kinds]


# Where a state lives: the number of a plan, and its name there.
Home: TypeAlias = tuple[int, str]


class Pool:
    def __init__(self, target: str, timeout: float, **settings: str) -> None:
        self.target = target
        self.workshop = _native.Workshop(_native.join(timeout))
        self._settings = {"timeout": timeout, **settings}
        # By the identity of a model's tensor, which its watch keeps alive.
        self._homes: dict[int, Home] = {}
        self._watches = WriteWatches()

    def add(self, path: Path, tensors: Mapping[str, Tensor], loans: Mapping[str, Home]) -> Plan:
        """Those of the model's `tensors` that an earlier plan holds are borrowed, and so are the `loans`."""
        loans = {name: self._homes[id(x)] for name, x in tensors.items() if id(x) in self._homes} | dict(loans)
        request = {"call": "add", "together": "load a plan", "loans": loans}
        fields, _ = self.workshop.call({"path": _native.path_tensor(path)}, **request, **self._settings)
        plan = Plan(fields["plan"], path, [State(**state) for state in fields["states"]], fields["outputs"])
        own = [state for state in plan.states if loans.keys().isdisjoint(state.names)]
        weights = [state.names[0] for state in own if state.is_weight]
        self.write(plan, weights, {name: tensors[name] for name in weights})
        for name in (name for state in own for name in state.names if name in tensors):
            if not self.has(tensors[name]):
                self._watches.add(tensors[name])
            self._homes[id(tensors[name])] = plan.number, name
        return plan

    def has(self, tensor: Tensor) -> bool:
        return id(tensor) in self._homes

    def written_tensor(self) -> str | None:
        """The plans work on copies, so a write to the model's tensors is in order only if it made them equal those.

        Returns the name of one for which that is not so.
        """
        stray = None
        for watch in self._watches.written():
            plan, name = self._homes[id(watch.tensor)]
            if (
                not watch.tensor.is_meta
                and self.workshop.call({name: watch.tensor}, call="holds", plan=plan)[0]["holds"]
            ):
                watch.accept()
            else:
                stray = stray or name
        return stray

    def set_seed(self, plan: Plan, seed: int) -> None:
        """In a job, the first process's counts."""
        value = torch.tensor((seed + plan.number * _SEED_STRIDE) % 2**63, device="cpu")
        for state in plan.of_kind("Seed"):
            self.write(plan, state.names, {state.names[0]: value}, "seed the random numbers")

    def read(self, plan: Plan, states: list[State]) -> list[Tensor]:
        together = (
            {"together": f"read the states of plan {plan.number}"} if any(state.sharded for state in states) else {}
        )
        return self.workshop.call(
            {}, call="read", plan=plan.number, names=[state.names[0] for state in states], **together
        )[1]

    def write(self, plan: Plan, names: list[str], tensors: Mapping[str, Tensor], what: str = "set the weights") -> None:
        """In a job, the first process's values count."""
        self.workshop.call(
            tensors, call="write", plan=plan.number, names=names, together=f"{what} of plan {plan.number}"
        )

    def set_number(self, plan: Plan, name: str, value: float) -> None:
        tensor = torch.tensor(value, dtype=torch.float64, device="cpu")
        self.workshop.call({name: tensor}, call="write", plan=plan.number, names=[name])
