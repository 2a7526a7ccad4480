"""One set of weights on one set of devices, and the plans that use it."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lockstep import _export, _native, _plans
from lockstep._batches import Batch, Forward, by_place
from lockstep._recipe import Recipe, as_toml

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
    interface: _export.Interface
    states: list[State]
    outputs: list[str]


def compile_plan(
    model: nn.Module, example: Batch, dynamic: _export.Dynamic, recipe: Recipe, **changes: Any
) -> tuple[Path, _export.Interface]:
    forward = Forward(model)
    leaves = forward.leaves(forward.arguments(example))
    free = {name: [axes] if isinstance(axes, int) else list(axes) for name, axes in dynamic.items()}
    for name, axes in recipe.ragged.items():
        free[name] = free.get(name, []) + axes
    program, interface = _export.trace(model, example, free, recipe.batch_axes)
    names = interface.inputs
    rows = by_place(recipe.batch_axes, leaves, "batch_axis")
    keys = recipe.keys | changes
    keys["batch_axis"] = [f"{names[place]}={'none' if axis is None else axis}" for place, axis in rows.items()]
    keys["ragged"] = [
        f"{names[place]}={axis}" for place, axes in by_place(recipe.ragged, leaves, "ragged").items() for axis in axes
    ]
    return _plans.plan_for(program, as_toml(keys)), interface


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Under all their names, with the tensors that are plain attributes."""
    plain = {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules(remove_duplicate=False)
        for name, value in vars(module).items()
        if isinstance(value, Tensor)
    }
    return (
        plain | dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    )


class Pool:
    def __init__(self, target: str, timeout: float, **settings: str) -> None:
        self.target = target
        self.workshop = _native.Workshop(_native.join(timeout))
        self._settings = {"timeout": timeout, **settings}
        self._plans = 0
        # By the identity of a model's tensor, which is kept alive: the plan and the name that it was loaded under.
        self._homes: dict[int, tuple[Tensor, tuple[int, str]]] = {}

    def add(self, path: Path, interface: _export.Interface, loans: Mapping[str, tuple[int, str]], seed: int) -> Plan:
        seed = (seed + self._plans * _SEED_STRIDE) % 2**63
        request = {"call": "add", "together": f"load a plan with seed {seed}", "loans": loans, "seed": seed}
        fields, _ = self.workshop.call({"path": _native.path_tensor(path)}, **request, **self._settings)
        self._plans += 1
        return Plan(fields["plan"], path, interface, [State(**state) for state in fields["states"]], fields["outputs"])

    def add_model(self, model: nn.Module, path: Path, interface: _export.Interface, seed: int) -> Plan:
        """Tensors that an earlier plan holds are borrowed, and the others are loaded from the model."""
        tensors = tensors_of(model)
        loans = {name: self._homes[id(tensor)][1] for name, tensor in tensors.items() if id(tensor) in self._homes}
        plan = self.add(path, interface, loans, seed)
        own = [state for state in plan.states if loans.keys().isdisjoint(state.names)]
        weights = [state.names[0] for state in own if state.is_weight]
        self.write(plan, weights, {name: tensors[name] for name in weights})
        for name in (name for state in own for name in state.names if name in tensors):
            self._homes[id(tensors[name])] = tensors[name], (plan.number, name)
        return plan

    def read(self, plan: Plan, states: list[State]) -> list[Tensor]:
        together = (
            {"together": f"read the states of plan {plan.number}"} if any(state.sharded for state in states) else {}
        )
        return self.workshop.call(
            {}, call="read", plan=plan.number, names=[state.names[0] for state in states], **together
        )[1]

    def write(self, plan: Plan, names: list[str], tensors: Mapping[str, Tensor]) -> None:
        """In a job, the first process's values count."""
        self.workshop.call(
            tensors, call="write", plan=plan.number, names=names, together=f"set the weights of plan {plan.number}"
        )

    def set_number(self, plan: Plan, name: str, value: float) -> None:
        tensor = torch.tensor(value, dtype=torch.float64, device="cpu")
        self.workshop.call({name: tensor}, call="write", plan=plan.number, names=[name])
