"""Takes steps with the eager model and with its graph, each on its own copy of the state, and finds what differs.

Both are computed by PyTorch from the same random numbers, so they usually agree bit for bit. They need not: a library
may take other paths while it is traced. A difference therefore counts only if it comes again at other weights, and is
well beyond what rounding those weights does to the graph's own result.
"""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from lockstep._aliases import copies_of
from lockstep._batches import Arguments
from lockstep._comparison import Finding, comparable, distance, gradient_findings, norm, relative, state_findings
from lockstep._containers import is_value
from lockstep._interpreter import Interpreter, Watch
from lockstep._python_state import Change
from lockstep._sandbox import Sandbox, sandbox
from lockstep._trace import Trace

_TOLERANCE = 1e-5
_ROUNDING = 1e-6
_NOISE_ALLOWANCE = 10


class EagerFailure(Exception):
    """PyTorch itself rejects the step. The cause is its error."""

    def __init__(self, backward: bool) -> None:
        self.backward = backward


@dataclasses.dataclass
class Outcome:
    finite: bool = True
    step: int = 0
    difference: Finding | None = None
    still_changing: list[Change] = dataclasses.field(default_factory=list)  # Python state, in the second step


@dataclasses.dataclass
class _Step:
    outputs: list[Any]
    gradients: dict[str, Tensor | None]
    states: dict[str, Tensor]


def _kind(kinds: dict[Any, object], thing: Any) -> Any:
    """One object for all tensors of a shape, and for all other objects of a class."""
    if is_value(thing) or isinstance(thing, list | tuple | dict | set):
        return thing
    key = (thing.shape, thing.dtype) if isinstance(thing, Tensor) else type(thing)
    return kinds.setdefault(key, object())


def _loss(trace: Trace, outputs: Sequence[Any]) -> Tensor | None:
    loss = outputs[trace.interface.loss_place] if trace.interface.loss_place < len(outputs) else None
    return loss if isinstance(loss, Tensor) and loss.is_floating_point() and loss.numel() == 1 else None


def _gradients(loss: Tensor | None, parameters: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
    if parameters and loss is not None and loss.requires_grad:
        loss.backward()
    return {name: parameter.grad for name, parameter in parameters.items()}


def _move(parameters: Mapping[str, Tensor]) -> None:
    """Stands for an update, so that whatever was computed from the old weights goes stale."""
    for parameter in parameters.values():
        parameter.data.mul_(0.97).add_(1e-3)


@contextlib.contextmanager
def _same_random_numbers(trace: Trace, step: int) -> Iterator[None]:
    with torch.random.fork_rng(sorted({x.get_device() for x in trace.reached if x.is_cuda})):
        torch.default_generator.manual_seed(step)
        yield


def _fresh(arguments: Arguments) -> Arguments:
    copied: Arguments = pytree.tree_map_only(Tensor, Tensor.clone, arguments)
    return copied


class _Graph:
    def __init__(self, trace: Trace, trained: Mapping[str, Tensor]) -> None:
        self._trace, self._interpreter = trace, Interpreter(trace.program)
        distinct = {id(x): x for x in trace.tensors.values()}
        copies = dict(zip(distinct, copies_of(distinct.values()), strict=True))
        self.states = {name: copies[id(x)] for name, x in trace.tensors.items()}
        self.trained = {name: self.states[name].requires_grad_() for name in trained}

    def step(self, arguments: Arguments, backward: bool, watch: Watch | None) -> _Step:
        for parameter in self.trained.values():
            parameter.grad = None
        outputs = self._interpreter(self.states, pytree.tree_leaves(_fresh(arguments)), watch)
        gradients = _gradients(_loss(self._trace, outputs), self.trained if backward else {})
        # A plan carries values from step to step, and no gradients.
        self.states = {name: x if x.grad_fn is None else x.detach() for name, x in self.states.items()}
        return _Step(outputs, gradients, self.states)


def _eager_step(
    trace: Trace, box: Sandbox, arguments: Arguments, trained: Mapping[str, Tensor]
) -> tuple[_Step, list[Change]]:
    backward = False
    try:
        result, state = box.call(trace.model, _fresh(arguments))
        outputs, backward = pytree.tree_leaves(result), True
        step = _Step(outputs, _gradients(_loss(trace, outputs), trained), box.states())
    except Exception as error:
        raise EagerFailure(backward) from error
    return step, [change for change in state.changes(functools.partial(_kind, {})) if change.carried]


def _findings(trace: Trace, theirs: _Step, ours: _Step) -> Iterator[Finding]:
    if len(theirs.outputs) != len(ours.outputs):
        yield Finding("", "number of outputs", math.inf)
    for place, (wanted, found) in enumerate(zip(theirs.outputs, ours.outputs, strict=False)):
        if isinstance(wanted, Tensor | int | float) and isinstance(found, Tensor | int | float):
            gap = distance(torch.as_tensor(wanted), torch.as_tensor(found))
            error = gap and relative(gap, norm(torch.as_tensor(wanted)))
        else:
            error = 0 if wanted is found or (is_value(wanted) and is_value(found) and wanted == found) else math.inf
        is_loss = place == trace.interface.loss_place and _loss(trace, theirs.outputs) is not None
        yield Finding("", "loss" if is_loss else "output", error)
    yield from reversed(gradient_findings(theirs.gradients, ours.gradients).values())
    yield from state_findings(theirs.states, ours.states)


class _Locator:
    """Finds the first module that returns something which the graph computes nowhere."""

    def __init__(self, model: nn.Module, undo: contextlib.ExitStack) -> None:
        self._eager: list[tuple[str, Any]] = []
        self._graph: list[Any] = []
        for path, module in model.named_modules():
            undo.enter_context(module.register_forward_hook(lambda _, __, out, path=path: self._note(path, out)))

    @staticmethod
    def _summaries(value: Any) -> Iterator[tuple[torch.Size, float, float]]:
        for tensor in pytree.tree_leaves(value):
            if isinstance(tensor, Tensor) and tensor.is_floating_point():
                flat = comparable(tensor).flatten()
                ramp = torch.arange(flat.numel(), device=flat.device) % 7 + 1
                yield tensor.shape, float(flat.norm()), float((flat * ramp).norm())

    def _note(self, path: str, output: Any) -> None:
        self._eager.extend((path, summary) for summary in self._summaries(output))

    def watch(self, value: Any, private_to: set[str]) -> None:
        self._graph.extend((private_to, *summary) for summary in self._summaries(value))

    def first(self) -> str:
        def computed(path: str, shape: torch.Size, *norms: float) -> bool:
            return any(
                extents == shape and path not in private_to and math.dist(others, norms) <= _TOLERANCE * norms[1]
                for private_to, extents, *others in self._graph
            )

        return next((path for path, summary in self._eager if not computed(path, *summary)), "")


def _run(trace: Trace, batches: Sequence[Arguments], backward: bool, confirming: bool) -> Outcome:
    parameters = {name: x for name, x in trace.model.named_parameters() if x.requires_grad}
    graphs = [_Graph(trace, parameters) for _ in range(1 + confirming)]
    outcome = Outcome()
    with contextlib.ExitStack() as hooks, sandbox(trace) as box:
        locator = _Locator(trace.model, hooks) if confirming else None
        if confirming:
            with _same_random_numbers(trace, 0):
                for parameter in graphs[1].trained.values():
                    parameter.data.mul_(1 + _ROUNDING * torch.randn_like(parameter))
        for step, arguments in enumerate(batches):
            outcome.step = step + 1
            if step or confirming:
                for side in parameters, *(graph.trained for graph in graphs):
                    _move(side)
            with _same_random_numbers(trace, step):
                theirs, changes = _eager_step(trace, box, arguments, parameters if backward else {})
            loss = _loss(trace, theirs.outputs)
            outcome.finite &= loss is None or bool(loss.isfinite())
            if step == 1 and changes:
                outcome.still_changing = changes
                break
            steps = []
            for graph in graphs:
                with _same_random_numbers(trace, step):
                    watch = locator.watch if locator and not steps else None
                    steps.append(graph.step(arguments, backward, watch))
            noise = [finding.error for finding in _findings(trace, *steps)] if confirming else []
            for place, finding in enumerate(_findings(trace, theirs, steps[0])):
                allowed = _TOLERANCE * finding.slack + _NOISE_ALLOWANCE * sum(noise[place : place + 1])
                if finding.error > allowed or finding.error == math.inf:
                    module = locator.first() if locator else ""
                    outcome.difference = Finding(module, "output", finding.error) if module else finding
                    return outcome
    return outcome


def side_by_side(trace: Trace, batches: Sequence[Arguments], backward: bool) -> Outcome:
    """One step for each batch. Raises EagerFailure, or whatever the graph raises."""
    with warnings.catch_warnings(), torch.inference_mode(False), torch.enable_grad():
        warnings.simplefilter("ignore")
        outcome = _run(trace, batches, backward, confirming=False)
        return _run(trace, batches, backward, confirming=True) if outcome.difference else outcome
