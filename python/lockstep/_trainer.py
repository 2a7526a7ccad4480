"""lockstep.compile, and the trainer that it returns."""

import dataclasses
import difflib
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from lockstep._assumptions import Assumptions
from lockstep._batches import Batch, Forward, Place
from lockstep._capture import expect_evaluable
from lockstep._compiler import Compiler
from lockstep._errors import Error, FixedAxisError, UnknownAttributeError
from lockstep._interface import Interface
from lockstep._native import Client
from lockstep._recipe import Recipe
from lockstep._size_guards import Guard, SizeRules
from lockstep._state_store import Plan, StateRef, StateStore
from lockstep._trace import Dynamic, Trace

# The most plans for the other sides of branches on sizes, in training and in evaluation each.
_MOST_SIDES = 32
# The states of the update, which all the plans that train have in common.
_UPDATE_STATES = "Optimizer", "Hyperparameter", "Step", "Seed"


@dataclasses.dataclass(frozen=True)
class _Graph:
    """A loaded plan, and the batches and the model that it is right for."""

    plan: Plan
    interface: Interface
    sizes: SizeRules
    assumptions: Assumptions
    general: bool  # traced from the example, and not for another side of a branch

    def takes(self, leaves: Mapping[Place, Any]) -> bool:
        return self.interface.accepts(leaves) and (
            self.sizes.broken_branch(leaves) is None if self.general else self.sizes.admit(leaves)
        )


class Trainer:
    """A model's weights and optimiser on their devices. `lockstep.compile` makes one.

    The model itself does not change; `state_dict` has what was learned.

    Attributes:
        metrics: the last step's scalar outputs, by name.
    """

    def __init__(
        self, compiler: Compiler, traced: Trace, example: Batch, store: StateStore, seed: int | None, own_batches: bool
    ) -> None:
        self.metrics: dict[str, float] = {}
        self._compiler, self._store, self._own_batches = compiler, store, own_batches
        self._follows_torch, self._seed = seed is None, torch.initial_seed() if seed is None else seed
        self._forward = Forward(traced.model)
        self._example = pytree.tree_map_only(Tensor, Tensor.detach, example)
        self._lost = traced.assignments.lost()
        self._main = self._load(compiler, traced, {}, general=True)
        self._plan = self._main.plan
        self._sides: list[_Graph] = []
        self._evaluations: list[_Graph] = []
        self._rates = {"optimizer.lr": self._plan.lr}

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name in ("lr", "metrics") or (name.startswith("_") and name not in vars(Trainer))):
            near = difflib.get_close_matches(name, ["lr", "learning_rate"], cutoff=0.5)
            hint = "did you mean `lr`?" if near else "only `lr` can be, and the rest is fixed by lockstep.compile"
            raise UnknownAttributeError(f"a trainer has no attribute `{name}` that can be set; {hint}")
        super().__setattr__(name, value)

    def step(self, batch: Batch) -> float:
        """Trains on one batch, and returns its loss. If it fails, nothing has changed."""
        leaves = self._leaves(batch)
        self._expect_unchanged(self._main)
        graph = self._main
        if self._sees_whole_batches() and graph.interface.accepts(leaves) and not graph.takes(leaves):
            graph = next((side for side in self._sides if side.takes(leaves)), None) or self._add_side(batch, leaves)
            self._expect_unchanged(graph)
        values = self._run(graph, leaves, f"take a step at the learning rates {list(self._rates.values())}")
        self.metrics = {name: value.item() for name, value in zip(graph.plan.outputs, values, strict=True)}
        return float(values[0])

    def evaluate(self, batch: Batch) -> Any:
        """What forward returns after `model.eval()`, with the weights as they are now.

        The first call compiles a plan. So does the first with other inputs, such as a batch without labels.
        """
        leaves = self._leaves(batch)
        self._expect_unwritten()
        fitting = [x for x in self._evaluations if x.interface.accepts(leaves) and not x.assumptions.broken()]
        if not fitting:
            fitting = [self._add_evaluation(self._example if self._main.interface.accepts(leaves) else batch, None)]
        graph = fitting[0]
        if self._sees_whole_batches():
            graph = next((x for x in fitting if x.takes(leaves)), None) or self._add_evaluation(
                batch, graph.sizes.broken_branch(leaves)
            )
        return graph.interface.rebuild(self._run(graph, leaves, "evaluate"))

    @property
    def lr(self) -> float:
        """The learning rate before any schedule, of the parameters whose group has none of its own."""
        return self._rates["optimizer.lr"]

    @lr.setter
    def lr(self, value: float) -> None:
        self._set_rate(["optimizer.lr"], value, "no parameter trains at the recipe's lr; use set_group_lr")

    def set_group_lr(self, match: str, lr: float) -> None:
        """Sets the rate of the recipe's group with this glob, which must have an `lr` of its own."""
        names = [
            f"optimizer.group{number}.lr" for number, glob in enumerate(self._compiler.recipe.globs()) if glob == match
        ]
        self._set_rate(names, lr, f"no parameter trains at the lr of a group '{match}'")

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of the weights, as `model.load_state_dict` takes it."""
        weights = [state for state in self._plan.states if state.is_weight]
        values = self._store.read(self._plan, weights)
        return {name: value for state, value in zip(weights, values, strict=True) for name in state.names}

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Sets all the weights, or on an error none. One name is enough for a tied weight."""
        weights = [state.names for state in self._plan.states if state.is_weight]
        if unknown := state_dict.keys() - {name for names in weights for name in names}:
            known = ", ".join(names[0] for names in weights[:2])
            raise Error(f"the model has no {', '.join(sorted(unknown)[:5])}; its names are such as {known}")
        self._store.written_tensor()  # Whatever the model was given from the old weights stays in order.
        self._store.write(self._plan, [names[0] for names in weights], state_dict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes or replaces a checkpoint: a folder with the weights, the optimiser's state and the step."""
        self._store.save(self._plan, path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Goes on from a checkpoint, which any devices may have written. Rates that were set by hand come back."""
        self._store.written_tensor()
        for warning in self._store.load(self._plan, path):
            warnings.warn(f"{path}: {warning}", stacklevel=2)
        rates = [state for state in self._plan.of_kind("Hyperparameter") if state.names[0].endswith(".lr")]
        for state, value in zip(rates, self._store.read(self._plan, rates), strict=True):
            self._rates[state.names[0]] = float(value)

    @property
    def steps(self) -> int:
        """How many steps have been taken, those before a checkpoint included."""
        return int(self._store.read(self._plan, self._plan.of_kind("Step"))[0])

    @property
    def plan(self) -> Path:
        """The cached plan, for `lockstep inspect`. It holds no weights."""
        return self._plan.path

    @property
    def process(self) -> int:
        """This process's number under `mpirun`, from 0."""
        return self._store.client.job.process

    @property
    def processes(self) -> int:
        return self._store.client.job.processes

    def _leaves(self, batch: Batch) -> dict[Place, Any]:
        return self._forward.leaves(self._forward.arguments(batch))

    def _sees_whole_batches(self) -> bool:
        return not self._own_batches or self.processes == 1

    def _expect_unchanged(self, graph: _Graph) -> None:
        if change := graph.assumptions.broken():
            raise Error(
                f"the model has changed since it was compiled: {change}; undo that, or go on with a new trainer from "
                "lockstep.compile(model, example, share=trainer), and keep numbers that change often in the batch"
            )
        self._expect_unwritten()

    def _expect_unwritten(self) -> None:
        if name := self._store.written_tensor():
            raise Error(
                f"the model's '{name}' was written to after compiling, and differs from the trainer's copy; call "
                "trainer.load_state_dict(model.state_dict()) to go on from the model's weights, or the reverse to keep "
                "the trainer's, and pass other tensors that change in the batch"
            )

    def _run(self, graph: _Graph, leaves: dict[Place, Any], action: str) -> list[Tensor]:
        plan, tensors = graph.plan, graph.interface.tensors(leaves)
        if self._follows_torch and torch.initial_seed() != self._seed:
            self._seed = torch.initial_seed()
            for seeded in self._main, *self._evaluations:
                self._store.set_seed(seeded.plan, self._seed)
        try:
            return self._store.step(plan, tensors, self._own_batches, action)
        except FixedAxisError as error:
            raise FixedAxisError(f"{error}; to free it, list it in lockstep.compile's `dynamic`") from None

    def _load(self, compiler: Compiler, traced: Trace, aliases: Mapping[str, StateRef], general: bool) -> _Graph:
        named = {name: tensor for name, tensor in traced.tensors.items() if name not in traced.private}
        plan = self._store.add(compiler.plan_for(traced), named, aliases)
        if not any(name in aliases for state in plan.of_kind("Seed") for name in state.names):
            self._store.set_seed(plan, self._seed)
        return _Graph(plan, traced.interface, traced.sizes, Assumptions(traced), general)

    def _trace_side(self, compiler: Compiler, batch: Batch, branch: Guard, earlier: list[_Graph]) -> Trace:
        place = f"{branch.place}this batch takes the other side of a branch on a size"
        if len(earlier) >= _MOST_SIDES:
            raise Error(f"{place}, and {_MOST_SIDES} plans have been compiled for such batches; use fewer shapes")
        try:
            return compiler.check(compiler.trace(batch, specialise=True))
        except Error as error:
            raise Error(f"{place}, which fails:\n{error}") from error

    def _add_side(self, batch: Batch, leaves: dict[Place, Any]) -> _Graph:
        """A plan over the same weights and optimiser, for a batch on which the model's Python goes another way."""
        branch = self._main.sizes.broken_branch(leaves)
        assert branch is not None
        traced = self._trace_side(self._compiler, batch, branch, self._sides)
        shared = {name for state in self._plan.of_kind(*_UPDATE_STATES) for name in state.names}
        side = self._load(self._compiler, traced, {name: (self._plan.number, name) for name in shared}, general=False)
        for state in side.plan.of_kind("Optimizer", "Hyperparameter"):
            if state.names[0] not in shared:
                raise Error(
                    f"{branch.place}this batch takes the other side of a branch on a size, which trains "
                    f"a parameter that the example's side does not, so that no checkpoint would hold '{state.names[0]}'"
                )
        self._sides.append(side)
        return side

    def _add_evaluation(self, example: Batch, branch: Guard | None) -> _Graph:
        compiler = self._compiler.for_evaluation(example)
        if branch is None:
            traced = compiler.check(compiler.trace(example))
        else:
            traced = self._trace_side(compiler, example, branch, self._evaluations)
        expect_evaluable(self._lost, traced)
        for name in sorted(traced.program.state_dict.keys()):
            if not self._store.has(traced.tensors[name]):
                raise Error(f"the model has changed since it was compiled: '{name}' is a tensor that it did not have")
        self._evaluations.append(self._load(compiler, traced, {}, general=branch is None))
        return self._evaluations[-1]

    def _set_rate(self, names: list[str], value: float, otherwise: str) -> None:
        value = float(value)
        if not (math.isfinite(value) and value >= 0):
            raise Error(f"a learning rate must be a number of at least 0, not {value}")
        names = [name for name in names if any(name in state.names for state in self._plan.states)]
        if not names:
            raise Error(otherwise)
        for name in names:
            self._store.set_number(self._plan, name, value)
            self._rates[name] = value


def _joined(items: str | Sequence[object] | None) -> str:
    return items if isinstance(items, str) else ",".join(map(str, items or ()))


def open_store(
    keys: Recipe,
    devices: str | Sequence[str | torch.device] | None = None,
    split: str | Sequence[int] | None = None,
    share: Trainer | None = None,
    seed: int | None = None,
    memory_limit: int | str | None = None,
    timeout: float | None = None,
) -> StateStore:
    """Checks `compile`'s options, and gives the recipe its target."""
    if seed is not None and not (isinstance(seed, int) and 0 <= seed < 2**63):
        raise Error(f"seed must be a whole number from 0 to 2**63 - 1, not {seed!r}")
    if timeout is not None and not 0 < timeout < 1e9:
        raise Error(f"timeout must be a positive number of seconds, not {timeout!r}")
    if share is None:
        target = keys.keys.get("target", "cuda" if "cuda" in _joined(devices) else "cpu")
        limit = "" if memory_limit is None else str(memory_limit)
        store = StateStore(target, Client(_joined(devices), _joined(split), limit, timeout))
    elif (devices, split, memory_limit) != (None, None, None):
        raise Error("with `share`, the devices, the split and the memory limit are those of the other trainer")
    else:
        store = share._store
    keys.keys.setdefault("target", store.target)
    return store


def compile(
    model: nn.Module,
    example: Batch,
    *,
    dynamic: Dynamic | None = None,
    devices: str | Sequence[str | torch.device] | None = None,
    split: str | Sequence[int] | None = None,
    share: Trainer | None = None,
    seed: int | None = None,
    own_batches: bool = False,
    memory_limit: int | str | None = None,
    timeout: float | None = None,
    self_check: bool = True,
    **recipe: Any,
) -> Trainer:
    """Compiles a model's training step, and loads it on the devices.

    Args:
        model: its forward takes a batch, and returns the loss first. It is compiled in the mode that it is in.
        example: a batch: a tensor, a list of forward's arguments, or a dict of them. Its values do not matter.
        dynamic: by input, the axes that vary besides the batch's, such as {"tokens": 1}.
        devices: such as "cuda:0,cuda:1" or ["cpu:0", "cpu:1"]. By default, one.
        split: each device's share of a batch, such as [1, 3]. By default they are equal.
        share: a trainer whose devices this one uses, and with it the tensors that both models hold.
        seed: of dropout and the model's other random numbers. By default it follows `torch.manual_seed`.
        own_batches: under `mpirun`, each process brings its own rows, rather than the whole batch.
        memory_limit: for tensors on each device, in bytes or such as "40GB".
        timeout: the seconds that one process or GPU waits for another. By default, as for `lockstep run`.
        self_check: whether to run copies of the model and of its graph side by side, and refuse a difference.
        **recipe: any keys of a recipe, such as optimizer="adamw", lr=3e-4, zero=2.
    """
    keys = Recipe(recipe)
    store = open_store(keys, devices, split, share, seed, memory_limit, timeout)
    compiler = Compiler(model, dynamic or {}, keys, self_check)
    return Trainer(compiler, compiler.check(compiler.trace(example)), example, store, seed, own_batches)
