"""Python numbers that change from step to step, and so are states of a plan rather than constants in it."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep._containers import Container, is_number
from lockstep._trees import Place


def is_whole(number: Any) -> bool:
    return isinstance(number, int | np.integer)


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    """An entry of one of the model's containers, or without a container the batch's leaf at the place `key`."""

    name: str  # of its state
    container: Container | None
    key: Hashable
    whole: bool

    @property
    def entry(self) -> tuple[int, Hashable]:
        return entry_of(self.container, self.key)

    def read(self, leaves: dict[Place, Any]) -> Any:
        return self.container.get(self.key) if self.container else leaves.get(self.key)  # type: ignore[call-overload]

    def holds(self, value: Any) -> bool:
        """A float64 holds integers exactly up to this size."""
        return is_number(value) and (not self.whole or (is_whole(value) and abs(value) <= 2**53))

    def symbol(self, state: Tensor) -> Any:
        """While tracing, the number that its state holds."""
        return (state.long() if self.whole else state).item()


def entry_of(container: Container | None, key: Hashable) -> tuple[int, Hashable]:
    """The same in every trace."""
    return id(container and container.owner), key


def with_variable(
    variables: Iterable[Variable], container: Container | None, key: Any, value: Any
) -> tuple[Variable, ...]:
    """One that has held a float stays a float."""
    others = {variable.entry: variable for variable in variables}
    if earlier := others.pop(entry_of(container, key), None):
        return *others.values(), dataclasses.replace(earlier, whole=earlier.whole and is_whole(value))
    name = "number." + (container.name_of(key) if container else ".".join(("batch", *key)))
    while any(name == variable.name for variable in others.values()):
        name += "_"
    return *others.values(), Variable(name, container, key, is_whole(value))


def as_state(number: Any) -> Tensor:
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu")


@contextlib.contextmanager
def substituted(variable: Variable, symbol: Any) -> Iterator[None]:
    assert variable.container is not None
    number = variable.container.get(variable.key)
    variable.container.put(variable.key, symbol)
    try:
        yield
    finally:
        variable.container.put(variable.key, number)
