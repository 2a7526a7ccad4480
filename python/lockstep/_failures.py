"""Says why an export failed in the user's terms: their line, the cause and a remedy."""

import re
import traceback
from collections.abc import Mapping
from typing import Any

from lockstep._errors import Error, ExportError, FixedSizeError
from lockstep._tracing import users_line

_FIXES_SIZE = r"specialized it to be|specialized it to a constant|Constraints violated"
# The first pattern that is found in the error's type and message applies.
_CAUSES = {
    r"GuardOnDataDependent|DataDependentOutput": (
        "this needs a number that comes from a tensor's values, in a form that a plan cannot follow; "
        "keep it as a tensor, and choose with torch.where or a mask"
    ),
    r"\.numpy\(\)|Cannot access data pointer|data_ptr": (
        "this reads a tensor's memory, which a plan cannot follow; use PyTorch's ops, or lockstep.assign for matching"
    ),
    r"different devices (meta, cpu|cpu, meta)|device (meta|cpu) is not on the expected device (meta|cpu)": (
        "this uses a tensor on the meta device that is no parameter or buffer, so that no file of weights will give "
        "its value; make it on the CPU"
    ),
    r"TensorWrapper|BatchedTensorImpl": "a plan cannot follow the transforms of torch.func; use torch.autograd.grad",
    r"Sym\w+\.__format__": "a plan cannot format a number; return it beside the loss, and read trainer.metrics",
    _FIXES_SIZE: (
        "the model fixes a size that must stay free, for instance with a Python loop over an axis, or "
        "a number in view(); use lockstep.scan or x.shape[0], or say in batch_axis or dynamic that the axis "
        "does not vary"
    ),
}
# By a library's function that cannot be traced, the setting that turns it off.
_SETTINGS = dict.fromkeys(
    ("_compute_mask_indices", "_mask_hidden_states", "_mask_input_features"),
    "this is SpecAugment, which draws its masks with NumPy, so that a plan would repeat one draw at every step; "
    "set model.config.apply_spec_augment = False",
)


def place_of(error: BaseException) -> str:
    """The innermost frame of the model's, in the first of a chain of errors that has one."""
    cause = error.__cause__
    if cause is not None and (place := place_of(cause)):
        return place
    line = users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
    return "{}:{}: ".format(*line) if line else ""


def explained(error: Exception, sizes: Mapping[str, Any]) -> ExportError:
    """`sizes` has the example's value for each of PyTorch's symbols."""
    place = place_of(error)
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name in _SETTINGS:
            return ExportError(place + _SETTINGS[frame.f_code.co_name])
    if isinstance(error, Error):
        return ExportError(f"{place}{error}")
    said = f"{type(error).__name__}: {error}".strip()
    pattern = next((pattern for pattern in _CAUSES if re.search(pattern, said)), None)
    kind = FixedSizeError if pattern == _FIXES_SIZE else ExportError
    if pattern:
        return kind(place + _CAUSES[pattern])
    # The rest of PyTorch's own messages is advice on its tracer.
    own = re.split(
        r"(?i)\n\n|[^.\n]*(?:(?:file|open|submit) an? (?:github )?(?:issue|bug)|report a bug|draft_export)", said
    )[0]
    own = re.sub(r"\bs\d+\b", lambda symbol: str(sizes.get(symbol[0], symbol[0])), own)
    return kind(f"{place}the model cannot be traced: " + "\n".join(own.splitlines()[:3]))
