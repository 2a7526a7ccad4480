"""Writes traces as a torch.export archive, with an entry of our own for what that format does not record.

compiler/import/exported_program.cc reads the entry.
"""

import collections
import copy
import io
import json
import os
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from lockstep._aliases import bytes_of, memory_of
from lockstep._errors import Error, ExportError
from lockstep._meta import first_on_meta
from lockstep._optim.serialize import tensor_meta
from lockstep._trace import Trace

_ENTRY = "lockstep.json"

SerializedUpdate: TypeAlias = tuple[dict[str, Any], Mapping[str, Tensor]]


def _annotations(trace: Trace) -> dict[str, Any]:
    return {
        "batch_axes": {trace.interface.inputs[place]: axis for place, axis in trace.request.rows.items() if axis != 0},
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


def _hollowed(program: torch.export.ExportedProgram, names: Collection[str]) -> torch.export.ExportedProgram:
    """With a single element in place of each of these tensors."""

    def stand_in(name: str, value: Any) -> Any:
        return (
            value
            if name not in names
            else nn.Parameter(torch.empty(1))
            if isinstance(value, nn.Parameter)
            else torch.empty(1)
        )

    hollow = copy.copy(program)
    hollow._state_dict = {name: stand_in(name, value) for name, value in program.state_dict.items()}
    hollow._constants = {name: stand_in(name, value) for name, value in program.constants.items()}
    return hollow


def _graph_alone(program: torch.export.ExportedProgram) -> Any:
    """Its JSON, written without copying the weights."""
    file = io.BytesIO()
    torch.export.save(_hollowed(program, {*program.state_dict, *program.constants}), file)
    with zipfile.ZipFile(file) as archive:
        return json.loads(archive.read(next(name for name in archive.namelist() if "/models/" in name)))


def _program_of(trace: Trace) -> torch.export.ExportedProgram:
    """The parameters that the optimiser leaves out are frozen in it."""
    for spec in trace.program.call_spec:
        _name_tuples(spec)
    program, trained = copy.copy(trace.program), set(map(id, trace.trained().values()))
    frozen = {
        id(x): nn.Parameter(x.detach(), False)
        for x in trace.parameters.values()
        if x.requires_grad and id(x) not in trained
    }
    program._state_dict = {name: frozen.get(id(trace.tensors.get(name)), x) for name, x in program.state_dict.items()}
    return program


def _entry(trace: Trace, update: SerializedUpdate | None) -> dict[str, Any]:
    """A release that reads only version 1 would leave the update out."""
    return (
        {"version": 2, "update": update[0], **_annotations(trace)} if update else {"version": 1, **_annotations(trace)}
    )


def _entries(
    program: torch.export.ExportedProgram, entry: Mapping[str, Any], hollow: Mapping[str, Tensor]
) -> dict[str, bytes]:
    """Those of an archive that describes the `hollow` tensors, and which of them share memory, without their values."""
    file = io.BytesIO()
    torch.export.save(_hollowed(program, hollow), file, extra_files={_ENTRY: json.dumps(entry)})
    with zipfile.ZipFile(file) as archive:
        entries = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    memories: dict[int, str] = {}
    for name in [name for name in entries if name.endswith("_config.json")]:
        config = json.loads(entries[name])
        for key, payload in config["config"].items():
            if (x := hollow.get(key)) is not None:
                entries.pop(f"{name.rpartition('/')[0]}/{payload['path_name']}", None)
                memory = memory_of(x) or x.untyped_storage()._cdata
                payload["path_name"] = memories.setdefault(memory, f"hollow_{len(memories)}")
                payload["tensor_meta"] = tensor_meta(
                    x.shape, x.stride(), x.dtype, int(x.storage_offset()), x.requires_grad
                ) | {"device": {"type": "meta", "index": None}}
        entries[name] = json.dumps(config).encode()
    return entries


def write_entries(entries: Mapping[str, bytes], path: Path) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, contents in entries.items():
            archive.writestr(f"model/{name}", contents)


def _save(trace: Trace, evaluation: Trace | str | None, update: SerializedUpdate | None, path: Path) -> None:
    program, entry = _program_of(trace), _entry(trace, update)
    if isinstance(evaluation, Trace):
        program._constants = evaluation.program.constants | program.constants
        entry["evaluation"] = {"program": _graph_alone(_program_of(evaluation)), **_annotations(evaluation)}
    elif evaluation is not None:
        entry["evaluation_refusal"] = evaluation
    if first_on_meta(program.state_dict):
        # A plan has all its first weights or none.
        hollow = {name: x for name, x in program.state_dict.items() if x.is_meta or memory_of(x)}
        write_entries(_entries(program, entry, hollow), path)
    else:
        with io.FileIO(path, "w") as raw, io.BufferedWriter(raw) as file:
            torch.export.save(program, file, extra_files={_ENTRY: json.dumps(entry)})
    if update and update[1]:
        with zipfile.ZipFile(path, "a") as archive:
            root = archive.namelist()[0].partition("/")[0]
            for name, tensor in update[1].items():
                archive.writestr(f"{root}/{name}", bytes_of(tensor))


class Variant(NamedTuple):
    """What a trainer asks of a plan beyond the graph and the recipe."""

    keeps_outputs: bool = False
    averaged: tuple[str, ...] = ()  # weights that have an average, though this graph may not change them
    round: int | None = None  # of a step over several batches


def hollow_archive(trace: Trace, update: SerializedUpdate | None, variant: Variant) -> dict[str, bytes]:
    """The entries of an archive that only describes the model's tensors, which the runtime gets in memory."""
    program = _program_of(trace)
    stored = program.state_dict | program.constants
    hollow = {
        name: x for name, x in stored.items() if name not in trace.private and isinstance(x, Tensor) and memory_of(x)
    }
    hollow |= {name: x for name, x in program.state_dict.items() if memory_of(x)}
    entry = _entry(trace, update) | {"trainer": variant._asdict()}
    if not trace.evaluating:
        entry["evaluation_refusal"] = "a trainer's plan has one graph; write an archive with lockstep.export"
    try:
        return _entries(program, entry, hollow)
    except Exception as error:
        raise ExportError(f"the traced model cannot be saved: {error}") from error


def write(trace: Trace, evaluation: Trace | str | None, update: SerializedUpdate | None, path: Path) -> None:
    """The file appears whole or not at all.

    `evaluation` is the graph after `model.eval()`, or why there is none, or None if `trace` serves for it too.
    """
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        _save(trace, evaluation, update, draft)
        draft.replace(path)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from error
    except Exception as error:
        raise ExportError(f"the traced model cannot be saved: {error}") from error
    finally:
        draft.unlink(missing_ok=True)
