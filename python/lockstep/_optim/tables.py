"""Where an optimiser keeps what it knows: its groups, its attributes, and a dict for each parameter.

Each is a *table*. A table's *layout* is its form without the values of its tensors and numbers, which are *slots*. A
slot's name is that of a state in the plan.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.optim import Optimizer

from lockstep._containers import is_number, is_value
from lockstep._optim.graph import NUMBER, Type
from lockstep._optim.symbols import type_of
from lockstep._variables import is_whole

# Those of torch.optim.Optimizer and of the schedulers, which say nothing about an update.
_OTHER_ATTRIBUTES = {"state", "param_groups", "defaults", "step", "_opt_called", "_warned_capturable_if_run_uncaptured"}


class Key(NamedTuple):
    prefix: str
    parameter: str = ""  # for a parameter's own table

    def slot(self, path: str) -> str:
        return f"optimizer.{self.prefix}{path}{self.parameter and '.'}{self.parameter}"


class Slot(NamedTuple):
    name: str
    kind: type  # Tensor, float or int
    type: Type


@dataclasses.dataclass(frozen=True)
class Constant:
    """Any other leaf. An object stands for itself, and a plain value for its equals."""

    name: str
    identity: Any
    value: Any = dataclasses.field(compare=False, repr=False)


class Nest(NamedTuple):
    kind: type  # dict, list or tuple
    keys: tuple[Constant, ...]
    items: tuple["Layout", ...]


Layout: TypeAlias = Slot | Constant | Nest
Layouts: TypeAlias = dict[Key, Nest]  # without the tables that are empty


def leaves_of(layout: Layout) -> Iterator[Slot | Constant]:
    if isinstance(layout, Nest):
        for item in layout.items:
            yield from leaves_of(item)
    else:
        yield layout


def slots_of(layouts: Layouts) -> dict[str, Slot]:
    return {x.name: x for layout in layouts.values() for x in leaves_of(layout) if isinstance(x, Slot)}


def built(layout: Layout, value: Callable[[Slot], Any]) -> Any:
    if isinstance(layout, Nest):
        items = [built(item, value) for item in layout.items]
        return (
            dict(zip((key.value for key in layout.keys), items, strict=True))
            if layout.kind is dict
            else layout.kind(items)
        )
    return value(layout) if isinstance(layout, Slot) else layout.value


def optimizers_in(optimizer: Optimizer) -> list[Optimizer]:
    """It and those that it wraps, as Lookahead does."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            held = value if isinstance(value, list | tuple) else [value]
            found += [x for x in held if isinstance(x, Optimizer) and all(x is not other for other in found)]
    return found


def parameters_of(optimizer: Optimizer) -> tuple[Any, ...]:
    groups = (group for each in optimizers_in(optimizer) for group in each.param_groups)
    return tuple({id(parameter): parameter for group in groups for parameter in group["params"]}.values())


class Tables:
    """Of an optimiser as it is now. `names` has each parameter's, by its identity.

    An integer is a constant, as a count of iterations must be, unless its name is among the `counters`.
    """

    def __init__(self, optimizer: Optimizer, names: Mapping[int, str], counters: Container[str]) -> None:
        self._names, self._counters = names, counters
        self.optimizers = optimizers_in(optimizer)
        self.parameters = {names[id(x)]: x for x in parameters_of(optimizer) if id(x) in names}
        self.groups = list({id(group): group for each in self.optimizers for group in each.param_groups}.values())
        # Each with the dict that holds it, and the test for those of that dict's keys that are its own.
        self._shared: dict[Key, tuple[dict[Any, Any], Callable[[Any], bool]]] = {}
        self.states: dict[str, Any] = {}  # by prefix
        for number, group in enumerate(self.groups):
            self._shared[Key(f"group{number}.")] = group, lambda key: key not in ("params", "param_names")
        for number, each in enumerate(self.optimizers):
            prefix = f"inner{number}." if number else ""
            self._shared[Key(f"{prefix}attributes.")] = (
                vars(each),
                lambda key: key not in _OTHER_ATTRIBUTES and not key.endswith("_hooks"),
            )
            if all(each.defaults is not holder for holder, _ in self._shared.values()):
                self._shared[Key(f"{prefix}defaults.")] = each.defaults, lambda key: True
            if all(each.state is not state for state in self.states.values()):
                self.states[prefix] = each.state
                self._shared[Key(f"{prefix}state.")] = each.state, lambda key: not isinstance(key, Tensor)

    def shared(self) -> dict[Key, dict[Any, Any]]:
        """The contents of the tables that are no parameter's own."""
        return {
            key: {name: x for name, x in holder.items() if is_own(name)}
            for key, (holder, is_own) in self._shared.items()
        }

    def of_parameters(self) -> dict[Key, dict[Any, Any]]:
        return {
            Key(prefix, self._names[id(parameter)]): table
            for prefix, state in self.states.items()
            for parameter, table in state.items()
            if id(parameter) in self._names
        }

    def write(self, key: Key, contents: dict[Any, Any]) -> None:
        """In place, since the user may hold a group."""
        holder, is_own = self._shared.get(key) or (
            self.states[key.prefix].setdefault(self.parameters[key.parameter], {}),
            lambda _: True,
        )
        for name in [name for name in holder if is_own(name) and name not in contents]:
            del holder[name]
        holder.update(contents)

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Inside it, the tables may be written at will once `clear_states` has set the real ones aside."""
        before = [(holder, dict(holder)) for holder, _ in self._shared.values()]
        try:
            yield
        finally:
            for holder, entries in before:
                holder.clear()
                holder.update(entries)

    def clear_states(self) -> None:
        for state in self.states.values():
            state.clear()

    def describe(
        self, contents: Mapping[Key, dict[Any, Any]], values: dict[str, Any], containers: list[Any] | None = None
    ) -> Layouts:
        """Puts the slots' values in `values`, and what could change in place in `containers`."""

        tensors: dict[int, Slot] = {}  # One tensor is one slot, as a rate that the groups share.

        def constant(name: str, thing: Any) -> Constant:
            return Constant(name, repr(thing) if is_value(thing) else id(thing), thing)

        def layout(key: Key, path: str, thing: Any) -> Any:
            if type(thing) in (dict, list, tuple):
                entries = thing if isinstance(thing, dict) else dict(enumerate(thing))
                if containers is not None:
                    containers.append(thing.values() if isinstance(thing, dict) else thing)
                steps = (f"{path}{path and '.'}{self._names.get(id(step), step)}" for step in entries)
                items = tuple(layout(key, step, item) for step, item in zip(steps, entries.values(), strict=True))
                return Nest(type(thing), tuple(constant("", step) for step in entries), items)
            name = key.slot(path)
            if isinstance(thing, Tensor) and id(thing) not in self._names and thing.layout == torch.strided:
                slot = tensors.setdefault(id(thing), Slot(name, Tensor, type_of(thing)))
            elif is_number(thing) and (path == "lr" or not is_whole(thing) or name in self._counters):
                slot = Slot(name, int if is_whole(thing) and path != "lr" else float, NUMBER)
            else:
                return constant(name, thing)
            values[slot.name] = thing
            return slot

        return {
            key: layout(key, "", table if type(table) is dict else dict(table))
            for key, table in contents.items()
            if table
        }
