"""From a model and an example to a graph, with all that the graph assumes. The model is left as it was."""

import contextlib
import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from lockstep._aliases import layout_of
from lockstep._batches import Arguments, Batch, Forward, Place, by_place, name_of
from lockstep._carried_state import REMEDY, Assignments, keep_assignments
from lockstep._containers import Array
from lockstep._errors import Error, ExportError
from lockstep._failures import explained
from lockstep._free_sizes import leaving_sizes_free
from lockstep._functions import carrying_backwards
from lockstep._interface import Interface, interface_of
from lockstep._python_state import PythonState
from lockstep._recomputation import marking_checkpoints
from lockstep._refusals import FROZEN_DRAW, refuse_hooks, refusing_lost_calls
from lockstep._size_guards import GuardRecorder, SizeRules, source_of
from lockstep._tensor_mode import ModelTensors, inference_mode_as_no_grad, registered_tensors, weight_names
from lockstep._tracing import replaced, traced_graph

Dynamic: TypeAlias = Mapping[str, int | Sequence[int]]
BatchAxes: TypeAlias = Mapping[str, int | None]

# Tracing changes PyTorch's classes for a while, and the self-check the model's tensors.
TRACING = threading.RLock()
# The attributes of the model that torch.export must see replaced, and forward must not.
_REPLACED = "_call_impl", "forward"


@dataclasses.dataclass
class Trace:
    model: nn.Module
    evaluating: bool  # of the model after `model.eval()`
    example: Arguments
    program: torch.export.ExportedProgram
    interface: Interface
    batch_axes: dict[Place, int | None]
    sizes: SizeRules
    tensors: dict[str, Tensor]  # the model's own, under the names that the graph takes them by
    private: set[str]  # those of the names whose states in a plan stand for no tensor of the model
    reached: list[Tensor]  # every tensor that forward could change
    state: PythonState
    assignments: Assignments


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


def _generalised(
    forward: Forward, example: Arguments, free: dict[Place, set[int]], specialise: bool
) -> tuple[Arguments, Any]:
    """A copy of the example that hides no assumption, and its dynamic shapes.

    PyTorch would take a tensor that is given twice for one input, a size of 1 for a constant, and strides as fixed.
    """
    copied: Arguments = pytree.tree_map_only(
        Tensor, lambda x: x.detach().clone(memory_format=torch.contiguous_format), example
    )
    shapes = torch.export.ShapesCollection()
    for place, leaf in forward.leaves(copied).items():
        for axis in () if specialise else free.get(place, ()):
            if leaf.shape[axis] == 0:
                raise Error(f"the example's '{name_of(place)}' is empty along axis {axis}; give one that is not")
            if leaf.shape[axis] == 1:
                leaf.data = torch.cat([leaf, leaf], axis)
        if free.get(place):
            shapes[leaf] = dict.fromkeys(free[place], torch.export.Dim.AUTO if specialise else torch.export.Dim.DYNAMIC)
    return copied, shapes


def _with_signature(forward: Callable[..., Any], signature: inspect.Signature) -> Callable[..., Any]:
    """PyTorch cannot match dynamic shapes with arguments that go to **kwargs."""
    named = functools.wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs))
    vars(named)["__signature__"] = signature
    return named


@contextlib.contextmanager
def _keeping_attributes(model: nn.Module) -> Iterator[None]:
    """torch.export puts copies in place of the lists and dicts that modules hold."""
    before = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        yield
    finally:
        for attributes, entries in before:
            attributes.clear()
            attributes.update(entries)


def _switch_to_evaluation(model: nn.Module) -> None:
    model.eval()
    graph = traced_graph()
    if graph and any(getattr(getattr(node.target, "_schema", None), "is_mutable", False) for node in graph.nodes):
        raise ExportError("model.eval() writes to the model's tensors, which evaluating would do to the trained ones")


class _Call:
    """Takes the place of the model's call, hooks included, while torch.export traces it."""

    def __init__(self, model: nn.Module, evaluating: bool, hidden: set[int]) -> None:
        self.model, self.evaluating, self._hidden = model, evaluating, hidden
        self.real, self.weights = registered_tensors(model), weight_names(model)
        self._own = {name: vars(model)[name] for name in _REPLACED if name in vars(model)}
        self.state, self.guards = PythonState(), GuardRecorder()
        # torch.export adds a hook that follows only some assignments to buffers.
        self._buffer_hooks = nn.modules.module._global_buffer_registration_hooks.copy()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        exporters = {name: vars(model).pop(name) for name in _REPLACED if name in vars(model)}
        vars(model).update(self._own)
        self.tensors = ModelTensors(
            self.real, registered_tensors(model), self.weights, self._hidden, self.guards.is_one
        )
        with (
            self.tensors.undo as undo,
            replaced(nn.modules.module, "_global_buffer_registration_hooks", self._buffer_hooks),
            self.guards.recording(torch._guards.TracingContext.get().fake_mode.shape_env),  # type: ignore[union-attr]
        ):
            undo.callback(vars(model).update, exporters)
            undo.callback(self.state.restore)
            with self.state.watching(model), self.tensors:
                if self.evaluating:
                    _switch_to_evaluation(model)
                result = model._call_impl(*args, **kwargs)
            # This also copies a container of the model's, which is about to be restored.
            result = pytree.tree_map_only(Tensor, self.tensors.resolve, result)
            for generator in self.state.drawn_from():
                raise ExportError(f"forward draws from the generator '{generator}', {FROZEN_DRAW}")
            for iterator in self.state.iterators:
                raise ExportError(f"forward uses the iterator '{iterator}', which a plan would not advance; {REMEDY}")
            for array in (x for x in self.state.containers if isinstance(x, Array)):
                self.tensors.refuse_array_on_weight(array.name, array.owner)
            if not self.evaluating:
                self.tensors.refuse_unfrozen()
            self.assignments = keep_assignments(self.state, self.tensors, self.weights)
            self.written = self.tensors.written_in_sight()
        return result


def _export(call: _Call, arguments: Arguments, shapes: Any) -> torch.export.ExportedProgram:
    model = call.model
    try:
        with (
            TRACING,
            torch.inference_mode(False),
            torch.enable_grad(),
            _keeping_attributes(model),
            leaving_sizes_free(),
            refusing_lost_calls(),
            inference_mode_as_no_grad(),
            carrying_backwards(),
            marking_checkpoints(),
        ):
            vars(model)["_call_impl"] = call
            if signature := Forward(model).spelled_out(arguments):
                vars(model)["forward"] = _with_signature(model.forward, signature)
            return torch.export.export(model, *arguments, dynamic_shapes=shapes, strict=False)
    except Exception as error:
        raise explained(error) from error


def _name_constants(program: torch.export.ExportedProgram, call: _Call) -> tuple[dict[str, Tensor], set[str]]:
    """Calls each by the way that leads to it from the model, which is the same in every graph of that model."""
    known = {
        layout_of(x): (name, x) for name, x in reversed(call.state.tensors.values()) if id(x) in call.tensors.others
    }
    tensors, constants = dict(call.real), {}
    private = {name for name, x in tensors.items() if call.tensors.is_alias(x)}
    for spec in program.graph_signature.input_specs:
        if spec.kind == InputKind.CONSTANT_TENSOR and spec.target is not None:
            value: Any = program.constants[spec.target]
            name, own = known.get(layout_of(value), ("", value))
            if not name or tensors.get(name, own) is not own or not value.numel():
                name, own = f"{'eval.' * call.evaluating}{spec.target}", value
                private.add(name)
            spec.target, tensors[name], constants[name] = name, own, own.detach()
    for name in program.constants.keys() - call.real.keys():
        del program.constants[name]
    program.constants.update(constants)
    return tensors, private


def _size_rules(program: torch.export.ExportedProgram, interface: Interface, recorder: GuardRecorder) -> SizeRules:
    values = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
    shapes = {place: tuple(map(source_of, values[name].shape)) for place, name in interface.inputs.items()}
    symbols = {source for shape in shapes.values() for source in shape if source.isidentifier()}
    return SizeRules(shapes, tuple(recorder.guards(symbols)))


def trace(
    model: nn.Module,
    example: Batch,
    dynamic: Dynamic,
    batch_axis: BatchAxes,
    evaluating: bool = False,
    specialise: bool = False,
) -> Trace:
    """With `specialise`, the graph is for this example's side of every branch, even if that fixes a free size."""
    forward = Forward(model)
    arguments = forward.arguments(example)
    leaves = forward.leaves(arguments)
    arguments, shapes = _generalised(forward, arguments, _free_axes(leaves, dynamic, batch_axis), specialise)
    refuse_hooks(model)
    program = _export(call := _Call(model, evaluating, set()), arguments, shapes)
    if call.written:  # Python may have built their first values into the graph.
        program = _export(call := _Call(model, evaluating, call.written), arguments, shapes)
    # The example may be private, and the nodes' ancestry differs from run to run.
    program.example_inputs = None
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("from_node", None)

    original = call.tensors.original
    call.state.replace_values(original)
    interface = interface_of(program, forward, arguments)
    tensors, private = _name_constants(program, call)
    reached = [*call.real.values(), *call.tensors.others.values(), *(x for _, x in call.state.tensors.values())]
    rows = by_place(batch_axis, leaves, "batch_axis")
    return Trace(
        model,
        evaluating,
        arguments,
        program,
        interface,
        {place: axis if axis is None else axis % leaves[place].dim() for place, axis in rows.items()},
        _size_rules(program, interface, call.guards),
        tensors,
        private,
        list({id(original(x)): original(x) for x in reached}.values()),
        call.state,
        call.assignments,
    )
