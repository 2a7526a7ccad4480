"""Holds a trace against the model, and remembers the verdict beside the cached plans."""

import dataclasses
import hashlib
import json
from pathlib import Path

import torch

from lockstep import _cache
from lockstep._aliases import layout_of
from lockstep._carried_state import REMEDY
from lockstep._errors import ExportError
from lockstep._self_check import self_check
from lockstep._size_guards import Guard
from lockstep._trace import TRACING, Trace


def _verdict_file(trace: Trace, backward: bool) -> Path:
    """By the graph, and by what else of the model the comparison rests on."""
    digest = hashlib.sha256(_cache.package_identity() + trace.state.digest())
    memories: dict[int, int] = {}
    layouts = {name: (layout_of(x), x.requires_grad) for name, x in trace.tensors.items()}
    for part in (
        [str(module.graph) for module in trace.program.graph_module.modules()],
        [
            (name, memories.setdefault(memory, len(memories)), rest, grad)
            for name, ((memory, *rest), grad) in layouts.items()
        ],
        [trace.sizes, trace.evaluating, trace.request.autocast, backward, torch.__version__],
    ):
        digest.update(repr(part).encode())
    return _cache.folder() / f"{digest.hexdigest()[:32]}.checked"


def _remembered(trace: Trace, backward: bool) -> tuple[Guard, ...] | None:
    file = _verdict_file(trace, backward)
    try:
        known = tuple(Guard(*fields) for fields in json.loads(file.read_bytes()))
        file.touch()
        return known
    except (OSError, ValueError, TypeError):
        guards = self_check(trace, backward)
    if guards is not None:
        _cache.store(file, json.dumps([[x.condition, x.file, x.line, x.origin] for x in guards]))
    return guards


def checked(trace: Trace, check: bool, backward: bool = True, remember: bool = False) -> Trace:
    """The trace, less the guards that make no difference. It raises if the graph is not the model."""
    unsettled = trace.assignments.unsettled
    guards = None
    if check:
        with TRACING:
            guards = (_remembered if remember and not unsettled else self_check)(trace, backward)
    # The trace of an evaluation includes the call of model.eval().
    doubtful = [change for change in unsettled if not (trace.evaluating and change.key == "training")]
    if guards is None and doubtful:
        raise ExportError(
            f"forward changes '{doubtful[0].name}', which a plan would freeze, and without the self-check nothing "
            f"shows that to be harmless; if it is a cache, call the model once before; otherwise {REMEDY}"
        )
    if guards is None:
        return trace
    return dataclasses.replace(trace, sizes=dataclasses.replace(trace.sizes, guards=guards))


def expect_evaluable(lost: set[str], evaluation: Trace) -> None:
    """Evaluation must not read what training assigns and a plan does not keep."""
    read = {container.name_of(key) for container, key in evaluation.state.reads()}
    for name in sorted((lost - evaluation.assignments.lost()) & read):
        raise ExportError(f"evaluation reads '{name}', which training assigns and a plan cannot keep; {REMEDY}")
