"""Loads one trainer's plans, so that they all share its states."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from lockstep._graph import Purpose
from lockstep._native import Division, Plan, StateRef
from lockstep._optim.binding import BoundUpdate, OptimizerBinding
from lockstep._state_store import StateStore
from lockstep._trace import Trace

# passes/training gives these prefixes.
AVERAGE, HAS_AVERAGE, ACCUMULATOR = "optimizer.average.", "optimizer.has_average.", "accumulator."
# Sets the random numbers of two trainers apart: a generator's noise must not repeat its discriminator's.
_SEED_STRIDE = 0x9E3779B97F4A7C15


def _model_tensors(traced: Trace, purpose: Purpose) -> dict[str, Tensor]:
    """Those that states of the plan stand for."""
    unlisted = traced.private | {variable.name for variable in traced.variables}
    averaged = {id(traced.tensors[name]) for name in purpose.averaged if name in traced.tensors}
    weights = traced.program.state_dict.keys()
    return {
        name: x
        for name, x in traced.tensors.items()
        if (name in weights or name not in unlisted) and id(x) not in averaged
    }


class Loader:
    def __init__(self, store: StateStore, optimizer: OptimizerBinding | None, seed: int) -> None:
        self.store, self._optimizer, self._seed = store, optimizer, seed
        # The states that stand for no tensor of the user's, by name: in training, and in evaluation.
        self.own: dict[str, StateRef] = {}
        self._of_evaluation: dict[str, StateRef] = {}
        self.waiting: dict[str, Tensor] = {}  # from a checkpoint, for states that no plan has yet
        self.tensors: dict[Plan, dict[str, Tensor]] = {}  # the model's, in each plan

    def averaged(self) -> tuple[str, ...]:
        names = self.own.keys() | self.waiting.keys()
        return tuple(sorted(name.removeprefix(AVERAGE) for name in names if name.startswith(AVERAGE)))

    def divisions(self, traced: Trace, purpose: Purpose, update: BoundUpdate | None) -> dict[str, Division]:
        """Of the states that `load` would have a plan share with earlier ones, by their names in that plan."""
        tensors = _model_tensors(traced, purpose)
        if self._optimizer and update:
            tensors |= self._optimizer.stored(update, self.store)
        states = self._shared(traced, purpose, update) | {
            name: self.store.state_of(x) for name, x in tensors.items() if self.store.has(x)
        }
        return {name: plan.named[own].division for name, (plan, own) in states.items()}

    def load(
        self, traced: Trace, purpose: Purpose, update: BoundUpdate | None, path: Path, for_round: Callable[[int], Path]
    ) -> list[Plan]:
        """The plans of one step, in the order in which they run."""
        variables = {variable.name for variable in traced.variables}
        tensors, shared = _model_tensors(traced, purpose), self._shared(traced, purpose, update)
        for name in self._outdated(traced):
            del self.own[name]
        states, blank = self._optimizer.tensors(update, self.store) if self._optimizer and update else ({}, set())
        known = self._of_evaluation if purpose.evaluating else self.own
        plan = self.store.add(path, tensors | states, shared, blank)
        self.tensors[plan] = {name: x for name, x in tensors.items() if name in plan.named}

        for state in plan.states:
            name = state.names[0]
            if name in shared or name in states or name.startswith(ACCUMULATOR):
                continue
            if name in variables:
                self.own[name] = plan, name
            elif state.kind in ("Optimizer", "Hyperparameter", "Step", "Seed"):
                known[name] = plan, name
            if state.kind == "Seed":
                self._write_seed(known)
            if name in self.waiting and not purpose.evaluating:
                self.store.client.write(plan, [name], {name: self.waiting.pop(name)})
        totals = (name.split(".")[1] for name in plan.named if name.startswith(ACCUMULATOR))
        rounds = range(1, 1 + max((int(round) for round in totals if round.isdecimal()), default=0))
        everything = {
            name: (plan, name)
            for state in plan.states
            if state.kind != "Constant" or state.names[0] in tensors.keys() | variables
            for name in state.names
        }
        return [*(self.store.add(for_round(round), {}, everything) for round in rounds), plan]

    def _shared(self, traced: Trace, purpose: Purpose, update: BoundUpdate | None) -> dict[str, StateRef]:
        """The trainer's own states that a plan for this trace goes on with."""
        known = self._of_evaluation if purpose.evaluating else self.own
        left_out = self._outdated(traced).union(update.tensors if update else ())
        return {name: x for name, x in known.items() if name not in left_out} | {
            x.name: self.own[x.name] for x in traced.variables if x.name in self.own
        }

    def _outdated(self, traced: Trace) -> set[str]:
        """A parameter that has replaced another of its name does not inherit that one's moments."""
        new = {name for name, x in traced.parameters.items() if not self.store.has(x)}
        return {
            name for name in self.own if name.startswith("optimizer.") and not new.isdisjoint(name.split(".", 2)[2:])
        }

    def follow_seed(self, seed: int) -> None:
        if seed != self._seed:
            self._seed = seed
            self._write_seed(self.own)
            self._write_seed(self._of_evaluation)

    def _write_seed(self, states: dict[str, StateRef]) -> None:
        """In a job, the first process's counts."""
        for plan, name in (state for state in states.values() if state[0].named[state[1]].kind == "Seed"):
            first = min(x.number for x, _ in states.values())
            value = torch.tensor((self._seed + first * _SEED_STRIDE) % 2**63, device="cpu")
            self.store.client.write(plan, [name], {name: value}, "seed the random numbers")
