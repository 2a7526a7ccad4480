"""Trains a model in Lockstep and in eager PyTorch, and finds where they first part."""

import contextlib
import dataclasses
import inspect
import itertools
import math
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from lockstep._aliases import memory_of
from lockstep._batches import Batch, Forward
from lockstep._comparison import GRADIENT_SLACK, Finding, distance, gradient_findings, relative, state_findings
from lockstep._compiler import Compiler
from lockstep._copies import CopyingStore
from lockstep._errors import Error
from lockstep._feed import Feed
from lockstep._probes import PATTERNS, Probed
from lockstep._recipe import Recipe
from lockstep._request import Request
from lockstep._sandbox import Sandbox, sandbox
from lockstep._self_check import Mismatch
from lockstep._trace import TRACING, Trace, trace
from lockstep._trainer import Trainer, open_store
from lockstep._variation import Variation

# With so little momentum, SGD's buffer is the last gradient.
_MOMENTUM = 1e-30
# Recipe keys that bear only on the update.
_UPDATE_KEYS = {"optimizer", "momentum", "nesterov", "beta1", "beta2", "eps", "weight_decay", "clip_norm", "group"}
_UPDATE_KEYS |= {"schedule", "warmup_steps", "schedule_steps", "schedule_factor", "ema"}
_MESH_KEYS = {"mesh", "context_axis", "shard"}


@dataclasses.dataclass(frozen=True)
class Verification:
    """What `lockstep.verify` found. It is true if nothing differs.

    Attributes:
        steps: how many were compared, up to the one that differs.
        module: the path of the first module that differs, "" for the model's own forward, or None.
        what: such as "output", or "gradient of 'weight'".
        error: that difference relative to PyTorch's norm; if nothing differs, the largest.
    """

    steps: int
    module: str | None
    what: str | None
    error: float

    def __bool__(self) -> bool:
        return self.module is None

    def __str__(self) -> str:
        if self:
            return f"Lockstep agrees with PyTorch to {self.error:.1e} in each of {self.steps} steps"
        where = f"module '{self.module}'" if self.module else "the model's own forward"
        return f"step {self.steps}: {where} differs first: its {self.what} is off by {self.error:.1e} of its norm"


def _outputs(probed: Probed, theirs: Mapping[str, Tensor], ours: Mapping[str, float]) -> Iterator[Finding]:
    for spot in probed.record.outputs:
        wanted = [float(theirs[f"{spot}:{part}"]) for part in range(1 + PATTERNS)]
        found = [ours.get(f"{spot}:{part}", math.nan) for part in range(1 + PATTERNS)]
        gap = max(math.dist(wanted[1:], found[1:]) / PATTERNS**0.5, abs(wanted[0] ** 0.5 - found[0] ** 0.5))
        yield Finding(spot.module, "output", relative(gap, wanted[0] ** 0.5))


def _of_model(states: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix("model."): value for name, value in states.items() if name.startswith("model.")}


def _gradients(probed: Probed, ours: Mapping[str, Tensor]) -> Iterator[Finding]:
    """In the order of the backward pass, and a module's parameters before its inputs."""
    record = probed.record
    theirs = {name: parameter.grad for name, parameter in probed.model.named_parameters() if parameter.requires_grad}
    findings: list[tuple[tuple[float, int], Finding]] = []
    for finding in gradient_findings(theirs, _of_model(ours)).values():
        # A module that was never called, such as a list, has its parameters used by one around it.
        caller = finding.module
        while caller and caller not in record.entries:
            caller = caller.rpartition(".")[0]
        entries = {"": 0} | record.entries  # A loss function need not call the model itself.
        order = entries[caller] - 0.5, list(entries).index(caller)
        findings.append((order, finding))
    for place, spot in enumerate(record.inputs):
        if spot in record.taps:
            number = record.taps[spot]
            gap = distance(probed.taps[number].grad, ours.get(f"taps.{number}"))
            error = relative(gap / PATTERNS**0.5, record.gradient_norms.get(spot, 0))
            findings.append(((place, 0), Finding(spot.module, "input's gradient", error, GRADIENT_SLACK)))
    return (finding for _, finding in sorted(findings, reverse=True))


def _read(trainer: Trainer, prefix: str, *kinds: str) -> dict[str, Tensor]:
    """The states whose names begin so, under each name of the tensor that the rest of the name is."""
    plan = trainer._graph.plan
    states = [state for state in plan.of_kind(*kinds) if state.names[0].startswith(prefix)]
    names = {state.names[0]: state.names for state in plan.states}
    return {
        name: value
        for state, value in zip(states, trainer._store.client.read(plan, [x.names[0] for x in states]), strict=True)
        for name in names[state.names[0].removeprefix(prefix)]
    }


def _eager(box: Sandbox, probed: Probed, batch: Batch, backward: bool) -> dict[str, Tensor]:
    probed.taps.zero_grad()
    outputs: dict[str, Tensor] = box.call(probed.call.map_tensors(batch, Tensor.clone), probed.call.around(probed))[0]
    if probed.record.random is not None:
        raise Error(
            f"random numbers are drawn in or just before module '{probed.record.random}', and Lockstep's are not "
            "PyTorch's; dropout is switched off here, but other noise must be too, or come in with the batch"
        )
    if backward:
        outputs["loss"].backward()
    return outputs


class _Unchecked(Compiler):
    """The model has had the self-check, without the probes."""

    def check(self, traced: Trace) -> Trace:
        return traced


class _UnwatchedStore(CopyingStore):
    """Its model is meant to change: that is the eager side."""

    def flush(self) -> None:
        """The eager side may have moved a tensor to another attribute, where its state's new value would be wrong."""
        for tensor, (plan, name) in self._states.values():
            if not tensor.requires_grad:
                self.client.write(plan, [name], {name: tensor})


def _compare(
    traced: Trace, trainer: Trainer, probed: Probed, batches: Iterable[Batch]
) -> Generator[list[Finding], None, None]:
    """The findings of each step."""
    trained = {name for name, x in traced.model.named_parameters(remove_duplicate=False) if x.requires_grad}
    with sandbox(traced) as box:
        probed.load_state_dict(trainer.state_dict())  # In a job, they are the first process's.
        for batch in batches:
            trainer.step(batch)  # first, since it follows what the eager side assigns
            theirs = _eager(box, probed, batch, backward=True)
            gradients = _read(trainer, "optimizer.momentum_buffer.", "Optimizer")
            states = _of_model(_read(trainer, "", "Parameter", "Buffer", "Constant"))
            # A tensor on a weight's memory has had the update on one side only.
            moved = {memory_of(x) for name, x in box.states().items() if name in trained}
            yield [
                *_outputs(probed, theirs, trainer.metrics),
                *_gradients(
                    probed, {name: x.reshape(probed.get_parameter(name).shape) for name, x in gradients.items()}
                ),
                *state_findings({name: x for name, x in box.states().items() if memory_of(x) not in moved}, states),
            ]
            probed.load_state_dict(trainer.state_dict())


def verify(model: nn.Module, batches: Iterable[Batch], *, tolerance: float = 1e-3, **options: Any) -> Verification:
    """Trains a copy of the model beside eager PyTorch, and reports the first module that differs.

    Each step compares every module's output, the gradients of its parameters and inputs, and all other state.
    Both sides start each step from the same weights, with dropout off, and update by plain SGD.

    Args:
        model: as for `lockstep.compile`. It is not changed.
        batches: one for each step.
        tolerance: the largest difference of an output, relative to its norm. A gradient may differ ten times as much.
        **options: as for `lockstep.compile`, such as devices, split, dynamic and the recipe's keys.
    """
    if isinstance(batches, Tensor | Mapping):
        raise Error("verify takes a list of batches, not one batch")
    if not tolerance > 0:
        raise Error(f"tolerance must be above 0, not {tolerance!r}")
    if options.get("own_batches") or options.get("share"):
        raise Error("verify needs whole batches and weights of its own; leave out own_batches and share")
    remaining = iter(batches)
    first = next(remaining, None)
    if first is None:
        raise Error("verify needs at least one batch")

    options = {key.replace("-", "_"): value for key, value in options.items()}
    placing = {key: options.pop(key) for key in inspect.signature(open_store).parameters.keys() & options.keys()}
    dynamic, self_check = options.pop("dynamic", None) or {}, options.pop("self_check", True)
    globs = options.pop("recompute", [])
    keys = {
        key: value for key, value in options.items() if key not in {*_UPDATE_KEYS, "own_batches", "loss", "outputs"}
    }
    on_one_device = Recipe({key: value for key, value in keys.items() if key not in _MESH_KEYS})
    forward, compiler = Forward(model, options.pop("loss", None)), Compiler(on_one_device, self_check)
    feed = Feed(forward, [first], None)
    variation = Variation(dynamic, compiler.recipe.batch_axes, compiler.recipe.ragged).with_shapes(feed)
    variation.expect_named(feed.leaves[0])
    traced, mismatch = (
        trace(Request(forward, first, variation.rows(feed.leaves[0]), variation.free_axes(feed.leaves[0]))),
        None,
    )
    try:
        compiler.check(traced)
    except Mismatch as error:
        mismatch = error  # The probes may place it more exactly.

    with TRACING, contextlib.ExitStack() as undo:
        probed = Probed(forward, traced.interface.loss_place, undo)
        with sandbox(traced) as box:
            _eager(box, probed, first, backward=False)
        probed.add_taps()
        recompute = [f"model.{glob}" for glob in ([globs] if isinstance(globs, str) else globs)]
        shard = [f"model.{setting}" for setting in Recipe(keys).keys["shard"]]
        taps = ["taps:lr=0"] * bool(probed.taps)
        recipe = Recipe(keys | {"recompute": recompute, "shard": shard, "momentum": _MOMENTUM, "group": taps})
        store, compiler = open_store(recipe, _UnwatchedStore, **placing), _Unchecked(recipe, self_check=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*no gradient reaches")
            trainer = Trainer(forward.around(probed), first, compiler, store, dynamic, placing.get("seed"))
        steps = undo.enter_context(
            contextlib.closing(_compare(traced, trainer, probed, itertools.chain([first], remaining)))
        )
        largest, step = 0.0, 0
        for step, findings in enumerate(steps, 1):
            for finding in findings:
                if finding.error > tolerance * finding.slack:
                    return Verification(step, finding.module, finding.what, finding.error)
                largest = max(largest, finding.error)
    if mismatch is not None:
        return Verification(mismatch.step, *mismatch.finding[:3])
    return Verification(step, None, None, largest)
