"""lockstep.export."""

import dataclasses
import os
import warnings
import zipfile
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from lockstep import _archive
from lockstep._axes import BatchAxes, Dynamic, batch_axes, listed_axes
from lockstep._batches import Batch, Forward, Loss
from lockstep._capture import checked, expect_evaluable
from lockstep._containers import Attributes
from lockstep._errors import Error, ExportError
from lockstep._meta import first_on_meta
from lockstep._optim.binding import OptimizerBinding
from lockstep._optim.graph import Untraceable
from lockstep._optim.serialize import serialize
from lockstep._refusals import refuse_sparse_gradients
from lockstep._request import Request, current_autocast
from lockstep._tensor_mode import registered_tensors
from lockstep._trace import TRACING, Trace, trace


def _depends_on_mode(training: Trace) -> bool:
    """Whether `model.eval()` could change the graph."""
    return any(
        getattr(module, method).__func__ is not getattr(nn.Module, method)
        for module in training.model.modules()
        for method in ("train", "eval")
        if method not in vars(module)
    ) or any(
        isinstance(container, Attributes) and key in ("training", "train", "eval") and container.before.get(key)
        for container, key in training.state.reads()
    )


def _expect_replaceable(path: Path) -> None:
    if path.suffix == ".pt2" or not path.is_file() or not path.stat().st_size:
        return
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("/archive_format") for name in archive.namelist()):
                return
    raise Error(f"cannot write {path}: a file that is no exported model is there; choose another name, or remove it")


def _update_of(optimizer: OptimizerBinding, training: Trace) -> _archive.SerializedUpdate:
    with TRACING:
        update = optimizer.trace(training.parameters, training.given_gradients(), training.conditional).update
    try:
        if update.refusal:
            raise Untraceable(update.refusal)
        return serialize(update, optimizer.values | dict.fromkeys(update.selectors, next(iter(update.layouts))))
    except Untraceable as error:
        raise ExportError(
            f"{type(optimizer.optimizer).__name__} cannot be traced, since {error}; train with lockstep.compile, "
            "which lets it step in PyTorch"
        ) from None


def export(
    model: nn.Module,
    example: Batch,
    path: str | os.PathLike[str],
    *,
    optimizer: Optimizer | None = None,
    loss: Loss | None = None,
    dynamic: Dynamic | None = None,
    batch_axis: BatchAxes | None = None,
    self_check: bool = True,
) -> None:
    """Writes the archive that `lockstep compile` takes: the model as it is, and as it is after `model.eval()`.

    If any weight is on the `meta` device, the archive holds no weights, and compiles with `--no-weights`.

    Args:
        model: without `loss`, its forward takes a batch and returns the loss first.
        example: a batch. Its values only choose the sides of branches on values.
        path: the file to write, such as "model.pt2".
        optimizer: its update is stored too, with its settings and its state as they are now.
        loss: `loss(model, batch)`, for a model that does not compute its own.
        dynamic: by input, the axes that vary besides the batch's, such as {"tokens": 1}.
        batch_axis: by input, the axis that holds the rows, if it is not 0; None if there is none.
        self_check: whether to run copies of the model and of its graph side by side, and refuse a difference.
    """
    _expect_replaceable(Path(path))
    if not (optimizer is None or isinstance(optimizer, Optimizer)):
        raise Error(
            f"optimizer must be a torch.optim.Optimizer, not {optimizer!r:.60}; a name goes to `lockstep compile "
            "--optimizer`"
        )
    forward, binding = Forward(model, loss), OptimizerBinding(optimizer) if optimizer else None
    if optimizer:
        refuse_sparse_gradients(model, optimizer)
    if self_check and (name := first_on_meta(registered_tensors(model))):
        warnings.warn(
            f"the self-check cannot run, since '{name}' is on the meta device; to have the graph compared with the "
            "model, export a smaller one that has values",
            stacklevel=2,
        )
        self_check = False
    leaves = forward.leaves(example)
    rows, free = batch_axes(batch_axis or {}, leaves, "batch_axis"), listed_axes(dynamic or {}, leaves, "dynamic")
    request = Request(
        forward, example, rows, free, autocast=current_autocast(), parameters=binding.parameters() if binding else None
    )
    training = checked(trace(request), self_check)
    request = dataclasses.replace(training.request, evaluating=True)
    evaluation: Trace | str | None = None
    if _depends_on_mode(training):
        try:
            evaluation = checked(trace(request), self_check, backward=False)
            expect_evaluable(training.assignments.lost(), evaluation)
        except ExportError as error:
            evaluation = str(error)
    _archive.write(training, evaluation, _update_of(binding, training) if binding else None, Path(path))
