"""What to do with the things that forward has assigned to: attributes, buffers, and entries of lists and dicts.

A tensor that replaces one of its shape and type becomes a write to that one, and so a state of the plan. What forward
overwrites before reading does not matter to the next step. The rest is unsettled: it is a harmless cache if the next
call changes nothing more and gives the same result, which only running the model can show.
"""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils import _pytree as pytree

from lockstep._containers import SYMBOLIC, same
from lockstep._errors import ExportError
from lockstep._python_state import Change, PythonState
from lockstep._tensor_mode import ModelTensors
from lockstep._variables import Variable, as_state, entry_of

REMEDY = "keep what must change in a buffer of a fixed shape, and return what is only for logging"


@dataclasses.dataclass
class Assignments:
    kept: list[Change] = dataclasses.field(default_factory=list)
    overwritten: list[Change] = dataclasses.field(default_factory=list)
    unsettled: list[Change] = dataclasses.field(default_factory=list)

    def lost(self) -> set[str]:
        """The names of those that a plan does not keep."""
        return {change.name for change in self.overwritten + self.unsettled}


def _obstacle(change: Change, holders: dict[int, list[object]], tensors: ModelTensors) -> str | None:
    """Why the new value cannot be stored in the old one's place."""
    old, new = change.old, change.new
    if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
        return "is added or removed"
    if isinstance(old, nn.Parameter) and (old.requires_grad or new.requires_grad):
        return "is replaced by another parameter, which an optimiser would not train"
    if old.dtype != new.dtype:
        return f"changes its type from {old.dtype} to {new.dtype}"
    if old.dim() != new.dim() or not statically_known_true(sym_eq(tuple(old.shape), tuple(new.shape))):
        return "changes its shape"
    if old.requires_grad or tensors.is_alias(old) or any(x is not new for x in holders[id(tensors.original(old))]):
        return "is replaced, but its tensor has another name too"
    return None


def _by_leaf(change: Change, tensors: ModelTensors) -> list[Change]:
    """A tuple, list or dict that replaces one of its form, as a recurrent layer's (h, c) does, counts item by item."""
    (olds, form), (news, new_form) = pytree.tree_flatten(change.old), pytree.tree_flatten(change.new)
    if form.is_leaf() or form != new_form:
        return [change]
    return [
        change._replace(old=old, new=new, leaf=place)
        for place, (old, new) in enumerate(zip(olds, news, strict=True))
        if not same(old, new, tensors.original)
    ]


def keep_assignments(
    state: PythonState, tensors: ModelTensors, weights: set[str], variables: Mapping[Variable, Tensor]
) -> Assignments:
    """Adds the writes to the graph that is being traced. `variables` has the state of each."""
    entries, numbers = [], {variable.entry: (variable, tensor) for variable, tensor in variables.items()}
    for change in state.changes(tensors.original):
        variable, tensor = numbers.get(entry_of(change.container, change.key), (None, None))
        if variable is None or tensor is None:
            entries.append(change)
        elif variable.holds(change.new) or isinstance(change.new, torch.SymInt if variable.whole else SYMBOLIC):
            with tensors:
                tensor.detach().copy_(as_state(change.new))
        else:
            raise ExportError(f"forward changes the type of the number '{change.name}'; {REMEDY}")
    changes = [part for change in entries for part in _by_leaf(change, tensors)]
    dropped = {id(change.old) for change in entries}
    # For each tensor that was replaced somewhere, what every place that held it holds now.
    holders: dict[int, list[object]] = {id(tensors.original(change.old)): [] for change in changes}
    for container in (container for container in state.containers if id(container.owner) not in dropped):
        now = container.entries()
        for key, old in container.before.items():
            if isinstance(old, Tensor):
                holders.get(id(tensors.original(old)), []).append(now.get(key))

    found = Assignments()
    for change in changes:
        obstacle = _obstacle(change, holders, tensors)
        if obstacle is None and (change.carried or not change.new.requires_grad):
            found.kept.append(change)
        elif change.name in weights:
            raise ExportError(f"'{change.name}' {obstacle} in forward, which a plan cannot follow; {REMEDY}")
        else:
            (found.unsettled if change.carried else found.overwritten).append(change)
    with tensors:
        # All are read before any is written, since they may have changed places.
        values = [change.new.detach().clone() for change in found.kept]
        for change, value in zip(found.kept, values, strict=True):
            change.old.detach().copy_(value)
    return found
