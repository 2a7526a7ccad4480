"""A loaded plan, and the batches, the model and the optimiser that it is right for."""

import dataclasses
import enum
from typing import Any

import torch

from lockstep._assumptions import Assumptions
from lockstep._batches import tensors_of
from lockstep._feed import Feed, Rows
from lockstep._interface import Interface
from lockstep._native import Client, Plan
from lockstep._optim.binding import BoundUpdate
from lockstep._request import Autocast
from lockstep._size_guards import Guard, SizeRules
from lockstep._trace import Trace
from lockstep._trees import Place
from lockstep._value_guards import Branch
from lockstep._variables import Variable

_MOST_VERDICTS = 4096


class Fit(enum.Enum):
    """How a graph stands to the tensors of a step."""

    YES = enum.auto()
    # Another graph might be better. If there can be none, this one converts the batch, or says what is wrong with it.
    DOUBTFUL = enum.auto()
    OTHER_SIDE = enum.auto()  # of a branch on a size
    NO = enum.auto()


@dataclasses.dataclass(frozen=True)
class Purpose:
    evaluating: bool = False
    accumulating: bool = False
    autocast: Autocast = ()
    averaged: tuple[str, ...] = ()  # in evaluation, the weights whose averages take their place


def broken_guards(sizes: SizeRules, rows: Rows, feed: Feed) -> list[Guard] | None:
    """None if the shapes do not fit at all."""
    found = [sizes.sizes_of(shapes) for shapes in feed.as_wholes(rows)]
    return None if None in found else [guard for each in found for guard in sizes.broken(each or {})]


def _kinds(leaves: dict[Place, Any]) -> dict[Place, tuple[bool, bool]]:
    return {place: (x.is_floating_point(), x.dtype == torch.bool) for place, x in tensors_of(leaves).items()}


class Graph:
    """It keeps nothing of the trace that shares the model's memory."""

    def __init__(
        self,
        traced: Trace,
        purpose: Purpose,
        ragged: set[tuple[Place, int]],
        plans: list[Plan],
        update: BoundUpdate | None,
        epoch: int,
    ) -> None:
        self.purpose, self.update, self.epoch = purpose, update, epoch
        *self.rounds, self.plan = plans
        self.interface: Interface = traced.interface
        self.rows: Rows = traced.request.rows
        self.branches: tuple[Branch, ...] = traced.branches
        self.variables: list[Variable] = list(traced.variables)
        self.assumptions = Assumptions(traced)
        self.general = not traced.request.specialise
        self.sizes = traced.sizes
        self._ragged, self._kinds = ragged, _kinds(traced.forward.leaves(traced.example))
        self.verdicts: dict[object, Fit] = {}

    def takes_leaves(self, feed: Feed) -> bool:
        """Whether the batches have the example's form, and its values where they are no tensors."""
        return all(self.interface.changed(leaves) == [] for leaves in feed.leaves) and all(
            x.holds(x.read(feed.leaves[0])) for x in self.variables
        )

    def fit(self, feed: Feed, client: Client) -> Fit:
        """For a feed whose leaves it takes."""
        if (verdict := self.verdicts.get(feed.key)) is None:
            if len(self.verdicts) == _MOST_VERDICTS:
                self.verdicts.clear()
            verdict = self.verdicts[feed.key] = self._fit(feed, client)
        return verdict

    def _fit(self, feed: Feed, client: Client) -> Fit:
        if any(len(shape) != len(feed.parts[0][place]) for place, shape in self.sizes.shapes.items()):
            return Fit.NO
        counts = [{part[place][axis] for place, axis in self.rows.items() if axis is not None} for part in feed.parts]
        broken = broken_guards(self.sizes, self.rows, feed)
        if broken is None or any(len(count) > 1 for count in counts) or not feed.ragged(self.rows) <= self._ragged:
            return Fit.NO
        if any(guard.origin != "op" for guard in broken) or (broken and not self.general):
            return Fit.OTHER_SIDE
        if _kinds(feed.leaves[0]) != self._kinds:
            return Fit.DOUBTFUL
        # The compiler may have waived what PyTorch's ops asked for.
        admitted = not broken or len(feed.parts) > 1 or client.admits(self.plan, self.interface.tensors(feed.leaves[0]))
        return Fit.YES if admitted else Fit.DOUBTFUL
