"""How a batch becomes forward's arguments, and what its tensors are called."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.utils import _pytree as pytree

from lockstep._errors import Error

Batch: TypeAlias = torch.Tensor | Sequence[Any] | Mapping[str, Any]
Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]
# An argument's name, and the keys and positions that lead from it to a leaf.
Place: TypeAlias = tuple[str, ...]


def _plain(value: Any) -> Any:
    """With dicts for other mappings, such as a tokenizer's, and tensors for other arrays."""
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, Mapping) and pytree.tree_is_leaf(value):
        value = dict(value)
    if not pytree.tree_is_leaf(value):
        return pytree.tree_map(_plain, value)
    return torch.as_tensor(value) if hasattr(value, "__dlpack__") else value


def _step(entry: Any) -> str:
    return str(next(getattr(entry, field) for field in ("key", "idx", "name") if hasattr(entry, field)))


class Forward:
    """A model's way of being called."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
        self._signature = inspect.signature(model.forward)

    def arguments(self, batch: Batch) -> Arguments:
        """A list is spread over the arguments and a dict over their names, unless forward takes it whole."""
        batch = _plain(batch)
        ways: list[Arguments] = [((batch,), {})]
        if isinstance(batch, Mapping):
            ways.insert(0, ((), dict(batch)))
        elif isinstance(batch, list | tuple):
            ways.insert(0, (tuple(batch), {}))
        elif not isinstance(batch, torch.Tensor) and pytree.tree_is_leaf(batch):
            raise Error(f"a batch must be a tensor, a list, a tuple or a dict, not a {type(batch).__name__}")
        if len(self._signature.parameters) != 1:
            ways = ways[:1]
        problems = []
        for args, kwargs in ways:
            try:
                self._signature.bind(*args, **kwargs)
            except TypeError as problem:
                problems.append(problem)
            else:
                return args, kwargs
        raise Error(f"the batch does not fit forward({', '.join(self._signature.parameters)}): {problems[0]}")

    def spelled_out(self, arguments: Arguments) -> inspect.Signature | None:
        """The signature with a parameter for each argument that goes to **kwargs; None if none does."""
        bound = self._signature.bind(*arguments[0], **arguments[1]).arguments
        parameters = list(self._signature.parameters.values())
        if (
            not parameters
            or parameters[-1].kind is not inspect.Parameter.VAR_KEYWORD
            or parameters[-1].name not in bound
        ):
            return None
        extra = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in bound[parameters.pop().name]]
        return self._signature.replace(parameters=parameters + extra)

    def leaves(self, arguments: Arguments) -> dict[Place, Any]:
        named: dict[str, Any] = {}
        for name, value in self._signature.bind(*arguments[0], **arguments[1]).arguments.items():
            spread = self._signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            named |= value if spread else {name: value}
        return {tuple(map(_step, path)): leaf for path, leaf in pytree.tree_flatten_with_path(named)[0]}


def name_of(place: Place) -> str:
    return "_".join(place)


def by_place(settings: Mapping[str, Any], leaves: Mapping[Place, Any], key: str) -> dict[Place, Any]:
    """Settings name one tensor, or an argument for all the tensors in it."""
    tensors = [place for place, leaf in leaves.items() if isinstance(leaf, torch.Tensor)]
    found: dict[Place, Any] = {}
    for name, setting in settings.items():
        places = [place for place in tensors if name in (place[0], name_of(place))]
        if not places:
            raise Error(f"{key} names '{name}', but the batch's tensors are {', '.join(map(name_of, tensors))}")
        found |= dict.fromkeys(places, setting)
    return found
