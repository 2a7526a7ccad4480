"""lockstep.compile, and the trainer that it returns."""

import contextlib
import copy
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from lockstep._batches import Batch, Forward, Place, name_of
from lockstep._errors import Error
from lockstep._export import Dynamic
from lockstep._native import path_tensor
from lockstep._pool import Plan, Pool, compile_plan, tensors_of
from lockstep._recipe import Recipe

_DEFAULT_LR = 1e-3
# The keys that an evaluation plan has a use for.
_EVALUATION_KEYS = {"target", "cpu", "precision", "tf32", "attention", "zero"}


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


class Trainer:
    """A model's weights and optimiser on their devices. `lockstep.compile` makes one.

    The model itself does not change; `state_dict` has what was learned.

    Attributes:
        metrics: the last step's scalar outputs, by name.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Batch,
        pool: Pool,
        dynamic: Dynamic,
        recipe: Recipe,
        seed: int,
        own_batches: bool,
    ) -> None:
        self.metrics: dict[str, float] = {}
        self._model, self._pool, self._dynamic, self._recipe = model, pool, dynamic, recipe
        self._seed, self._own_batches = seed, own_batches
        self._forward = Forward(model)
        self._plan = pool.add_model(model, *compile_plan(model, example, dynamic, recipe), seed)
        self._example = pytree.tree_map_only(Tensor, Tensor.detach, example)
        self._evaluations: list[Plan] = []
        self._rates = {"optimizer.lr": float(recipe.keys.get("lr", _DEFAULT_LR))}

    def step(self, batch: Batch) -> float:
        """Trains on one batch, and returns its loss. If it fails, nothing has changed."""
        values = self._run(
            self._plan, self._leaves(batch), f"take a step at the learning rates {list(self._rates.values())}"
        )
        self.metrics = {name: value.item() for name, value in zip(self._plan.outputs, values, strict=True)}
        return float(values[0])

    def evaluate(self, batch: Batch) -> Any:
        """What forward returns after `model.eval()`, with the weights as they are now.

        The first call compiles a plan. So does the first with other inputs, such as a batch without labels.
        """
        leaves = self._leaves(batch)
        plan = next((plan for plan in self._evaluations if plan.interface.accepts(leaves)), None)
        if plan is None:
            plan = self._add_evaluation(self._example if self._plan.interface.accepts(leaves) else batch, leaves)
        return plan.interface.rebuild(self._run(plan, leaves, "evaluate"))

    @property
    def lr(self) -> float:
        """The learning rate before any schedule, of the parameters whose group has none of its own."""
        return self._rates["optimizer.lr"]

    @lr.setter
    def lr(self, value: float) -> None:
        self._set_rate(["optimizer.lr"], value, "no parameter trains at the recipe's lr; use set_group_lr")

    def set_group_lr(self, match: str, lr: float) -> None:
        """Sets the rate of the recipe's group with this glob, which must have an `lr` of its own."""
        names = [f"optimizer.group{number}.lr" for number, glob in enumerate(self._recipe.globs()) if glob == match]
        self._set_rate(names, lr, f"no parameter trains at the lr of a group '{match}'")

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of the weights, as `model.load_state_dict` takes it."""
        weights = [state for state in self._plan.states if state.is_weight]
        values = self._pool.read(self._plan, weights)
        return {name: value for state, value in zip(weights, values, strict=True) for name in state.names}

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Sets all the weights, or on an error none. One name is enough for a tied weight."""
        weights = [state.names for state in self._plan.states if state.is_weight]
        if unknown := state_dict.keys() - {name for names in weights for name in names}:
            known = ", ".join(names[0] for names in weights[:2])
            raise Error(f"the model has no {', '.join(sorted(unknown)[:5])}; its names are such as {known}")
        self._pool.write(self._plan, [names[0] for names in weights], state_dict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes or replaces a checkpoint: a folder with the weights, the optimiser's state and the step."""
        self._pool.workshop.call({"path": path_tensor(path)}, call="save", plan=self._plan.number, together="save")

    def load(self, path: str | os.PathLike[str]) -> None:
        """Goes on from a checkpoint, which any devices may have written. Learning rates stay as they are."""
        fields, _ = self._pool.workshop.call(
            {"path": path_tensor(path)}, call="load", plan=self._plan.number, together="load"
        )
        for warning in fields["warnings"]:
            warnings.warn(f"{path}: {warning}", stacklevel=2)

    @property
    def steps(self) -> int:
        """How many steps have been taken, those before a checkpoint included."""
        return int(self._pool.read(self._plan, [state for state in self._plan.states if state.kind == "Step"])[0])

    @property
    def plan(self) -> Path:
        """The cached plan, for `lockstep inspect`. It holds no weights."""
        return self._plan.path

    @property
    def process(self) -> int:
        """This process's number under `mpirun`, from 0."""
        return self._pool.workshop.job.process

    @property
    def processes(self) -> int:
        return self._pool.workshop.job.processes

    def _leaves(self, batch: Batch) -> dict[Place, Any]:
        return self._forward.leaves(self._forward.arguments(batch))

    def _run(self, plan: Plan, leaves: dict[Place, Any], action: str) -> list[Tensor]:
        together = f"{action} with plan {plan.number}{' on their own batches' * self._own_batches}"
        tensors = plan.interface.tensors(leaves)
        try:
            return self._pool.workshop.call(
                tensors, call="step", plan=plan.number, own_batches=self._own_batches, together=together
            )[1]
        except Error as error:
            # The runtime's remedy is for those who export by hand.
            cause, fixed, _ = str(error).partition("was fixed at export")
            if not fixed:
                raise
            raise Error(f"{cause}{fixed}; to free it, list it in lockstep.compile's `dynamic`") from None

    def _add_evaluation(self, example: Batch, leaves: dict[Place, Any]) -> Plan:
        present = {
            name for place, leaf in leaves.items() if isinstance(leaf, Tensor) for name in (place[0], name_of(place))
        }

        def of_present(settings: Mapping[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in settings.items() if name in present}

        recipe = copy.copy(self._recipe)
        recipe.keys = {key: value for key, value in recipe.keys.items() if key in _EVALUATION_KEYS}
        recipe.batch_axes, recipe.ragged = of_present(recipe.batch_axes), of_present(recipe.ragged)
        with _evaluating(self._model):
            compiled = compile_plan(self._model, example, of_present(self._dynamic), recipe, eval=True)
        held = {name for state in self._plan.states for name in state.names}
        if added := self._model.state_dict().keys() - held:
            raise Error(f"the model has gained {', '.join(sorted(added))} since it was compiled")
        loans = {name: (self._plan.number, name) for name in held & tensors_of(self._model).keys()}
        self._evaluations.append(self._pool.add(*compiled, loans, self._seed))
        return self._evaluations[-1]

    def _set_rate(self, names: list[str], value: float, otherwise: str) -> None:
        value = float(value)
        if not (math.isfinite(value) and value >= 0):
            raise Error(f"a learning rate must be a number of at least 0, not {value}")
        names = [name for name in names if any(name in state.names for state in self._plan.states)]
        if not names:
            raise Error(otherwise)
        for name in names:
            self._pool.set_number(self._plan, name, value)
            self._rates[name] = value


def _joined(items: str | Sequence[object] | None) -> str:
    return items if isinstance(items, str) else ",".join(map(str, items or ()))


def compile(
    model: nn.Module,
    example: Batch,
    *,
    dynamic: Dynamic | None = None,
    devices: str | Sequence[str | torch.device] | None = None,
    split: str | Sequence[int] | None = None,
    share: Trainer | None = None,
    seed: int = 0,
    own_batches: bool = False,
    memory_limit: int | str | None = None,
    timeout: float = 600,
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
        seed: of dropout and the model's other random numbers.
        own_batches: under `mpirun`, each process brings its own rows, rather than the whole batch.
        memory_limit: for tensors on each device, in bytes or such as "40GB".
        timeout: the seconds that one process or GPU waits for another.
        **recipe: any keys of a recipe, such as optimizer="adamw", lr=3e-4, zero=2.
    """
    if not isinstance(seed, int) or not 0 <= seed < 2**63:
        raise Error(f"seed must be a whole number from 0 to 2**63 - 1, not {seed!r}")
    if not 0 < timeout < 1e9:
        raise Error(f"timeout must be a positive number of seconds, not {timeout!r}")
    keys = Recipe(recipe)
    if share is None:
        target = keys.keys.get("target", "cuda" if "cuda" in _joined(devices) else "cpu")
        limit = "" if memory_limit is None else str(memory_limit)
        pool = Pool(target, timeout, devices=_joined(devices), split=_joined(split), memory_limit=limit)
    elif (devices, split, memory_limit) != (None, None, None):
        raise Error("with `share`, the devices, the split and the memory limit are those of the other trainer")
    else:
        pool = share._pool
    keys.keys.setdefault("target", pool.target)
    return Trainer(model, example, pool, dynamic or {}, keys, seed, own_batches)
