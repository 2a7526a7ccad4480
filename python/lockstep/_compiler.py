"""Compiles the graphs of one model under one recipe."""

import copy
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lockstep import _plans
from lockstep._batches import Batch, Forward, by_place, name_of
from lockstep._capture import checked
from lockstep._recipe import Recipe, as_toml
from lockstep._self_check import Mismatch
from lockstep._trace import Dynamic, Trace, trace

# The keys that an evaluation plan has a use for.
_EVALUATION_KEYS = {"target", "cpu", "precision", "tf32", "attention", "zero"}


@dataclasses.dataclass(frozen=True)
class Compiler:
    model: nn.Module
    dynamic: Dynamic
    recipe: Recipe
    self_check: bool
    evaluating: bool = False

    def for_evaluation(self, example: Batch) -> "Compiler":
        """The batch may lack some of the inputs, such as the labels."""
        forward = Forward(self.model)
        places = [
            place for place, leaf in forward.leaves(forward.arguments(example)).items() if isinstance(leaf, Tensor)
        ]
        present = {name for place in places for name in (place[0], name_of(place))}

        def of_present(settings: Mapping[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in settings.items() if name in present}

        recipe = copy.copy(self.recipe)
        recipe.keys = {key: value for key, value in recipe.keys.items() if key in _EVALUATION_KEYS} | {"eval": True}
        recipe.batch_axes, recipe.ragged = of_present(recipe.batch_axes), of_present(recipe.ragged)
        return dataclasses.replace(self, dynamic=of_present(self.dynamic), recipe=recipe, evaluating=True)

    def trace(self, example: Batch, specialise: bool = False) -> Trace:
        free = {name: [axes] if isinstance(axes, int) else list(axes) for name, axes in self.dynamic.items()}
        for name, axes in self.recipe.ragged.items():
            free[name] = free.get(name, []) + axes
        return trace(self.model, example, free, self.recipe.batch_axes, self.evaluating, specialise)

    def check(self, traced: Trace) -> Trace:
        trains = not self.evaluating and self.recipe.keys.get("optimizer") != "none"
        try:
            return checked(traced, self.self_check, backward=trains, remember=True)
        except Mismatch:
            self.plan_for(traced)  # If the compiler refuses the graph too, it knows the cause.
            raise

    def plan_for(self, traced: Trace) -> Path:
        ragged = by_place(self.recipe.ragged, Forward(self.model).leaves(traced.example), "ragged")
        names = [f"{traced.interface.inputs[place]}={axis}" for place, axes in ragged.items() for axis in axes]
        return _plans.plan_for(traced, as_toml(self.recipe.keys | {"ragged": names}))
