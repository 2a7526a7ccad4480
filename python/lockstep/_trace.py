"""From a model and an example to a graph, with all that the graph assumes. The model is left as it was."""

import contextlib
import dataclasses
import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.export.graph_signature import InputKind

from lockstep._aliases import layout_of
from lockstep._batches import Batch, Forward, name_of, tensors_of
from lockstep._carried_state import Assignments
from lockstep._containers import is_number
from lockstep._control import decides_gradients
from lockstep._conversions import Conversions, Restart
from lockstep._dry_run import values_read
from lockstep._errors import ExportError, FixedSizeError
from lockstep._interface import Interface, interface_of
from lockstep._live import release_everything
from lockstep._meta import settle_constants
from lockstep._python_state import PythonState
from lockstep._refusals import refuse_hooks
from lockstep._request import Request, without_autocast
from lockstep._size_guards import GuardRecorder, SizeRules, source_of
from lockstep._traced_call import TracedCall
from lockstep._value_guards import Branch, NeedsValues, Site, TracedBranches, question_of
from lockstep._variables import Variable, with_variable

# Tracing changes PyTorch's classes for a while, and the self-check the model's tensors.
TRACING = threading.RLock()
# Each costs a trace.
_MOST_QUESTIONS = 16


@dataclasses.dataclass
class Trace:
    request: Request
    example: Batch  # the request's, with no assumption hidden in it
    program: torch.export.ExportedProgram
    interface: Interface
    sizes: SizeRules
    branches: tuple[Branch, ...]
    tensors: dict[str, Tensor]  # the model's own, under the names that the graph takes them by
    private: set[str]  # those of the names whose states in a plan stand for no tensor of the model
    variables: dict[Variable, Tensor]  # each with its state
    parameters: dict[str, nn.Parameter]  # the model's, and the optimiser's others
    with_gradients: set[int]  # the identities of those that the loss depends on
    reached: list[Tensor]  # every tensor that forward could change
    visible: list[tuple[str, Tensor]]  # those of which Python could have built the values into the graph
    state: PythonState
    assignments: Assignments
    python_loop: str  # the place of one that has fixed a free size

    @property
    def forward(self) -> Forward:
        return self.request.forward

    @property
    def model(self) -> nn.Module:
        return self.request.forward.model

    @property
    def evaluating(self) -> bool:
        return self.request.evaluating

    def trained(self) -> dict[str, nn.Parameter]:
        given = None if self.request.parameters is None else set(map(id, self.request.parameters))
        return {name: x for name, x in self.parameters.items() if x.requires_grad and (given is None or id(x) in given)}

    @property
    def conditional(self) -> bool:
        """Whether the data may decide which parameters get a gradient."""
        modules = self.program.graph_module.modules()
        return any(decides_gradients(node) for module in modules for node in module.graph.nodes)

    def given_gradients(self) -> set[str]:
        return {name for name, x in self.trained().items() if id(x) in self.with_gradients}


def _generalised(request: Request) -> tuple[Batch, Any]:
    """A copy of the example that hides no assumption, and its dynamic shapes.

    PyTorch would take a tensor that is given twice for one input, a size of 1 for a constant, and strides as fixed.
    """
    copies, shapes = {}, torch.export.ShapesCollection()
    for place, given in tensors_of(request.forward.leaves(request.example)).items():
        with torch.inference_mode(False):
            leaf = torch.zeros_like(given, device="cpu") if given.is_meta else given.detach()
            leaf = leaf.clone(memory_format=torch.contiguous_format)
            free = sorted(axis for axis in {request.rows.get(place), *request.free.get(place, ())} if axis is not None)
            for axis in () if request.specialise else free:
                if leaf.shape[axis] == 0:
                    raise FixedSizeError(
                        f"the example's '{name_of(place)}' is empty along axis {axis}; give one that is not"
                    )
                if leaf.shape[axis] == 1:
                    leaf = torch.cat([leaf, leaf], axis)
        if free:
            shapes[leaf] = dict.fromkeys(
                free, torch.export.Dim.AUTO if request.specialise else torch.export.Dim.DYNAMIC
            )
        copies[place] = leaf
    return request.forward.rebuilt(request.example, copies), shapes


def _name_constants(program: torch.export.ExportedProgram, call: TracedCall) -> tuple[dict[str, Tensor], set[str]]:
    """Calls each by the way that leads to it from the model, which is the same in every graph of that model."""
    known = {
        layout_of(x): (name, x) for name, x in reversed(call.state.tensors.values()) if id(x) in call.tensors.others
    }
    known |= {layout_of(state): (variable.name, state) for variable, state in call.variables.items()}
    tensors, constants = dict(call.real), {}
    private = {name for name, x in tensors.items() if call.tensors.is_alias(x)}
    for spec in program.graph_signature.input_specs:
        if spec.kind == InputKind.CONSTANT_TENSOR and spec.target is not None:
            value: Any = program.constants[spec.target]
            name, own = known.get(layout_of(value), ("", value))
            if not name or tensors.get(name, own) is not own or not value.numel():
                name, own = f"{'eval.' * call.request.evaluating}{spec.target}", value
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


def _export(
    request: Request, conversions: Conversions, converts_values: bool
) -> tuple[torch.export.ExportedProgram, TracedCall]:
    """Each try may learn something that the next needs from its start."""
    example, shapes = _generalised(request)
    values: dict[Site, Any] | None = None
    hidden: set[int] = set()
    questions: list[Any] = []
    while True:
        branches = TracedBranches(request.forced, values, conversions, converts_values, questions)
        call = TracedCall(request, example, hidden, branches)
        try:
            program = call.export(shapes)
        except Restart:
            continue
        except NeedsValues:
            values = values_read(request)
            continue
        except ExportError as error:
            question = question_of(error.__cause__)
            if question is None or question in questions or len(questions) == _MOST_QUESTIONS:
                raise
            questions.append(question)
            continue
        if not call.written:
            return program, call
        hidden |= call.written  # Python may have built their first values into the graph.


def _traced(request: Request) -> Trace:
    conversions = Conversions()
    try:
        program, call = _export(request, conversions, converts_values=True)
    except ExportError as error:
        if not conversions.uses("int", "float"):
            raise
        try:  # The model may need the plain numbers, which a guard can give it.
            program, call = _export(request, conversions := Conversions(), converts_values=False)
        except FixedSizeError:
            raise
        except ExportError:
            raise error from error.__cause__
    # The example may be private, and the nodes' ancestry differs from run to run.
    program.example_inputs = None
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("from_node", None)

    settle_constants(program)
    original = call.tensors.original
    call.state.replace_values(lambda thing: conversions.original(original(thing)))
    interface = interface_of(program, call.arguments, call.leaves, call.unbound)
    tensors, private = _name_constants(program, call)
    reached = [*call.real.values(), *call.tensors.others.values(), *(x for _, x in call.state.tensors.values())]
    return Trace(
        request,
        call.example,
        program,
        interface,
        _size_rules(program, interface, call.guards),
        tuple(call.branches.taken),
        tensors,
        private,
        call.variables,
        dict(call.model.named_parameters()) | call.outside,
        call.with_gradients,
        list({id(original(x)): original(x) for x in reached}.values()),
        [
            (name, x)
            for name, x in call.state.tensors.values()
            if id(x) in call.tensors.others and not call.is_hidden(x) and not call.tensors.is_alias(x)
        ],
        call.state,
        call.assignments,
        call.guards.python_loop(),
    )


def _with_counters(traced: Trace) -> tuple[Variable, ...]:
    """Its variables, and one for each number that forward itself changes."""
    variables = traced.request.variables
    for change in traced.assignments.unsettled:
        new = {torch.SymInt: 0, torch.SymFloat: 0.0}.get(type(change.new), change.new)
        if is_number(change.old) and is_number(new) and change.leaf is None:
            variables = with_variable(variables, change.container, change.key, change.old + new)
    return variables


def trace(request: Request) -> Trace:
    refuse_hooks(request.forward.model)
    release_everything()
    with TRACING, without_autocast():
        traced = _traced(request)
        if (variables := _with_counters(traced)) != request.variables:
            with contextlib.suppress(ExportError):  # The self-check then says whether they matter.
                return _traced(dataclasses.replace(request, variables=variables))
        return traced
