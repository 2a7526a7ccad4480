class Error(RuntimeError):
    """Lockstep refused a model, a recipe, a batch or a file. The message says why."""


class ExportError(Error):
    """The model cannot be turned into a graph that means the same."""


class UnknownAttributeError(Error, AttributeError):
    """An attribute was set that would have no effect."""
