"""lockstep.export."""

import os
import zipfile
from pathlib import Path

from torch import nn

from lockstep import _archive
from lockstep._batches import Batch
from lockstep._capture import checked, expect_evaluable
from lockstep._containers import Attributes
from lockstep._errors import Error, ExportError
from lockstep._trace import BatchAxes, Dynamic, Trace, trace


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


def export(
    model: nn.Module,
    example: Batch,
    path: str | os.PathLike[str],
    *,
    dynamic: Dynamic | None = None,
    batch_axis: BatchAxes | None = None,
    self_check: bool = True,
) -> None:
    """Writes the archive that `lockstep compile` takes: the model as it is, and as it is after `model.eval()`.

    Args:
        model: its forward takes a batch, and returns the loss first.
        example: a batch. Its values do not matter.
        path: the file to write, such as "model.pt2".
        dynamic: by input, the axes that vary besides the batch's, such as {"tokens": 1}.
        batch_axis: by input, the axis that holds the rows, if it is not 0; None if there is none.
        self_check: whether to run copies of the model and of its graph side by side, and refuse a difference.
    """
    _expect_replaceable(Path(path))
    how = model, example, dynamic or {}, batch_axis or {}
    training = checked(trace(*how), self_check)
    evaluation: Trace | str | None = None
    if _depends_on_mode(training):
        try:
            evaluation = checked(trace(*how, evaluating=True), self_check, backward=False)
            expect_evaluable(training.assignments.lost(), evaluation)
        except ExportError as error:
            evaluation = str(error)
    _archive.write(training, evaluation, Path(path))
