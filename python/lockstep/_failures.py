"""Says why an export failed in the user's terms: their line, the cause and a remedy."""

import re
import traceback

from lockstep._errors import ExportError
from lockstep._tracing import users_line

# The first pattern that is found in the error's type and message applies.
_CAUSES = {
    r"GuardOnDataDependent|DataDependentOutput": (
        "Python needs the value of a tensor here, which is not known while exporting; "
        "choose with torch.where or a mask in place of `if`, and keep numbers as tensors"
    ),
    r"\.numpy\(\)|Cannot access data pointer|data_ptr": (
        "this reads a tensor's memory, which a plan cannot follow; use PyTorch's ops, or lockstep.assign for matching"
    ),
    r"specialized it to be|specialized it to a constant|Constraints violated": (
        "the model fixes a size that must stay free, for instance with len(x), int(), a Python loop over an axis, or "
        "a number in view(); use x.shape[0], or say in batch_axis or dynamic that the axis does not vary"
    ),
    r"in output, which is not a known type": (
        "forward returns something other than tensors in tuples, lists and dicts; "
        "for a model of transformers, set model.config.use_cache = False"
    ),
}


def place_of(error: BaseException) -> str:
    """The innermost frame of the model's, in the first of a chain of errors that has one."""
    cause = error.__cause__
    if cause is not None and (place := place_of(cause)):
        return place
    line = users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
    return "{}:{}: ".format(*line) if line else ""


def explained(error: Exception) -> ExportError:
    place = place_of(error)
    if isinstance(error, ExportError):
        return ExportError(f"{place}{error}")
    said = f"{type(error).__name__}: {error}".strip()
    cause = next(
        (cause for pattern, cause in _CAUSES.items() if re.search(pattern, said)), "the model cannot be exported"
    )
    return ExportError(f"{place}{cause}\nnote: PyTorch says " + "\n".join(said.splitlines()[:3]))
