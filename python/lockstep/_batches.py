"""How a model is called on a batch, and what the batch's tensors are called."""

import copy
import inspect
import keyword
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import nn

from lockstep import _trees
from lockstep._containers import is_value
from lockstep._errors import Error
from lockstep._tracing import replaced
from lockstep._trees import Place

Batch: TypeAlias = Any
Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]
Loss: TypeAlias = Callable[[Any, Any], Any]
# Each place starts with the name of an argument.
Leaves: TypeAlias = dict[Place, Any]

_Parameter = inspect.Parameter
# The key of the argument that is the whole batch.
_WHOLE = None


def _as_forward(function: Loss) -> Loss:
    """PyTorch records the lines of only those functions that have this name."""
    if not isinstance(function, types.FunctionType):
        return function
    code = function.__code__.replace(co_name="forward")
    renamed = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    renamed.__kwdefaults__ = function.__kwdefaults__
    return renamed


def _from_numpy(array: Any) -> torch.Tensor:
    return array if isinstance(array, torch.Tensor) else torch._C._VariableFunctions.from_numpy(array)


def _is_name(key: Any) -> bool:
    return isinstance(key, str) and key.isidentifier() and not keyword.iskeyword(key)


class Forward:
    """A model, and the user's `loss` function if they have one."""

    def __init__(self, model: nn.Module, loss: Loss | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
        if loss is not None:
            try:
                inspect.signature(loss.forward if isinstance(loss, nn.Module) else loss).bind(model, None)
            except TypeError:
                raise Error("loss must be a function of the model and the batch: loss(model, batch)") from None
            if isinstance(loss, nn.modules.loss._Loss):
                raise Error(
                    "loss takes the model and the batch; write lambda model, batch: criterion(model(batch[0]), "
                    "batch[1])"
                )
        self.model, self.loss = model, loss and _as_forward(loss)
        self._signature = None if loss else inspect.signature(model.forward)
        self._known: dict[tuple[bool, tuple[Any, ...]], dict[Any, Place]] = {}

    def around(self, module: nn.Module) -> "Forward":
        """For a module that takes the whole batch, which keeps its names."""
        outer = copy.copy(self)
        outer.model, outer.loss = module, lambda model, batch: model(batch)
        return outer

    def __call__(self, batch: Batch) -> Any:
        # What is wrapped in torch.compile runs as it is written, and the batch's arrays are tensors already.
        with torch.compiler.set_stance("force_eager"), replaced(torch, "from_numpy", _from_numpy):
            if self.loss:
                return self.loss(self.model, batch)
            args, kwargs = self._arguments(batch, lambda child, _: child)
            return self.model._call_impl(*args, **kwargs)

    def leaves(self, batch: Batch) -> Leaves:
        leaves: Leaves = {}
        places = self._places(batch)
        if _WHOLE in places:
            _trees.add_leaves(batch, places[_WHOLE], leaves)
        else:
            for key, child in _trees.children(batch) or ():
                _trees.add_leaves(child, places[key], leaves, (id(batch),))
        return leaves

    def rebuilt(self, batch: Batch, changes: Mapping[Place, Any]) -> Batch:
        """A batch of new containers, with these leaves in place of its own."""
        leaves, places, made = self.leaves(batch) | dict(changes), self._places(batch), dict[int, Any]()
        if _WHOLE in places:
            return _trees.rebuilt(batch, places[_WHOLE], leaves, made)
        return _trees.with_children(batch, lambda key, child: _trees.rebuilt(child, places[key], leaves, made), made)

    def map_tensors(self, batch: Batch, function: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
        return self.rebuilt(batch, {place: function(x) for place, x in tensors_of(self.leaves(batch)).items()})

    def for_export(self, batch: Batch, leaves: Leaves) -> tuple[Arguments, inspect.Signature]:
        """The arguments that stand for the batch in an archive, and a signature that names each."""
        args, kwargs = self._arguments(batch, lambda child, place: _trees.plain(child, place, leaves, (id(batch),)))
        parameters = list(self._signature.parameters.values()) if self._signature else []
        if not self._signature and args:
            parameters = [_Parameter("batch", _Parameter.POSITIONAL_OR_KEYWORD)]
        # PyTorch cannot match dynamic shapes with arguments that go to **kwargs.
        parameters = [x for x in parameters if x.kind is not _Parameter.VAR_KEYWORD]
        named = {x.name for x in parameters}
        extra = [_Parameter(name, _Parameter.KEYWORD_ONLY) for name in kwargs if name not in named]
        return (args, kwargs), inspect.Signature(parameters + extra)

    def _arguments(self, batch: Batch, convert: Callable[[Any, Place], Any]) -> Arguments:
        places = self._places(batch)
        if _WHOLE in places:
            return (convert(batch, places[_WHOLE]),), {}
        values = {key: convert(child, places[key]) for key, child in _trees.children(batch) or ()}
        return (tuple(values.values()), {}) if isinstance(batch, list | tuple) else ((), values)

    def _places(self, batch: Batch) -> dict[Any, Place]:
        """Of the arguments, by the keys of the batch's children."""
        items = _trees.children(batch)
        if (
            items is None
            and not isinstance(batch, torch.Tensor)
            and (is_value(batch) or not hasattr(batch, "__dlpack__"))
        ):
            raise Error(
                f"a batch must be a tensor, or a container or an object that holds some, not a {type(batch).__name__}"
            )
        form = isinstance(batch, Mapping | list | tuple), tuple(key for key, _ in items or ())
        if form not in self._known:
            self._known[form] = self._spread(batch, *form)
        return self._known[form]

    def _spread(self, batch: Batch, is_collection: bool, keys: tuple[Any, ...]) -> dict[Any, Place]:
        """A list goes over the arguments and a dict over their names, unless forward takes it whole."""
        positional = isinstance(batch, list | tuple)
        if self._signature is None:
            named = keys and not positional and all(map(_is_name, keys))
            return {key: (key,) for key in keys} if named else {_WHOLE: ("batch",)}
        whole: tuple[tuple[Any, ...], tuple[Any, ...]] = (_WHOLE,), ()
        ways = [whole]
        if keys or is_collection:
            spread = (keys, ()) if positional else ((), keys)
            ways = [spread, whole][: 1 + (len(self._signature.parameters) == 1)] if is_collection else [whole, spread]
        problems = []
        for args, names in ways:
            try:
                bound = self._signature.bind(*args, **dict.fromkeys(names)).arguments
            except TypeError as problem:
                problems.append(problem)
                continue
            places: list[Place] = []
            for name, value in bound.items():
                many = self._signature.parameters[name].kind is _Parameter.VAR_POSITIONAL
                places += [(name, str(place)) for place in range(len(value))] if many else [(name,)]
            return dict(zip(args, places, strict=False)) | {name: (name,) for name in names}
        raise Error(
            f"the batch does not fit forward({', '.join(self._signature.parameters)}): {problems[0]}; "
            "if the loss is computed outside the model, pass loss=lambda model, batch: ..."
        )


def tensors_of(leaves: Mapping[Place, Any]) -> dict[Place, torch.Tensor]:
    return {place: leaf for place, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}


def name_of(place: Place) -> str:
    return "_".join(place)


def by_place(settings: Mapping[str, Any], leaves: Mapping[Place, Any], key: str | None) -> dict[Place, Any]:
    """Settings name one tensor, or an argument for all the tensors in it. With a `key`, each must name some."""
    tensors = list(tensors_of(leaves))
    found: dict[Place, Any] = {}
    for name, setting in settings.items():
        places = [place for place in tensors if name in (place[0], name_of(place))]
        if key and not places:
            raise Error(f"{key} names '{name}', but the batch's tensors are {', '.join(map(name_of, tensors))}")
        found |= dict.fromkeys(places, setting)
    return found
