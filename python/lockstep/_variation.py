"""What a trainer has seen to vary from step to step, and so leaves open in its next graph."""

import collections
import dataclasses
from collections.abc import Hashable, Iterable, Mapping

from torch import Tensor

from lockstep._assumptions import Difference
from lockstep._axes import BatchAxes, Dynamic, batch_axes, listed_axes
from lockstep._batches import Leaves, by_place
from lockstep._containers import Attributes, Cell, Elements, Items, Slots, Variables, is_number, same
from lockstep._feed import Feed, Rows
from lockstep._trees import Place
from lockstep._variables import Variable, entry_of, with_variable

_HOLDING_NUMBERS = Attributes, Cell, Elements, Items, Slots, Variables


@dataclasses.dataclass(frozen=True)
class Variation:
    # What the user has said.
    dynamic: Dynamic
    given_rows: BatchAxes
    given_ragged: Dynamic

    shapes: Mapping[tuple[Place, int], tuple[int, ...]] = dataclasses.field(default_factory=dict)  # the first, by rank
    free: frozenset[tuple[Place, int, int]] = frozenset()  # each with the tensor's rank, and the axis
    ragged: frozenset[tuple[Place, int]] = frozenset()
    rowless: frozenset[Place] = frozenset()

    variables: tuple[Variable, ...] = ()
    unreadable: frozenset[Place] = frozenset()
    hidden: frozenset[str] = frozenset()
    needed: frozenset[Hashable] = frozenset()  # of those three kinds, what a graph must have built in

    def expect_named(self, leaves: Leaves) -> None:
        listed_axes(self.dynamic, leaves, "dynamic")
        listed_axes(self.given_ragged, leaves, "ragged")
        batch_axes(self.given_rows, leaves, "batch_axis")

    def rows(self, leaves: Leaves) -> Rows:
        return batch_axes(self.given_rows, leaves, None) | dict.fromkeys(self.rowless & leaves.keys())

    def free_axes(self, leaves: Leaves) -> dict[Place, frozenset[int]]:
        free = listed_axes(self.dynamic, leaves, None)
        seen = [
            (place, axis)
            for place, rank, axis in self.free
            if isinstance(leaves.get(place), Tensor) and leaves[place].dim() == rank
        ]
        for place, axis in *seen, *self.ragged_axes(leaves):
            free[place] = free.get(place, frozenset()) | {axis}
        return free

    def ragged_axes(self, leaves: Leaves, several: bool = False) -> set[tuple[Place, int]]:
        """Those that have been seen count only where there are `several` parts."""
        given = {(place, axis) for place, axes in listed_axes(self.given_ragged, leaves, None).items() for axis in axes}
        return given | {(place, axis) for place, axis in self.ragged if several and place in leaves}

    def with_shapes(self, feed: Feed) -> "Variation":
        """The tensors with the commonest number of rows are split among the devices. Any choice would be right."""
        leaves, rowless = feed.leaves[0], set(self.rowless)
        given = by_place(self.given_rows, leaves, None)
        extents = {
            place: tuple(part[place][axis] for part in feed.parts)
            for place, axis in self.rows(leaves).items()
            if axis is not None
        }
        if extents:
            counts = collections.Counter(
                extent for place, extent in extents.items() if place in given
            ) or collections.Counter(extents.values())
            rowless |= {
                place
                for place, extent in extents.items()
                if extent != counts.most_common(1)[0][0] and place not in given
            }
        shapes, free = dict(self.shapes), set(self.free)
        for part in feed.parts:
            for place, shape in part.items():
                first = shapes.setdefault((place, len(shape)), shape)
                free |= {(place, len(shape), axis) for axis in range(len(shape)) if shape[axis] != first[axis]}
        learnt = dataclasses.replace(self, shapes=shapes, free=frozenset(free), rowless=frozenset(rowless))
        return dataclasses.replace(learnt, ragged=self.ragged | feed.ragged(learnt.rows(leaves)))

    def with_values(
        self, differences: Iterable[Difference], constants: Mapping[Place, object], feed: Feed
    ) -> "Variation":
        """`constants` has the batch's leaves as an earlier graph has built them in."""
        variables, unreadable, hidden = self.variables, set(self.unreadable), set(self.hidden)
        for x in differences:
            if x.tensor and x.tensor not in self.needed:
                hidden.add(x.tensor)
            elif (
                is_number(x.old)
                and is_number(x.new)
                and isinstance(x.container, _HOLDING_NUMBERS)
                and entry_of(x.container, x.key) not in self.needed
            ):
                variables = with_variable(variables, x.container, x.key, x.old + x.new)
        for leaves in feed.leaves:
            for place, old in constants.items():
                new = leaves.get(place, old)
                if isinstance(new, Tensor) or same(old, new) or entry_of(None, place) in self.needed:
                    continue
                if is_number(old) and is_number(new):
                    variables = with_variable(variables, None, place, old + new)
                elif not any(x is None or isinstance(x, bool) or is_number(x) for x in (old, new)):
                    unreadable.add(place)
        for variable in variables:  # A whole number may have become a float.
            if is_number(value := variable.read(feed.leaves[0])) and not variable.holds(value):
                variables = with_variable(variables, variable.container, variable.key, float(value))
        return dataclasses.replace(
            self, variables=variables, unreadable=frozenset(unreadable), hidden=frozenset(hidden)
        )

    def without_values_since(self, earlier: "Variation") -> "Variation":
        """For a model that cannot do without them."""
        entries = {x.entry for x in self.variables if x not in earlier.variables} | {
            entry_of(None, x) for x in self.unreadable - earlier.unreadable
        }
        needed = self.needed | entries | (self.hidden - earlier.hidden)
        variables = tuple(x for x in self.variables if x.entry not in entries)
        return dataclasses.replace(
            self, variables=variables, unreadable=earlier.unreadable, hidden=earlier.hidden, needed=frozenset(needed)
        )
