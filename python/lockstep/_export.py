"""From a model and an example to a torch.export archive."""

import contextlib
import dataclasses
import functools
import inspect
import io
import operator
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from lockstep._batches import Arguments, Batch, Forward, Place, by_place, name_of
from lockstep._checkpoints import marking_checkpoints
from lockstep._errors import Error, ExportError
from lockstep._failures import explained
from lockstep._functions import carrying_backwards
from lockstep._honesty import losing_nothing
from lockstep._tracing import replaced

Dynamic: TypeAlias = Mapping[str, int | Sequence[int]]
BatchAxes: TypeAlias = Mapping[str, int | None]

# Tracing changes PyTorch's classes for a while.
_TRACING = threading.RLock()


@dataclasses.dataclass(frozen=True)
class Interface:
    """What goes into a traced model, and what comes out."""

    inputs: dict[Place, str]  # the archive's name for each tensor
    constants: dict[Place, Any]  # the other leaves, whose values the graph has built in
    outputs: list[Any]  # for each leaf, its rank, or a ConstantArgument if the plan does not make it
    out_spec: pytree.TreeSpec

    def accepts(self, leaves: Mapping[Place, Any]) -> bool:
        return self._complaint(leaves) is None

    def tensors(self, leaves: Mapping[Place, Any]) -> dict[str, Tensor]:
        if complaint := self._complaint(leaves):
            raise Error(complaint)
        return {name: leaves[place] for place, name in self.inputs.items()}

    def _complaint(self, leaves: Mapping[Place, Any]) -> str | None:
        if leaves.keys() != self.inputs.keys() | self.constants.keys():
            wanted = ", ".join(map(name_of, [*self.inputs, *self.constants]))
            return f"the batch has {', '.join(map(name_of, leaves))}, but the example had {wanted}"
        for place, leaf in leaves.items():
            if isinstance(leaf, Tensor) != (place in self.inputs):
                return f"'{name_of(place)}' must be a tensor in both the batch and the example, or in neither"
            if place in self.constants and leaf != self.constants[place]:
                return (
                    f"'{name_of(place)}' is {leaf!r}, but the plan was made for {self.constants[place]!r}; "
                    "pass what changes as a tensor"
                )
        return None

    def rebuild(self, tensors: Sequence[Tensor]) -> Any:
        """What forward returns, from an evaluation plan's outputs."""
        made = iter(tensors)
        leaves = [
            out.value if isinstance(out, ConstantArgument) else _with_rank(next(made), out) for out in self.outputs
        ]
        return pytree.tree_unflatten(leaves, self.out_spec)


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    """A plan makes a scalar of a loss that has one element."""
    return tensor if tensor.dim() == rank else tensor.reshape([1] * rank)


def _interface(program: torch.export.ExportedProgram, forward: Forward, example: Arguments) -> Interface:
    signature = program.graph_signature
    names = [spec.arg.name for spec in signature.input_specs if spec.kind == InputKind.USER_INPUT]
    named = forward.leaves(pytree.tree_unflatten(names, program.call_spec.in_spec))
    leaves = forward.leaves(example)
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    outputs = [
        out
        if isinstance(out, ConstantArgument) and not isinstance(out.value, int | float)
        else getattr(values.get(out.name), "ndim", 0)
        for out in (spec.arg for spec in signature.output_specs if spec.kind == OutputKind.USER_OUTPUT)
    ]
    return Interface(
        inputs={place: named[place] for place, leaf in leaves.items() if isinstance(leaf, Tensor)},
        constants={place: leaf for place, leaf in leaves.items() if not isinstance(leaf, Tensor)},
        outputs=outputs,
        out_spec=program.call_spec.out_spec,
    )


def _free_axes(leaves: Mapping[Place, Any], dynamic: Dynamic, batch_axis: BatchAxes) -> dict[Place, set[int]]:
    rows, others = by_place(batch_axis, leaves, "batch_axis"), by_place(dynamic, leaves, "dynamic")
    free: dict[Place, set[int]] = {}
    for place, leaf in leaves.items():
        if not isinstance(leaf, Tensor):
            continue
        own = others.get(place, ())
        axes = [rows.get(place, 0 if leaf.dim() else None), *([own] if isinstance(own, int) else own)]
        for axis in axes:
            if axis is not None and not (isinstance(axis, int) and -leaf.dim() <= axis < leaf.dim()):
                raise Error(f"'{name_of(place)}' has shape {list(leaf.shape)}, and so no axis {axis!r}")
        free[place] = {axis % leaf.dim() for axis in axes if axis is not None}
    return free


def _generalised(forward: Forward, example: Arguments, free: dict[Place, set[int]]) -> tuple[Arguments, Any]:
    """A copy of the example that hides no assumption, and its dynamic shapes.

    PyTorch would take a tensor that is given twice for one input, a size of 1 for a constant, and strides as fixed.
    """
    copied: Arguments = pytree.tree_map_only(
        Tensor, lambda x: x.detach().clone(memory_format=torch.contiguous_format), example
    )
    shapes = torch.export.ShapesCollection()
    for place, leaf in forward.leaves(copied).items():
        for axis in free.get(place, ()):
            if leaf.shape[axis] == 0:
                raise Error(f"the example's '{name_of(place)}' is empty along axis {axis}; give one that is not")
            if leaf.shape[axis] == 1:
                leaf.data = torch.cat([leaf, leaf], axis)
        if free.get(place):
            shapes[leaf] = dict.fromkeys(free[place], torch.export.Dim.DYNAMIC)
    return copied, shapes


def _without_kwargs(model: nn.Module, signature: inspect.Signature | None) -> contextlib.AbstractContextManager[None]:
    """PyTorch cannot match dynamic shapes with arguments that go to **kwargs."""
    if signature is None:
        return contextlib.nullcontext()
    original = model.forward
    named = functools.wraps(original)(lambda *args, **kwargs: original(*args, **kwargs))
    vars(named)["__signature__"] = signature
    return replaced(model, "forward", named)


def _with_any_remainder() -> contextlib.AbstractContextManager[None]:
    """PyTorch 2.10 looks at the remainder as it works out a pool's size, and so would fix that of a free axis."""
    rules = sys.modules["torch._meta_registrations"]
    return replaced(rules, "div_rtn", operator.floordiv)


def trace(
    model: nn.Module, example: Batch, dynamic: Dynamic, batch_axis: BatchAxes
) -> tuple[torch.export.ExportedProgram, Interface]:
    forward = Forward(model)
    arguments = forward.arguments(example)
    arguments, shapes = _generalised(forward, arguments, _free_axes(forward.leaves(arguments), dynamic, batch_axis))
    try:
        with (
            _TRACING,
            torch.enable_grad(),
            _without_kwargs(model, forward.spelled_out(arguments)),
            _with_any_remainder(),
            losing_nothing(model),
            carrying_backwards(),
            marking_checkpoints(),
        ):
            program = torch.export.export(model, *arguments, dynamic_shapes=shapes, strict=False)
    except Exception as error:
        raise explained(error) from error
    # The example may be private, and the nodes' ancestry differs from run to run.
    program.example_inputs = None
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("from_node", None)
    return program, _interface(program, forward, arguments)


def write(program: torch.export.ExportedProgram, path: Path) -> None:
    """The file appears whole or not at all."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        with io.FileIO(draft, "w") as raw, io.BufferedWriter(raw) as file:
            torch.export.save(program, file)
        draft.replace(path)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from error
    except Exception as error:
        raise ExportError(f"the traced model cannot be saved: {error}") from error
    finally:
        draft.unlink(missing_ok=True)


def export(
    model: nn.Module,
    example: Batch,
    path: str | os.PathLike[str],
    *,
    dynamic: Dynamic | None = None,
    batch_axis: BatchAxes | None = None,
) -> None:
    """Writes the archive that `lockstep compile` takes.

    Args:
        model: its forward takes a batch, and returns the loss first.
        example: a batch. Its values do not matter.
        path: the file to write, such as "model.pt2".
        dynamic: by input, the axes that vary besides the batch's, such as {"tokens": 1}.
        batch_axis: by input, the axis that holds the rows, if it is not 0; None if there is none.
    """
    write(trace(model, example, dynamic or {}, batch_axis or {})[0], Path(path))
