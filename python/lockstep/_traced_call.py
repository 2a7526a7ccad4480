"""One call of the model under torch.export, and all that is recorded of it."""

import contextlib
import importlib
import inspect
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_int, is_concrete_int
from torch.utils import _pytree as pytree

from lockstep._batches import Arguments, Batch, name_of, tensors_of
from lockstep._carried_state import REMEDY, keep_assignments
from lockstep._containers import Array
from lockstep._control import own_control_flow
from lockstep._errors import ExportError
from lockstep._failures import explained
from lockstep._free_sizes import leaving_sizes_free
from lockstep._functions import carrying_backwards
from lockstep._interface import loss_place
from lockstep._meta import tracing_meta_as_cpu
from lockstep._packed import keeping_sequences_padded
from lockstep._python_state import PythonState
from lockstep._recomputation import marking_checkpoints
from lockstep._refusals import FROZEN_DRAW, refusing_lost_calls
from lockstep._request import Request
from lockstep._size_guards import GuardRecorder
from lockstep._tensor_mode import ModelTensors, inference_mode_as_no_grad, registered_tensors, weight_names
from lockstep._tracing import replaced, traced_graph
from lockstep._trees import Unreadable
from lockstep._value_guards import TracedBranches
from lockstep._variables import as_state, substituted

# The attributes of the model that torch.export must see replaced, and forward must not.
_REPLACED = "_call_impl", "forward"


def outside_parameters(request: Request) -> dict[str, nn.Parameter]:
    """The optimiser's that are not the model's, such as a loss's own, under the names that they have in a plan."""
    own = set(map(id, request.forward.model.parameters()))
    others = [parameter for parameter in request.parameters or () if id(parameter) not in own]
    return {f"outside_parameter_{number}": parameter for number, parameter in enumerate(others)}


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


@contextlib.contextmanager
def _registered(model: nn.Module, parameters: dict[str, nn.Parameter]) -> Iterator[None]:
    model._parameters.update(parameters)
    try:
        yield
    finally:
        for name in parameters:
            del model._parameters[name]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A failure is explained in the user's terms, and what PyTorch says of assignments is not true of a plan."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(),
            replaced(importlib.import_module("torch.export._trace"), "print", lambda *_, **__: None),
        ):
            warnings.filterwarnings(
                "ignore", "The tensor attributes? .* assigned during export|Unable to find the path of the module"
            )
            yield
    finally:
        logging.disable(level)


def _switch_to_evaluation(model: nn.Module) -> None:
    graph = traced_graph()
    assert graph is not None
    last = next(iter(reversed(graph.nodes)), None)
    model.eval()
    added = (node for node in graph.nodes if last is None or node > last)
    if any(getattr(getattr(node.target, "_schema", None), "is_mutable", False) for node in added):
        raise ExportError("model.eval() writes to the model's tensors, which evaluating would do to the trained ones")


class TracedCall:
    """Takes the place of the model's call, hooks included, while torch.export traces it."""

    def __init__(self, request: Request, example: Batch, hidden: set[int], branches: TracedBranches) -> None:
        self.request, self.example, self.branches = request, example, branches
        self.model, self.leaves = request.forward.model, request.forward.leaves(example)
        self.outside = outside_parameters(request)
        self.real, self.weights = (
            registered_tensors(self.model) | self.outside,
            weight_names(self.model) | self.outside.keys(),
        )
        self.numbers = {x: x.read(self.leaves) for x in request.variables if x.holds(x.read(self.leaves))}
        self.variables = {variable: as_state(float(number)) for variable, number in self.numbers.items()}
        self.unbound = frozenset(
            place
            for place, leaf in self.leaves.items()
            if not isinstance(leaf, Tensor)
            and (place in request.unreadable or any(x.container is None and x.key == place for x in self.variables))
        )
        self._hidden = hidden | set(map(id, self.variables.values()))
        self._own = {name: vars(self.model)[name] for name in _REPLACED if name in vars(self.model)}
        self.state, self.guards = PythonState(), GuardRecorder()
        # torch.export adds a hook that follows only some assignments to buffers.
        self._buffer_hooks = nn.modules.module._global_buffer_registration_hooks.copy()

    def is_hidden(self, tensor: Tensor) -> bool:
        return id(tensor) in self._hidden or self.state.tensors.get(id(tensor), ("",))[0] in self.request.hidden

    def export(self, shapes: Any) -> torch.export.ExportedProgram:
        model = self.model
        exported = {
            place: leaf if isinstance(leaf, Tensor | int | float | str) and place not in self.unbound else None
            for place, leaf in self.leaves.items()
        }
        self.arguments, signature = self.request.forward.for_export(self.example, exported)
        try:
            with (
                torch.inference_mode(False),
                torch.enable_grad(),
                _quietly(),
                _keeping_attributes(model),
                _registered(model, self.outside),
                tracing_meta_as_cpu(),
                leaving_sizes_free(),
                refusing_lost_calls(),
                inference_mode_as_no_grad(),
                carrying_backwards(),
                marking_checkpoints(),
                own_control_flow(),
                keeping_sequences_padded(self.branches.ask if self.request.rows_apart else None),
            ):
                vars(model).update(_call_impl=self, forward=self._with_signature(signature))
                return torch.export.export(model, *self.arguments, dynamic_shapes=shapes, strict=False)
        except Exception as error:
            raise explained(error, self.guards.example_sizes()) from error

    def _with_signature(self, signature: inspect.Signature) -> Any:
        def forward(*args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs)

        vars(forward)["__signature__"] = signature
        return forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, request = self.model, self.request
        exporters = {name: vars(model).pop(name) for name in _REPLACED if name in vars(model)}
        vars(model).update(self._own)
        self.tensors = ModelTensors(
            self.real, registered_tensors(model), self.weights, self.is_hidden, self.guards.is_one, self.branches
        )
        with (
            self.branches.converting(),  # around the restoring of the state, which has seen the stand-ins
            self.tensors.undo as undo,
            replaced(nn.modules.module, "_global_buffer_registration_hooks", self._buffer_hooks),
            self.guards.recording(torch._guards.TracingContext.get().fake_mode.shape_env),  # type: ignore[union-attr]
            self.branches.recording(),
        ):
            undo.callback(vars(model).update, exporters)
            undo.callback(model._parameters.update, {name: model._parameters.pop(name) for name in self.outside})
            batch = self._batch((args, kwargs), undo)
            leaves = request.forward.leaves(batch)
            rows = [leaves[place].shape[axis] for place, axis in request.rows.items() if axis is not None]
            undo.callback(self.state.restore)
            hooks = {f"a hook of {name}": x._backward_hooks for name, x in self.real.items() if x._backward_hooks}
            with self.state.watching(request.roots() | hooks), self.tensors, request.autocasting():
                if request.evaluating:
                    _switch_to_evaluation(model)
                else:
                    self.tensors.carry_hooks()
                result = request.forward(batch)
            # This also copies a container of the model's, which is about to be restored.
            result = pytree.tree_map_only(Tensor, self.tensors.resolve, request.kept(result))
            if any(map(is_concrete_int, rows)):  # The model has fixed the rows of one tensor, and so of all.
                for extent in rows:
                    guard_int(extent)
            self._conclude(result)
        return result

    def _batch(self, traced: Arguments, undo: contextlib.ExitStack) -> Batch:
        """The example around the traced tensors. This also makes the variables symbolic."""
        given, structure = pytree.tree_flatten(self.arguments)
        stand_ins = dict(zip(map(id, given), structure.flatten_up_to(traced), strict=True))
        leaves: dict[Any, Any] = {place: Unreadable(name_of(place)) for place in self.unbound}
        leaves |= {place: stand_ins[id(tensor)] for place, tensor in tensors_of(self.leaves).items()}
        for variable, state in self.variables.items():
            symbol = variable.symbol(self.tensors.resolve(state))
            self.branches.hint(symbol, self.numbers[variable])
            if variable.container:
                undo.enter_context(substituted(variable, symbol))
            else:
                leaves[variable.key] = symbol
        return self.request.forward.rebuilt(self.example, leaves)

    def _conclude(self, result: Any) -> None:
        for generator in self.state.drawn_from():
            raise ExportError(f"forward draws from the generator '{generator}', {FROZEN_DRAW}")
        for iterator in self.state.iterators:
            raise ExportError(f"forward uses the iterator '{iterator}', which a plan would not advance; {REMEDY}")
        for array in (x for x in self.state.containers if isinstance(x, Array)):
            self.tensors.refuse_array_on_weight(array.name, array.owner)
        if not self.request.evaluating:
            self.tensors.refuse_unfrozen()
        outputs, structure = pytree.tree_flatten(result)
        made = [isinstance(x, Tensor | int | float | torch.SymInt | torch.SymFloat) for x in outputs]
        self.with_gradients = self.tensors.with_gradients(outputs[loss_place(structure, made)] if outputs else None)
        self.assignments = keep_assignments(self.state, self.tensors, self.weights, self.variables)
        self.written = self.tensors.written_in_sight()
