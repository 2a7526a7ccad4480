"""Writes traces as a torch.export archive, with an entry of our own for what that format does not record.

compiler/import/exported_program.cc reads the entry.
"""

import collections
import copy
import io
import json
import os
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from lockstep._errors import Error, ExportError
from lockstep._trace import Trace

_ENTRY = "lockstep.json"
_VERSION = 1


def _annotations(trace: Trace) -> dict[str, Any]:
    return {
        "batch_axes": {trace.interface.inputs[place]: axis for place, axis in trace.batch_axes.items()},
        "guards": [
            {"condition": guard.condition, "file": guard.file, "line": guard.line, "branch": guard.origin != "op"}
            for guard in trace.sizes.guards
        ],
    }


def _name_tuples(spec: pytree.TreeSpec | None) -> None:
    """PyTorch saves only the named tuples that it has been told of."""
    if spec is None:
        return
    if spec.type is collections.namedtuple and spec.context not in pytree.SUPPORTED_SERIALIZED_TYPES:
        name = f"{spec.context.__module__}.{spec.context.__qualname__}"
        pytree._register_namedtuple(spec.context, serialized_type_name=name)
    for child in spec.children():
        _name_tuples(child)


def _graph_alone(program: torch.export.ExportedProgram) -> Any:
    """Its JSON, written without copying the weights."""
    hollow = copy.copy(program)
    hollow._state_dict = {
        name: nn.Parameter(torch.empty(1)) if isinstance(value, nn.Parameter) else torch.empty(1)
        for name, value in program.state_dict.items()
    }
    hollow._constants = {name: torch.empty(1) for name in program.constants}
    file = io.BytesIO()
    torch.export.save(hollow, file)
    with zipfile.ZipFile(file) as archive:
        return json.loads(archive.read(next(name for name in archive.namelist() if "/models/" in name)))


def _save(trace: Trace, evaluation: Trace | str | None, file: io.BufferedWriter) -> None:
    for graph in (trace, evaluation) if isinstance(evaluation, Trace) else (trace,):
        for spec in graph.program.call_spec:
            _name_tuples(spec)
    program, entry = copy.copy(trace.program), {"version": _VERSION, **_annotations(trace)}
    if isinstance(evaluation, Trace):
        program._constants = evaluation.program.constants | program.constants
        entry["evaluation"] = {"program": _graph_alone(evaluation.program), **_annotations(evaluation)}
    elif evaluation is not None:
        entry["evaluation_refusal"] = evaluation
    torch.export.save(program, file, extra_files={_ENTRY: json.dumps(entry)})


def write(trace: Trace, evaluation: Trace | str | None, path: Path) -> None:
    """The file appears whole or not at all.

    `evaluation` is the graph after `model.eval()`, or why there is none, or None if `trace` serves for it too.
    """
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        with io.FileIO(draft, "w") as raw, io.BufferedWriter(raw) as file:
            _save(trace, evaluation, file)
        draft.replace(path)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from error
    except Exception as error:
        raise ExportError(f"the traced model cannot be saved: {error}") from error
    finally:
        draft.unlink(missing_ok=True)
