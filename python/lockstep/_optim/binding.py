"""Keeps an optimiser object and the plans that hold its update in step.

The object stays the truth. Its tensors are live, as the model's are. Its numbers go to the plan when they have changed,
and those that a step changes come back after it.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lockstep._assumptions import EntryAssumptions
from lockstep._native import Plan
from lockstep._optim.graph import Node, Untraceable, evaluate, inputs_of
from lockstep._optim.tables import Layouts, Slot, Tables, built, parameters_of, slots_of
from lockstep._optim.update import Update, gradient_name, reached_name, storing_gradients, trace_update
from lockstep._state_store import StateStore


class _Reading:
    """Some tables as they were, and a quick test for whether they still are."""

    def __init__(self, tables: Tables, contents: Mapping[Any, Any], watched: Iterable[Any]) -> None:
        self.values: dict[str, Any] = {}
        self._containers = list(watched)
        self.layouts = tables.describe(contents, self.values, self._containers)
        self._items = list(itertools.chain.from_iterable(self._containers))  # so that no identity is used again
        self._identities = list(map(id, self._items))

    def holds(self) -> bool:
        return list(map(id, itertools.chain.from_iterable(self._containers))) == self._identities


class BoundUpdate:
    """An update, and what has been found out about when it applies."""

    def __init__(self, update: Update, tables: Tables) -> None:
        self.update = update
        self.members = [list(map(id, group["params"])) for group in tables.groups]
        self.assumptions = EntryAssumptions(update.state)
        self.tensors = {name: slot for name, slot in update.slots.items() if slot.kind is Tensor}
        self.numbers = [name for name in update.slots if name not in self.tensors]
        self.counters = [name for name in self.numbers if name in update.outputs]
        self.guards: list[tuple[Node, bool, list[str]]] = [
            (x, side, list(inputs_of([x]))) for x, side in update.guards.items()
        ]
        self.guarded_values: list[Any] = []  # for which the guards were last found to hold
        self.layout: dict[str, float] | None = None  # the number in each of the update's selectors, as of...
        self.version = -1  # ...this version of its layouts

    def _by_selector(self, layouts: Layouts) -> dict[str, Layouts]:
        parts: dict[str, Layouts] = {selector: {} for selector in self.update.selectors}
        for key in (key for key in layouts if key not in self.update.untouched):
            parts[self.update.selector_of(key.parameter)][key] = layouts[key]
        return parts

    def numbers_of(self, layouts: Layouts) -> dict[str, float] | None:
        """Of two layouts that agree in a part, it takes the later."""
        now = self._by_selector(layouts)
        known = [(number, self._by_selector(each)) for number, each in self.update.layouts.items()]
        numbers = {selector: number for number, parts in known for selector in now if parts[selector] == now[selector]}
        return numbers if len(numbers) == len(now) else None

    def layouts_of(self, numbers: Mapping[str, float]) -> Layouts:
        known = {number: self._by_selector(each) for number, each in self.update.layouts.items()}
        parts = (known.get(numbers[selector], list(known.values())[-1])[selector] for selector in self.update.selectors)
        return {key: layout for part in parts for key, layout in part.items()}


class OptimizerBinding:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._names: dict[int, str] = {}
        self._counters: set[str] = set()
        self._refusal = ""
        self._version = 0
        self._sent: dict[str, Any] = {}
        self._bound: dict[tuple[str, Any], Tensor] = {}  # what the plans' states stand for, by name and type
        self._tensors_bound: BoundUpdate | None = None  # for which those are known to be the optimiser's
        self._filled: set[str] = set()  # the names of those that the optimiser has had
        self._shared: _Reading | None = None
        self._own: _Reading | None = None
        self.tables: Tables  # from the first `refresh` on
        self.layouts: Layouts = {}
        self.values: dict[str, Any] = {}

    def parameters(self) -> tuple[Any, ...]:
        return parameters_of(self.optimizer)

    def rates(self) -> list[Any]:
        return [group.get("lr") for group in self.optimizer.param_groups]

    def trace(
        self, parameters: Mapping[str, Any], with_gradients: set[str], conditional: bool, refusal: str = ""
    ) -> BoundUpdate:
        """With a `refusal`, or if the step cannot be traced, the update only stores the gradients."""
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._refusal = self._refusal or refusal
        tables = Tables(self.optimizer, self._names, self._counters)
        if not self._refusal:
            try:
                update = trace_update(tables, self._names, with_gradients, self._counters, conditional)
            except Untraceable as error:
                self._refusal = str(error)
        if self._refusal:
            update = storing_gradients(tables, with_gradients, self._refusal, conditional)
        self._shared = self._own = None
        self.refresh()
        return BoundUpdate(update, tables)

    def storing_gradients(self, bound: BoundUpdate, refusal: str) -> BoundUpdate:
        update = storing_gradients(self.tables, bound.update.with_gradients, refusal, bound.update.conditional)
        return BoundUpdate(update, self.tables)

    def refresh(self) -> None:
        """Reads what has changed in the optimiser."""
        shared, own = self._shared, self._own
        if shared is None or not shared.holds():
            earlier = self.tables.states if shared else {}
            tables = self.tables = Tables(self.optimizer, self._names, self._counters)
            holders = (
                [vars(each) for each in tables.optimizers]
                + [each.defaults for each in tables.optimizers]
                + tables.groups
            )
            lists = [each.param_groups for each in tables.optimizers] + [group["params"] for group in tables.groups]
            states = [state.values() for state in tables.states.values()]
            self._shared = _Reading(
                tables, tables.shared(), [*(holder.values() for holder in holders), *lists, *states]
            )
            self._members = [list(map(id, group["params"])) for group in tables.groups]
            if list(map(id, earlier.values())) != list(map(id, tables.states.values())):
                own = None
        if own is None or not own.holds():
            self._own = _Reading(
                self.tables, self.tables.of_parameters(), [state.values() for state in self.tables.states.values()]
            )
        if self._shared is shared and self._own is own:
            return
        assert self._shared is not None and self._own is not None
        if shared is None or self._own is not own or self._shared.layouts != shared.layouts:
            self.layouts, self._version = self._shared.layouts | self._own.layouts, self._version + 1
            self.values = self._shared.values | self._own.values
        if self._own is not own or any(isinstance(x, Tensor) for x in self._shared.values.values()):
            self._tensors_bound = None
        self.values.update(self._shared.values)

    def obstacle(self, bound: BoundUpdate) -> str | None:
        """Why the update is not the optimiser's now, if it is not."""
        if bound.members != self._members:
            return "the optimizer has other parameters"
        if bound.update.refusal or self._refusal:
            return None if bound.update.refusal else "the optimizer can no longer be traced"
        if bound.version != self._version:
            bound.layout, bound.version = bound.numbers_of(self.layouts), self._version
        if bound.layout is None:
            return "the optimizer's settings or the form of its state have changed"
        values = [self.values[name] for _, _, names in bound.guards for name in names]
        if values != bound.guarded_values:
            for condition, side, names in bound.guards:
                if bool(evaluate(condition, self.values)) != side:
                    return f"the optimizer takes another side of a branch on '{names[0]}'"
            bound.guarded_values = values
        return next((change.text for change in bound.assumptions.changes()), None)

    def tensors(self, bound: BoundUpdate, store: StateStore) -> tuple[dict[str, Tensor], set[str]]:
        """What the update's states stand for, and the names of those that the optimiser does not have yet."""
        tensors = {}
        for name, slot in bound.tensors.items():
            earlier, now = self._bound.get((name, slot.type)), self.values.get(name)
            if now is None:
                now = earlier if earlier is not None and name not in self._filled else self._blank(slot, bound)
            if earlier is not None and now is not earlier and store.has(earlier) and not store.replace(earlier, now):
                store.forget(earlier)
            tensors[name] = self._bound[name, slot.type] = now
        blank = tensors.keys() - self.values.keys()
        self._filled = (self._filled | tensors.keys()) - blank
        return tensors, blank

    def stored(self, bound: BoundUpdate, store: StateStore) -> dict[str, Tensor]:
        """For each of the update's states that `tensors` would find in the store, the tensor that it stands for now."""
        return {
            name: tensor
            for name, slot in bound.tensors.items()
            for tensor in (self._bound.get((name, slot.type)), self.values.get(name))
            if tensor is not None and store.has(tensor)
        }

    def _blank(self, slot: Slot, bound: BoundUpdate) -> Tensor:
        with torch.inference_mode(False):
            return torch.empty(slot.type.shape, dtype=slot.type.dtype, device=bound.update.devices[slot.name])

    def bind(self, bound: BoundUpdate, store: StateStore) -> None:
        """Has the plans follow tensors that were replaced, as by `load_state_dict`."""
        if self._tensors_bound is not bound:
            self.tensors(bound, store)
            self._tensors_bound = bound

    def numbers_to_send(self, bound: BoundUpdate) -> dict[str, float]:
        if bound.update.refusal:
            return {}
        values, sent = self.values, self._sent
        numbers = {name: values[name] for name in bound.numbers if name in values and sent.get(name) != values[name]}
        numbers |= {name: number for name, number in (bound.layout or {}).items() if sent.get(name) != number}
        sent.update(numbers)
        return {name: float(number) for name, number in numbers.items()}

    def forget_sent(self) -> None:
        self._sent.clear()

    def take_back(self, bound: BoundUpdate, plan: Plan, store: StateStore, restored: bool = False) -> None:
        """After a step, or once the plan's states have been `restored`."""
        update = bound.update
        # A scheduler warns if it finds no step before its own.
        vars(self.optimizer).setdefault("_opt_called", True)
        if not (restored or bound.counters or not (bound.layout and update.lasting.issuperset(bound.layout.values()))):
            return
        names = [*update.selectors, *bound.counters]
        numbers = dict(zip(names, store.client.read_numbers(plan, names), strict=True))
        self._sent.update(numbers)
        layouts = bound.layouts_of(numbers)

        def value(slot: Slot) -> Any:
            if slot.name in numbers:
                return slot.kind(numbers[slot.name])
            return self._bound[slot.name, slot.type] if slot.name in bound.tensors else self.values[slot.name]

        # Their order becomes that of the next plan's states, on which the processes of a job must agree.
        for key in [key for key in layouts | self.layouts if key not in update.untouched]:
            layout = layouts.get(key)
            if layout is None:
                self.tables.write(key, {})
            elif layout != self.layouts.get(key) or not numbers.keys().isdisjoint(slots_of({key: layout})):
                self.tables.write(key, built(layout, value))
        self._filled |= slots_of(layouts).keys()

    def give_gradients(self, bound: BoundUpdate, plan: Plan, store: StateStore) -> None:
        """For an optimiser that steps in PyTorch."""
        names = [name for name in bound.update.parameters if name in bound.update.with_gradients]
        if bound.update.conditional:
            names = list(itertools.compress(names, store.client.read(plan, list(map(reached_name, names)))))
        gradients = dict(zip(names, store.client.read(plan, [gradient_name(name) for name in names]), strict=True))
        store.sync()
        for name, parameter in bound.update.parameters.items():
            parameter.grad = gradients[name].to(parameter.device) if name in gradients else None

    def step_in_pytorch(self, closure: Callable[[], Any] | None = None, skip: bool = False) -> None:
        try:
            if not skip:
                self.optimizer.step(closure) if closure else self.optimizer.step()
        finally:
            for parameter in self.parameters():
                parameter.grad = None
