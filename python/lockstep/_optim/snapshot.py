"""An optimiser's tables as JSON, in which each tensor is the name that it has in a checkpoint."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from lockstep._errors import Error
from lockstep._optim.tables import Constant, Key, Layout, Layouts, Nest, Slot, Tables

_KINDS: dict[str, Any] = {"dict": dict, "list": list, "tuple": tuple}


class _Foreign(Exception):
    pass


def _encoded(layout: Layout, values: Mapping[str, Any]) -> Any:
    if isinstance(layout, Nest):
        entries = [
            [_encoded(key, values), _encoded(item, values)] for key, item in zip(layout.keys, layout.items, strict=True)
        ]
        return {layout.kind.__name__: entries}
    if isinstance(layout, Slot):
        return {"tensor": layout.name} if layout.kind is Tensor else layout.kind(values[layout.name])
    if layout.value is None or type(layout.value) in (bool, int, float, str):
        return layout.value
    raise _Foreign(layout)


def _decoded(encoded: Any, tensor: Callable[[str], Tensor]) -> Any:
    if not isinstance(encoded, dict):
        return encoded
    ((kind, contents),) = encoded.items()
    if kind == "tensor":
        return tensor(contents)
    entries = {key: _decoded(item, tensor) for key, item in contents}
    return entries if kind == "dict" else _KINDS[kind](entries.values())


def snapshot(tables: Tables, layouts: Layouts, values: Mapping[str, Any]) -> dict[str, Any]:
    """Objects among the optimiser's settings and attributes are left out, as its `state_dict` leaves out attributes."""
    saved = []
    for key, layout in layouts.items():
        entries = []
        for name, item in zip(layout.keys, layout.items, strict=True):
            try:
                entries.append([_encoded(name, values), _encoded(item, values)])
            except _Foreign as foreign:
                constant: Constant = foreign.args[0]
                if key.parameter:
                    raise Error(
                        f"a checkpoint cannot hold the {type(constant.value).__name__} in '{constant.name}'; "
                        "call trainer.sync(), and save the model's and the optimizer's state_dict() with torch.save"
                    ) from None
        saved.append([*key, {"dict": entries}])
    return {"class": type(tables.optimizers[0]).__name__, "groups": len(tables.groups), "tables": saved}


def tensor_names(encoded: Any) -> set[str]:
    names: set[str] = set()
    for _, _, table in encoded["tables"]:
        _decoded(table, names.add)  # type: ignore[arg-type]
    return names


def mismatch(tables: Tables, encoded: Any) -> str | None:
    """Why the snapshot is not of such an optimiser, if it is not."""
    if encoded["class"] != (own := type(tables.optimizers[0]).__name__):
        return f"its optimizer was {encoded['class']}, not {own}"
    if encoded["groups"] != len(tables.groups):
        return f"its optimizer had {encoded['groups']} parameter groups, not {len(tables.groups)}"
    lost = (name for _, name, _ in encoded["tables"] if name and name not in tables.parameters)
    return next((f"its optimizer trained '{name}', which this one does not" for name in lost), None)


def decode(tables: Tables, encoded: Any, read: Callable[[str], Tensor]) -> dict[Key, dict[Any, Any]]:
    """The contents for the tables. As in torch.optim, tensors other than counters go to their parameters' devices."""
    contents, shared = {}, tables.shared()
    for prefix, name, table in encoded["tables"]:
        device = tables.parameters[name].device if name else None
        entries = _decoded(table, lambda slot, device=device: x.to(device) if (x := read(slot)).dim() else x)  # type: ignore[misc]
        contents[Key(prefix, name)] = shared.get(Key(prefix, name), {}) | entries
    return contents
