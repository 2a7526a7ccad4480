"""What Python must do for a recipe's own optimiser: set its rates, and keep Adam's counts right from plan to plan."""

import math

from torch import Tensor

from lockstep._errors import Error
from lockstep._loader import Loader
from lockstep._native import Plan, StateRef

# passes/training/recipe_optimizer.cc gives these names. A parameter's says how many updates it has had no part in.
_MISSED, _SKIPPED = "optimizer.start_step.", "optimizer.skipped_steps"


class RecipeStates:
    def __init__(self, loader: Loader, globs: list[str]) -> None:
        self._loader, self._client, self._globs = loader, loader.store.client, globs
        self.set_by_hand: dict[str, float] = {}
        self._plan: Plan | None = None  # of the last step
        self._counts: dict[str, StateRef] = {}  # its own
        self._left_at: dict[str, int] = {}  # for each count that this plan lacks, the updates before it took over

    def rates(self) -> list[float]:
        return list(self.set_by_hand.values())

    def set_rate(self, value: float, match: str | None = None) -> None:
        """Of the groups with this glob, or else the recipe's own."""
        value = float(value)
        if not (math.isfinite(value) and value >= 0):
            raise Error(f"a learning rate must be a number of at least 0, not {value}")
        groups = [f"optimizer.group{number}.lr" for number, glob in enumerate(self._globs) if glob == match]
        names = [name for name in (["optimizer.lr"] if match is None else groups) if name in self._loader.own]
        if not names and match is None:
            raise Error("no parameter trains at the recipe's lr; use set_group_lr")
        if not names:
            raise Error(f"no parameter trains at the lr of a group '{match}'")
        for name in names:
            self._client.write_numbers(self._loader.own[name][0], {name: value})
            self.set_by_hand[name] = value

    def enter(self, plan: Plan) -> None:
        """Before a step. A parameter that has been frozen has missed all the updates since."""
        if plan is self._plan:
            return
        counts = {name: self._loader.own[name] for name in plan.named if name.startswith(_MISSED)}
        if self._plan and counts != self._counts:
            updates = self._updates(plan)
            self._left_at |= dict.fromkeys(self._counts.keys() - counts.keys(), updates)
            for name in sorted(name for name, state in counts.items() if self._counts.get(name) != state):
                missed = self._client.read(plan, [name])[0] + updates - self._left_at.pop(name, 0)
                self._client.write(plan, [name], {name: missed}, "count the updates")
        self._plan, self._counts = plan, counts

    def saved_form(self, plan: Plan, name: str, value: Tensor) -> Tensor:
        """Of a state that the plan lacks."""
        return value + self._updates(plan) - self._left_at[name] if name in self._left_at else value

    def rates_in(self, plan: Plan) -> dict[str, float]:
        names = [state.names[0] for state in plan.of_kind("Hyperparameter") if state.names[0].endswith(".lr")]
        return dict(zip(names, self._client.read_numbers(plan, names), strict=True))

    def restored(self, plan: Plan, saved: list[str], earlier_rates: dict[str, float]) -> None:
        """After a checkpoint with these states has been loaded into the plan."""
        self.set_by_hand |= {name: rate for name, rate in self.rates_in(plan).items() if rate != earlier_rates[name]}
        self._left_at = {
            name: self._updates(plan) for name in saved if name.startswith(_MISSED) and name not in plan.named
        }

    def _updates(self, plan: Plan) -> int:
        steps, skipped = self._client.read(plan, [plan.of_kind("Step")[0].names[0], _SKIPPED])
        return int(steps - skipped)
