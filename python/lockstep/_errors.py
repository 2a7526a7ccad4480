class Error(RuntimeError):
    """Lockstep refused a model, a recipe, a batch or a file. The message says why."""


class ExportError(Error):
    """The model cannot be turned into a graph that means the same."""


class FixedSizeError(ExportError):
    """The model fixes a size that was to stay free."""


class OutOfMemoryError(Error):
    """A step or a plan needs more memory than a device has, or than `memory_limit` allows."""


class DataLossError(Error):
    """A checkpoint is damaged, or lacks a part."""


class UnknownAttributeError(Error, AttributeError):
    """An attribute was set that would have no effect."""
