"""Records what one call of an optimiser's `step` does to tensors.

The parameters stay the real ones, since optimisers look them up by identity; each op gets their stand-ins. A number
that changes cannot pass through PyTorch's C++, so an unlikely plain number goes in its place, and is recognised where
the op comes out of the dispatcher.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from lockstep._conversions import Conversions, builtin_of
from lockstep._optim.graph import TRUTH, Graph, Node, Type, Untraceable, View, aten
from lockstep._optim.symbols import Memory, Number, Traced, refuse_plain_number, type_of

GRADIENT = "gradient of "

_TENSOR: Any = Tensor
_OF_THE_PARAMETER = _TENSOR.requires_grad.__get__, _TENSOR.is_leaf.__get__, Tensor.__hash__
_READING_MEMORY = Tensor.data_ptr, Tensor.numpy, Tensor.tolist, Tensor.untyped_storage, Tensor.__array__
# They say where a tensor lies, which is the plan's choice.
_PLACING = "layout", "device", "pin_memory", "memory_format", "non_blocking"
_FOREACH_NAMES = {"maximum": "clamp_min", "minimum": "clamp_max"}


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Several times quicker than PyTorch's tree_map."""
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, item) for item in value)
    if type(value) is dict:
        return {key: _mapped(function, item) for key, item in value.items()}
    return function(value)


def _for_each(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """torch._foreach_*, one tensor at a time."""
    plain = name.removesuffix("_")
    name = name.replace(plain, _FOREACH_NAMES.get(plain, plain))
    results = []
    for place in range(max(len(x) for x in args if isinstance(x, list | tuple))):
        first, *rest = (x[place] if isinstance(x, list | tuple) else x for x in args)
        own = {key: x[place] if isinstance(x, list | tuple) else x for key, x in kwargs.items()}
        if plain in ("addcmul", "addcdiv") and (len(rest) > 2 or "scalars" in own):
            own["value"] = rest.pop() if len(rest) > 2 else own.pop("scalars")
        function = (
            torch.linalg.vector_norm
            if plain == "norm"
            else getattr(Tensor if name != plain and name.endswith("_") else torch, name, None)
        )
        results.append((function or getattr(Tensor, name))(first, *rest, **own))
    return results


class Tracer:
    """For one run. `decide` answers its branches, and `types` keeps what other runs have learnt of results' types."""

    def __init__(
        self,
        graph: Graph,
        conversions: Conversions,
        names: Mapping[int, str],
        with_gradients: set[str],
        decide: Callable[[Node], bool],
        types: dict[Any, Any],
    ) -> None:
        self.graph, self.conversions, self.decide = graph, conversions, decide
        self.parameters: dict[str, Traced] = {}  # those that the step has used
        self._names, self._with_gradients, self._types = names, with_gradients, types
        self._gradients: dict[str, Traced | None] = {}
        self._disguised: dict[Any, Number] = {}  # by the plain number that goes in its place
        self._recognised: set[Any] = set()

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with _Dispatch(self), _Functions(self):
            yield

    def input(self, name: str, like: Tensor, device: torch.device) -> Traced:
        return Traced.of(Memory(self.graph.input(name, type_of(like))), like, device)

    # ---- Python's functions

    def call(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name.startswith("_foreach_"):
            with _Functions(self):
                return _for_each(name.removeprefix("_foreach_"), args, kwargs)
        if func in _OF_THE_PARAMETER:
            return func(*args, **kwargs)
        if func in (_TENSOR.grad.__get__, _TENSOR.grad.__set__) and id(args[0]) in self._names:
            return self._gradient(*args)
        given = args
        args, kwargs = _mapped(self._resolve, (tuple(args), kwargs))
        if (special := self._special(func, args, kwargs)) is not NotImplemented:
            return special
        self._disguised, self._recognised = {}, set()
        args, kwargs = _mapped(self._disguise, (args, kwargs))
        if isinstance(out := kwargs.pop("out", None), Tensor):
            result = out.copy_(func(*args, **kwargs))
        else:
            result = func(*args, **kwargs)
        if self._disguised.keys() - self._recognised:
            raise Untraceable(f"it gives {name} a number that changes, where that needs a fixed one")
        return given[0] if args and result is args[0] else result

    def _special(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        first = args[0] if args else None
        if func == _TENSOR.data.__get__:
            return args[0].detach()
        if func == _TENSOR.data.__set__:
            if type_of(args[0]) != type_of(args[1]):
                raise Untraceable("it changes a tensor's shape or type through .data")
            return args[0].write(self.graph, args[1].read(self.graph))
        if func is Tensor.item:
            return self._item(args[0])
        if func in (Tensor.__bool__, Tensor.is_nonzero):
            return self.decide(self.graph.cast(self.graph.reshape(args[0].read(self.graph), ()), torch.bool))
        if func in (Tensor.__float__, Tensor.__int__, Tensor.__index__):
            refuse_plain_number(self, func.__name__.strip("_"))
        if func in _READING_MEMORY:
            raise Untraceable(f"it calls Tensor.{func.__name__}")
        if func in (torch.tensor, torch.as_tensor) and type(first) is Number:
            dtype = kwargs.get("dtype") or (torch.int64 if first.whole else torch.get_default_dtype())
            return self._scalar(first.value, dtype, torch.device(kwargs.get("device") or "cpu"))
        if func is torch.tensor and isinstance(first, Traced):
            return first.to(kwargs.get("device"), kwargs.get("dtype"), copy=True)
        if func is Tensor.__setitem__ and type(args[2]) is Number:
            return func(args[0], args[1], self._scalar(args[2].value, args[0].dtype, args[0].device))
        return NotImplemented

    def _resolve(self, thing: Any) -> Any:
        if not isinstance(thing, Tensor) or isinstance(thing, Traced):
            return builtin_of(thing)
        name = self._names.get(id(thing))
        if name is None:
            raise Untraceable("it uses a tensor that is neither one of its parameters nor in its state")
        if name not in self.parameters:
            self.parameters[name] = self.input(name, thing, thing.device)
        return self.parameters[name]

    def _gradient(self, parameter: Tensor, *new: Traced | None) -> Traced | None:
        name = self._names[id(parameter)]
        if new:
            self._gradients[name] = new[0]
        elif name not in self._gradients:
            self._gradients[name] = (
                self.input(GRADIENT + name, parameter, parameter.device) if name in self._with_gradients else None
            )
        return self._gradients[name]

    def _item(self, tensor: Traced) -> Any:
        if tensor.numel() != 1:
            raise RuntimeError(f"a tensor of {tensor.numel()} elements is no number")
        scalar = self.graph.reshape(tensor.read(self.graph), ())
        if scalar.type == TRUTH:
            return self.decide(scalar)
        return Number(self, self.graph.cast(scalar, torch.float64), whole=not tensor.is_floating_point())

    def _scalar(self, value: Node, dtype: torch.dtype, device: torch.device) -> Traced:
        with _disable_current_modes():
            return Traced.of(Memory(self.graph.cast(value, dtype)), torch.empty((), dtype=dtype, device="meta"), device)

    def _disguise(self, thing: Any) -> Any:
        if type(thing) is not Number:
            return thing
        # float32 holds these exactly.
        plain = 7654321 + len(self._disguised) if thing.whole else (7654321 + len(self._disguised)) / 2**23
        self._disguised[plain] = thing
        return plain

    # ---- ATen's ops

    def dispatch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if func is aten._local_scalar_dense.default:  # A tensor was given where an op takes a number.
            return self._disguise(self._item(args[0]))
        if func is aten.lift_fresh.default:
            return self._literal(args[0])
        if {
            torch.Tag.nondeterministic_seeded,
            torch.Tag.inplace_view,
            torch.Tag.dynamic_output_shape,
            torch.Tag.data_dependent_output,
        } & set(func.tags):
            raise Untraceable(f"it calls {func}")
        formals = func._schema.arguments
        named = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
        arguments = tuple(
            (name, self._argument(value)) for name, value in named.items() if name not in _PLACING and value is not None
        )
        written = [formal.name for formal in formals if formal.alias_info and formal.alias_info.is_write]
        if written:
            return self._in_place(func, written, args[0], arguments)
        device = named.get("device") or next(
            (x.device for x in named.values() if isinstance(x, Tensor)), torch.device("cpu")
        )
        results = self._results(func, args, kwargs)
        likes = [results] if isinstance(results, Tensor) else list(results)
        types = tuple(map(type_of, likes))
        made = [self._result(func, args, arguments, types, place, like, device) for place, like in enumerate(likes)]
        return made[0] if isinstance(results, Tensor) else type(results)(made)

    def _result(
        self,
        func: Any,
        args: Sequence[Any],
        arguments: Any,
        types: tuple[Type, ...],
        place: int,
        like: Tensor,
        device: torch.device,
    ) -> Traced:
        if func in (aten.detach.default, aten.alias.default):
            return Traced.of(args[0].memory, like, device, args[0].views)
        if func._schema.returns[0].alias_info:
            return Traced.of(args[0].memory, like, device, (*args[0].views, View(func, arguments[1:], types, place)))
        if func in (aten.clone.default, aten._to_copy.default):
            value = self.graph.cast(arguments[0][1], like.dtype)
        elif func is aten._unsafe_view.default:
            value = self.graph.reshape(arguments[0][1], types[0].shape)
        else:
            value = self.graph.add(func, arguments, *types, result=place)
        return Traced.of(Memory(value), like, device)

    def _in_place(self, func: Any, written: list[str], target: Traced, arguments: Any) -> Traced:
        if written != [arguments[0][0]]:
            raise Untraceable(f"it calls {func}")
        source = arguments[1][1] if func is aten.copy_.default else None
        if isinstance(source, Node) and source.type.shape == target.shape:
            target.write(self.graph, self.graph.cast(source, target.dtype))
        else:
            target.write(self.graph, self.graph.add(func, arguments, type_of(target)))
        return target

    def _literal(self, tensor: Tensor) -> Traced:
        if tensor.numel() != 1:
            raise Untraceable("it makes a tensor of several given numbers")
        value = self._argument(tensor.item())
        scalar = (
            value.arguments[0][1] if isinstance(value, Node) else self.graph.constant(value, Type((), tensor.dtype))
        )
        node = self.graph.reshape(self.graph.cast(scalar, tensor.dtype), tuple(tensor.shape))
        return Traced.of(Memory(node), tensor, tensor.device)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(self._argument, value))
        if isinstance(value, Tensor):
            return (value if isinstance(value, Traced) else self._literal(value)).read(self.graph)
        if type(value) in (int, float) and value in self._disguised:
            self._recognised.add(value)
            return self.graph.item(self._disguised[value].value)
        if isinstance(value, complex):
            raise Untraceable("it computes with complex numbers")
        return value

    def _results(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """On the meta device."""

        def described(x: Any) -> Any:
            return (x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x

        def on_meta(x: Any) -> Any:
            return (
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") if isinstance(x, Tensor) else x
            )

        key = func, repr(_mapped(described, (args, kwargs)))
        if key not in self._types:
            args, kwargs = _mapped(on_meta, (args, kwargs))
            takes_device = any(formal.name == "device" for formal in func._schema.arguments)
            self._types[key] = func(*args, **kwargs | ({"device": "meta"} if takes_device else {}))
        return self._types[key]


class _Functions(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self._tracer.call(func, args, kwargs or {})


class _Dispatch(TorchDispatchMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            return self._tracer.dispatch(func, args, kwargs or {})
