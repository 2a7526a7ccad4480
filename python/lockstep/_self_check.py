"""The net under tracing: refuses a graph that does not do what the model does."""

import warnings

from lockstep._branches import needed_guards
from lockstep._carried_state import REMEDY
from lockstep._comparison import Finding
from lockstep._errors import ExportError
from lockstep._failures import place_of
from lockstep._samples import Values, example_sizes, other_sizes, sample, small_sizes
from lockstep._side_by_side import EagerFailure, OtherSide, Outcome, side_by_side
from lockstep._size_guards import Guard
from lockstep._trace import Trace

_OFF = "self_check=False skips this comparison"


class Mismatch(ExportError):
    def __init__(self, trace: Trace, step: int, finding: Finding) -> None:
        self.step, self.finding = step, finding
        where = f"module '{finding.module}'" if finding.module else "the model"
        changed = [change.name for change in trace.assignments.unsettled]
        cause = (
            f"forward changes '{changed[0]}', which a plan would freeze; {REMEDY}"
            if changed
            else f"look there for Python that depends on tracing, on a tensor's memory or on earlier calls; {_OFF}"
        )
        super().__init__(
            f"the traced graph is not the model: in step {step} of the self-check, the {finding.what} of {where} "
            f"is off by {finding.error:.1e} of its norm\nnote: {cause}"
        )


def _said(error: BaseException) -> str:
    return f"{type(error).__name__}: " + " ".join(str(error).split())[:400]


def _steps(trace: Trace, sizes: dict[str, int], values: Values, backward: bool) -> Outcome:
    shapes = [sizes, sizes]
    if trace.assignments.unsettled:
        shapes.append(other_sizes(trace, sizes))  # A cache may hold only for the first size that it met.
    batches = [sample(trace, shape, values, step) for step, shape in enumerate(shapes)]
    try:
        return side_by_side(trace, batches, backward)
    except EagerFailure as failure:
        if len(batches) == 2 or failure.backward:
            raise
        return side_by_side(trace, batches[:2], backward)


def _first_usable(trace: Trace, backward: bool) -> tuple[Outcome, dict[str, int], Values] | None:
    """The outcome on the first kind of batch that the model itself can take."""
    small, whole = small_sizes(trace), example_sizes(trace)
    kinds = [(small, values) for values in Values]
    if whole != small:
        kinds[1:1] = [(whole, Values.VARIED), (whole, Values.GIVEN)]
    failures: list[EagerFailure] = []
    not_finite = []
    for sizes, values in kinds:
        try:
            outcome = _steps(trace, sizes, values, backward)
        except EagerFailure as failure:
            failures.append(failure)
            continue
        except OtherSide:
            continue
        except Exception as error:
            raise ExportError(f"the model runs, but its traced graph does not: {_said(error)}; {_OFF}") from error
        if outcome.finite:
            return outcome, sizes, values
        not_finite.append((outcome, sizes, values))
    if not_finite:
        return not_finite[0]
    if not failures:
        return None
    cause = next((failure for failure in failures if failure.backward), failures[0])
    assert cause.__cause__ is not None
    place, said = place_of(cause.__cause__), _said(cause.__cause__)
    if cause.backward:
        raise ExportError(f"{place}PyTorch itself cannot train this model: {said}") from cause.__cause__
    if trace.branches:
        return None  # The samples were not meant for the sides that it was made to take.
    warnings.warn(f"{place}the self-check was skipped, since the model rejects the example: {said}", stacklevel=2)
    return None


def self_check(trace: Trace, backward: bool) -> tuple[Guard, ...] | None:
    """Returns the guards that are needed, or None if no batch could be made that the model takes."""
    usable = _first_usable(trace, backward)
    if usable is None:
        return None
    outcome, sizes, values = usable
    for change in outcome.still_changing:
        raise ExportError(f"forward changes '{change.name}' at every call, and a plan would freeze it; {REMEDY}")
    if outcome.difference:
        raise Mismatch(trace, outcome.step, outcome.difference)
    return needed_guards(trace, sizes, values, backward)
