"""A recipe given as keyword arguments. The compiler checks its keys and values."""

import json
import numbers
from collections.abc import Mapping
from typing import Any, TypeAlias

from lockstep._errors import Error

# The size of each axis, as in {"tensor": 2} or "tensor=2"; or "auto".
Mesh: TypeAlias = Mapping[str, int] | str

_OPTIMIZERS_OWN = {"lr", "momentum", "nesterov", "beta1", "beta2", "eps", "weight_decay", "group"}
# The keys that the compiler may set or drop when the mesh is "auto".
_CHOSEN = "mesh", "zero", "micro_batch", "recompute", "shard"


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _pairs(key: str, value: Any) -> list[tuple[str, int | None]]:
    """From {"x": 1}, {"x": [1, 2]}, or as flags and files have it, "x=1"."""
    if isinstance(value, Mapping):
        pairs = [(name, axis) for name, axes in value.items() for axis in _listed(axes)]
    else:
        pairs = [str(text).rpartition("=")[::2] for text in _listed(value)]
    for name, axis in pairs:
        if not name or not (str(axis).isdecimal() or (key == "batch_axis" and axis in (None, "none"))):
            raise Error(f"{key} needs inputs with axes counted from 0, such as {{'x': 1}}, not {value!r}")
    return [(name, None if axis in (None, "none") else int(axis)) for name, axis in pairs]


def _settings(value: Any) -> list[str]:
    """From {"tensor": 2, "x": None}, the flag's ["tensor=2", "x=none"]. A table in TOML would lose their order."""
    if isinstance(value, Mapping):
        return [f"{name}={'none' if item is None else item}" for name, item in value.items()]
    return list(map(str, _listed(value)))


def _mesh_axes(mesh: Any) -> list[str]:
    """Equal for two spellings of one mesh."""
    axes = {axis for text in _settings(mesh) for axis in text.replace(" ", "").split(",")}
    return sorted(axes - {"none", "pipeline=1"})


def _toml(value: Any) -> str:
    if isinstance(value, bool | str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, numbers.Real):
        return repr(float(value))
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_toml(str(key))} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml, value)) + "]"
    raise Error(f"a recipe holds numbers, strings, booleans, lists and dicts, not {value!r}")


def as_toml(keys: Mapping[str, Any]) -> str:
    return "".join(f"{_toml(key)} = {_toml(value)}\n" for key, value in sorted(keys.items()))


class Recipe:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.keys = {key.replace("-", "_"): value for key, value in given.items() if value is not None}
        if self.keys.pop("eval", False):
            raise Error("a trainer needs no `eval`: its evaluate() compiles that plan")
        if self.keys.get("optimizer") == "traced" and (own := self.keys.keys() & _OPTIMIZERS_OWN):
            raise Error(f"{min(own)} is for a recipe's own optimizer; a torch.optim.Optimizer brings its own settings")
        self.batch_axes = dict(_pairs("batch_axis", self.keys.pop("batch_axis", [])))
        self.ragged: dict[str, list[int]] = {}
        for name, axis in _pairs("ragged", self.keys.pop("ragged", [])):
            self.ragged.setdefault(name, []).append(axis or 0)
        if "layout" in self.keys:
            raise Error("a trainer sets `layout` itself; use `shard` to say how a parameter is divided")
        self.context_axes = {
            name: axis or 0 for name, axis in _pairs("context_axis", self.keys.pop("context_axis", []))
        }
        self.keys |= {"mesh": _mesh_axes(self.keys.get("mesh", [])), "shard": _settings(self.keys.get("shard", []))}
        self.flags: list[str] = []  # what the compiler must know of the devices to choose a mesh
        groups = _listed(self.keys.get("group", []))
        # The compiler numbers the groups, and counts a repeated one where it stands last.
        self.keys["group"] = [group for place, group in enumerate(groups) if group not in groups[place + 1 :]]

    @property
    def leaves_mesh_open(self) -> bool:
        return "auto" in self.keys["mesh"]

    def settle(self, chosen: Mapping[str, Any]) -> None:
        """If the mesh was "auto", takes over the choices in a plan's recipe, since all later plans share its states."""
        if not self.leaves_mesh_open:
            return
        chosen = {key.replace("-", "_"): value for key, value in chosen.items()}
        self.keys = {key: value for key, value in self.keys.items() if key not in _CHOSEN}
        self.keys |= {key: chosen[key] for key in _CHOSEN if key in chosen}
        self.keys["mesh"], self.flags = _mesh_axes(chosen.get("mesh", [])), []
        if "context_axis" not in chosen:
            self.context_axes = {}

    def share_mesh(self, other: "Recipe") -> None:
        """For a trainer that uses the devices of the one with the `other` recipe."""
        if self.leaves_mesh_open:
            self.keys.setdefault("zero", other.keys.get("zero", 0))
        elif self.keys["mesh"] not in ([], other.keys["mesh"]):
            mesh = ",".join(other.keys["mesh"]) or "none"
            raise Error(f"with `share`, the mesh is that of the other trainer, which has {mesh}")
        self.keys["mesh"] = other.keys["mesh"]

    def globs(self) -> list[str]:
        """Of the groups, in order."""
        return [
            group["match"] if isinstance(group, Mapping) else group.rpartition(":")[0] for group in self.keys["group"]
        ]
