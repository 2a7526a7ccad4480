"""Finds out which branches on sizes matter, by running the model and its graph where a size is 1 or 0.

A branch whose other side computes the same at such a size is no guard there. Libraries have many, such as a causal
mask that is left out for one token. The reverse is found too: a size of 1 at which the graph is wrong with no branch.
"""

import dataclasses
from collections.abc import Iterator

from lockstep._samples import Values, lowered, sample
from lockstep._side_by_side import EagerFailure, OtherSide, side_by_side
from lockstep._size_guards import Guard, value_of
from lockstep._trace import Trace


def _edges(trace: Trace, guard: Guard, base: dict[str, int]) -> Iterator[tuple[str, dict[str, int]]]:
    """Sizes that break the guard by making what it compares 1 or 0, each with the condition that says so."""
    trials = [sizes for symbol in guard.symbols for sizes in lowered(trace, base, symbol)]
    trials.append(base | {symbol: 1 for sizes in trials for symbol in base if sizes[symbol] != base[symbol]})
    # A remainder is 1 at sizes that have nothing else in common.
    for side in (side for side in guard.compared if "%" not in side):
        for edge in 1, 0:
            for sizes in trials:
                if value_of(side, sizes) == edge and not guard.holds(sizes):
                    yield f"{side} == {edge}", sizes
                    break


def needed_guards(trace: Trace, base: dict[str, int], values: Values, backward: bool) -> tuple[Guard, ...]:
    verdicts: dict[str, bool | None] = {}

    def agree(sizes: dict[str, int]) -> bool | None:
        """None if the model rejects these sizes."""
        try:
            return side_by_side(trace, [sample(trace, sizes, values, 0)], backward).difference is None
        except EagerFailure:
            return None
        except OtherSide:
            return False
        except Exception:  # The graph fails where the model does not.
            return False

    def widened(guard: Guard) -> Guard | None:
        """None if the guard is not needed at all."""
        conditions = [guard.condition]
        for condition, sizes in _edges(trace, guard, base) if guard.origin != "op" else ():
            if str(sizes) not in verdicts:
                verdicts[str(sizes)] = agree(sizes)
            # A squeeze that takes the batch axis by accident leaves no result to differ from.
            if verdicts[str(sizes)] or (verdicts[str(sizes)] is None and guard.origin == "assumed"):
                if condition.replace("==", "!=") == guard.condition:
                    return None
                conditions.append(condition)
        return dataclasses.replace(guard, condition=" or ".join(conditions))

    needed = [guard for guard in map(widened, trace.sizes.guards) if guard is not None]
    for symbol in sorted(base):
        assumed = Guard(f"{symbol} != 1", "", 0, "assumed", (symbol,), (symbol,))
        covered = all(
            any(guard.origin != "op" and not guard.holds(sizes) for guard in needed)
            for _, sizes in _edges(trace, assumed, base)
        )
        if not covered and widened(assumed) is not None:
            needed.append(assumed)
    return tuple(needed)
