"""Compiles the graphs of one model under one recipe."""

import dataclasses
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lockstep import _plans
from lockstep._archive import Variant, hollow_archive
from lockstep._axes import listed_axes
from lockstep._capture import checked
from lockstep._errors import Error
from lockstep._meta import first_on_meta
from lockstep._native import Division, Plan
from lockstep._optim.binding import BoundUpdate, OptimizerBinding
from lockstep._optim.graph import Untraceable
from lockstep._optim.serialize import serialize
from lockstep._recipe import Recipe, as_toml
from lockstep._refusals import refuse_sparse_gradients
from lockstep._self_check import Mismatch
from lockstep._trace import TRACING, Trace
from lockstep._trees import Place

# The keys that an evaluation plan has a use for.
_EVALUATION_KEYS = {"target", "cpu", "precision", "tf32", "attention", "zero", "mesh"}
# The keys that act after the optimiser, or within it.
_NEED_TRACING = "ema", "schedule", "warmup_steps"


def _cause_of(error: Exception) -> str:
    """Why the compiler has refused an update."""
    unsupported = re.search(r"unsupported: (.*?)(, \d+ times| \(in module|$)", str(error), re.MULTILINE)
    return f"it calls {unsupported[1]}, which is not supported" if unsupported else " ".join(str(error).split())


def _input_axes(traced: Trace, axes: Iterable[tuple[Place, int]]) -> list[str]:
    return sorted(f"{traced.interface.inputs[place]}={axis}" for place, axis in axes)


@dataclasses.dataclass
class Compiler:
    recipe: Recipe
    self_check: bool
    optimizer: OptimizerBinding | None = None
    _said: set[str] = dataclasses.field(default_factory=set)
    # On a mesh: a key for each plan that leaves out the divisions which it was given, and the loaded plans by that.
    _keys: dict[Path, str] = dataclasses.field(default_factory=dict)
    _loaded: dict[str, Plan] = dataclasses.field(default_factory=dict)

    def check(self, traced: Trace) -> Trace:
        if name := first_on_meta(traced.program.state_dict):
            raise Error(
                f"'{name}' is on the meta device, and a trainer needs the weights' values; load them first, or write "
                "an archive with lockstep.export, and give the weights to `lockstep run --weights`"
            )
        if self.optimizer:
            refuse_sparse_gradients(traced.model, self.optimizer.optimizer)
        trains = not traced.evaluating and self.recipe.keys.get("optimizer") != "none"
        try:
            return checked(traced, self.self_check, backward=trains, remember=True)
        except Mismatch:
            # If the compiler refuses the graph too, it knows the cause.
            self.plan_for(traced, self._update(traced), (), Variant(), {})
            raise

    def first_plan(
        self,
        traced: Trace,
        ragged: Collection[tuple[Place, int]],
        variant: Variant,
        divisions: Callable[[BoundUpdate | None], Mapping[str, Division]],
    ) -> tuple[Path, BoundUpdate | None]:
        """With the optimiser's update, if there is one."""

        def plan_with(update: BoundUpdate | None) -> Path:
            return self.plan_for(traced, update, ragged, variant, divisions(update))

        update = self._update(traced)
        try:
            path = plan_with(update)
        except (Error, Untraceable) as error:
            if self.optimizer is None or update is None or update.update.refusal:
                raise
            # This raises if the fault was not the update's.
            plan_with(self.optimizer.storing_gradients(update, "?"))
            update = self._update(traced, _cause_of(error))
            path = plan_with(update)
        if update and update.update.refusal:
            assert self.optimizer is not None
            cause = f"{type(self.optimizer.optimizer).__name__} cannot be traced, since {update.update.refusal}"
            for key in filter(self.recipe.keys.__contains__, _NEED_TRACING):
                raise Error(f"{cause}; so `{key}` cannot be used with it")
            self._warn(f"{cause}; it will step in PyTorch, on the gradients that the plan computes, which is slower")
        return path, update

    def plan_for(
        self,
        traced: Trace,
        update: BoundUpdate | None,
        ragged: Collection[tuple[Place, int]],
        variant: Variant,
        divisions: Mapping[str, Division],
    ) -> Path:
        """`divisions` has those of the states that the plan will share with others."""
        keys = self.recipe.keys
        if traced.evaluating:
            keys = {key: value for key, value in keys.items() if key in _EVALUATION_KEYS} | {"eval": True}
        context = listed_axes(self.recipe.context_axes, traced.forward.leaves(traced.example), None)
        keys = keys | {
            "ragged": _input_axes(traced, ragged),
            "context_axis": _input_axes(traced, ((place, axis) for place in context for axis in context[place])),
        }
        archive = hollow_archive(traced, serialize(update.update, {}) if update else None, variant)
        path, said = (
            self._plan_on_mesh(archive, keys, divisions) if keys["mesh"] else _plans.plan_for(archive, as_toml(keys))
        )
        # The other side of a branch is expected to leave parameters out.
        if said and not traced.branches:
            self._warn(said)
        return path

    def note_loaded(self, plans: Sequence[Plan]) -> None:
        self.recipe.settle(plans[-1].recipe)
        self._loaded |= {self._keys[plan.path]: plan for plan in plans if plan.path in self._keys}

    def _plan_on_mesh(
        self, archive: Mapping[str, bytes], keys: Mapping[str, Any], divisions: Mapping[str, Division]
    ) -> tuple[Path, str]:
        """A new trace often gives an earlier graph again. Its plan still serves, though more states exist by now."""
        key = _plans.key_of(archive, as_toml(keys))
        if (earlier := self._loaded.get(key)) and earlier.divides_as(divisions) and earlier.path.exists():
            return earlier.path, ""
        layout = sorted(f"{name}={x.rows},{x.inner},{x.stage}" for name, x in divisions.items())
        path, said = _plans.plan_for(archive, as_toml({**keys, "layout": layout}), self.recipe.flags)
        self._keys[path] = key
        return path, said

    def _update(self, traced: Trace, refusal: str = "") -> BoundUpdate | None:
        if self.optimizer is None or traced.evaluating:
            return None
        with TRACING:
            return self.optimizer.trace(traced.parameters, traced.given_gradients(), traced.conditional, refusal)

    def _warn(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            warnings.warn(text, stacklevel=2)
