"""Trains a model in Lockstep and in eager PyTorch, and finds where they first part."""

import copy
import dataclasses
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from lockstep._batches import Batch, Forward
from lockstep._checkpoints import marking_checkpoints
from lockstep._errors import Error
from lockstep._honesty import refuse_hooks
from lockstep._probes import PATTERNS, Probed, comparable
from lockstep._trainer import Trainer, compile

# With so little momentum, SGD's buffer is the last gradient.
_MOMENTUM = 1e-30
# Recipe keys that bear only on the update.
_UPDATE_KEYS = {"optimizer", "momentum", "nesterov", "beta1", "beta2", "eps", "weight_decay", "clip_norm", "group"}
_UPDATE_KEYS |= {"schedule", "warmup_steps", "schedule_steps", "schedule_factor"}
# A kink such as ReLU's turns a rounding error in the forward pass into a larger one in the gradient.
_GRADIENT_SLACK = 10
# A gradient that is 0 but for rounding, as a bias's before batch norm, is measured against this share of the largest
# in its module, and against the square of that of the largest in the model.
_NEGLIGIBLE = 0.02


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


class _Finding(NamedTuple):
    module: str
    what: str
    error: float
    slack: float = 1


def _relative(distance: float, norm: float) -> float:
    if distance == 0:
        return 0
    return distance / norm if norm > 0 and not math.isnan(distance / norm) else math.inf


def _norm(tensor: Tensor) -> float:
    return float(comparable(tensor).norm())


def _outputs(probed: Probed, theirs: Mapping[str, Tensor], ours: Mapping[str, float]) -> Iterator[_Finding]:
    for spot in probed.record.outputs:
        wanted = [float(theirs[f"{spot}:{part}"]) for part in range(1 + PATTERNS)]
        found = [ours.get(f"{spot}:{part}", math.nan) for part in range(1 + PATTERNS)]
        distance = max(math.dist(wanted[1:], found[1:]) / PATTERNS**0.5, abs(wanted[0] ** 0.5 - found[0] ** 0.5))
        yield _Finding(spot.module, "output", _relative(distance, wanted[0] ** 0.5))


def _gradients(probed: Probed, ours: Mapping[str, Tensor]) -> Iterator[_Finding]:
    """In the order of the backward pass, and a module's parameters before its inputs."""
    record = probed.record

    def theirs(parameter: Tensor) -> Tensor:
        return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad

    def distance(name: str, parameter: Tensor) -> float:
        return _norm(theirs(parameter) - ours[name].reshape(parameter.shape) if name in ours else theirs(parameter))

    def largest(parameters: Iterable[Tensor]) -> float:
        return max((_norm(theirs(parameter)) for parameter in parameters), default=0)

    overall = largest(probed.model.parameters())
    findings: list[tuple[tuple[float, int], _Finding]] = []
    for name, parameter in probed.model.named_parameters():
        path, _, own = name.rpartition(".")
        floor = _NEGLIGIBLE * max(
            largest(probed.model.get_submodule(path).parameters(recurse=False)), _NEGLIGIBLE * overall
        )
        error = _relative(distance(f"model.{name}", parameter), max(_norm(theirs(parameter)), floor))
        # A module that was never called, such as a list, has its parameters used by one around it.
        caller = path
        while caller not in record.entries:
            caller = caller.rpartition(".")[0]
        order = record.entries[caller] - 0.5, list(record.entries).index(caller)
        findings.append((order, _Finding(path, f"gradient of '{own}'", error, _GRADIENT_SLACK)))
    for place, spot in enumerate(record.inputs):
        if spot in record.taps:
            number = record.taps[spot]
            error = _relative(
                distance(f"taps.{number}", probed.taps[number]) / PATTERNS**0.5, record.gradient_norms.get(spot, 0)
            )
            findings.append(((place, 0), _Finding(spot.module, "input's gradient", error, _GRADIENT_SLACK)))
    return (finding for _, finding in sorted(findings, reverse=True))


def _buffers(probed: Probed, ours: Mapping[str, Tensor]) -> Iterator[_Finding]:
    for name, buffer in probed.model.named_buffers():
        if f"model.{name}" in ours:
            path, _, own = name.rpartition(".")
            found, wanted = comparable(ours[f"model.{name}"]), comparable(buffer)
            yield _Finding(path, f"buffer '{own}'", _relative(_norm(found - wanted), max(_norm(wanted), _NEGLIGIBLE)))


def _last_gradients(trainer: Trainer) -> dict[str, Tensor]:
    """Under each of a parameter's names."""
    prefix = "optimizer.momentum_buffer."
    plan = trainer._plan
    buffers = [state for state in plan.states if state.names[0].startswith(prefix)]
    names = {state.names[0]: state.names for state in plan.states}
    values = trainer._pool.read(plan, buffers)
    return {
        name: value
        for state, value in zip(buffers, values, strict=True)
        for name in names[state.names[0].removeprefix(prefix)]
    }


def _eager(probed: Probed, batch: Batch, backward: bool) -> dict[str, Tensor]:
    args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.cpu().clone(), Forward(probed).arguments(batch))
    probed.zero_grad()
    with torch.enable_grad(), marking_checkpoints():
        outputs: dict[str, Tensor] = probed(*args, **kwargs)
        if probed.record.random is not None:
            raise Error(
                f"random numbers are drawn in or just before module '{probed.record.random}', and Lockstep's are not "
                "PyTorch's; dropout is switched off here, but other noise must be too, or come in with the batch"
            )
        if backward:
            outputs["loss"].backward()
    return outputs


def verify(model: nn.Module, batches: Iterable[Batch], *, tolerance: float = 1e-3, **options: Any) -> Verification:
    """Trains a copy of the model beside eager PyTorch, and reports the first module that differs.

    Each step compares every module's output, the gradients of its parameters and inputs, and its buffers. Both
    sides start each step from the same weights, with dropout off, and update by plain SGD.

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
    refuse_hooks(model)
    probed = Probed(copy.deepcopy(model).cpu())
    _eager(probed, first, backward=False)
    probed.model.load_state_dict(model.state_dict())
    probed.add_taps()

    options = {key: value for key, value in options.items() if key.replace("-", "_") not in _UPDATE_KEYS}
    globs = options.pop("recompute", [])
    recompute = [f"model.{glob}" for glob in ([globs] if isinstance(globs, str) else globs)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*no gradient reaches")
        trainer = compile(
            probed, first, **options, recompute=recompute, momentum=_MOMENTUM, group=["taps:lr=0"] * bool(probed.taps)
        )

    probed.load_state_dict(trainer.state_dict())  # Under mpirun, they are the first process's.
    largest, step = 0.0, 0
    for step, batch in enumerate(itertools.chain([first], remaining), 1):
        theirs = _eager(probed, batch, backward=True)
        trainer.step(batch)
        weights = trainer.state_dict()
        for finding in itertools.chain(
            _outputs(probed, theirs, trainer.metrics),
            _gradients(probed, _last_gradients(trainer)),
            _buffers(probed, weights),
        ):
            if finding.error > tolerance * finding.slack:
                return Verification(step, finding.module, finding.what, finding.error)
            largest = max(largest, finding.error)
        probed.load_state_dict(weights)
    return Verification(step, None, None, largest)
