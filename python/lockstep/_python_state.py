"""Records the Python state that one call of a model reaches: what it read, and what it changed.

Attributes are followed as forward reads them, so a reference to a data set or a logger costs nothing until it is used.
From there the walk goes through containers, closures and the global variables of the user's functions.
"""

import argparse
import collections
import contextlib
import dis
import functools
import hashlib
import pickle
import random
import sys
import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from lockstep import _containers
from lockstep._containers import ABSENT, Attributes, Container, is_value, same
from lockstep._tracing import is_installed, replaced

_REGISTRIES = "_parameters", "_buffers", "_modules"
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator
_METHODS = types.MethodType, types.BuiltinMethodType
# The objects of these packages are not looked into, apart from the plain records.
_OPAQUE = {*sys.stdlib_module_names, "lockstep", "numpy", "sympy"}
_RECORDS = types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList
_TRACKERS = "__getattribute__", "__setattr__"


class Change(NamedTuple):
    container: Container
    key: Hashable
    old: Any
    new: Any
    carried: bool  # a later call may read the new value
    leaf: int | None = None  # where only one item of the entry is meant, its place among them

    @property
    def name(self) -> str:
        return self.container.name_of(self.key)

    def current(self) -> Any:
        entry = self.container.entries().get(self.key)
        leaves = pytree.tree_leaves(entry)
        return entry if self.leaf is None or self.leaf >= len(leaves) else leaves[self.leaf]


def _state_of(generator: Any) -> bytes | None:
    """None for the system's own, which has none."""
    return None if isinstance(generator, random.SystemRandom) else pickle.dumps(generator)


def _rewind(generator: Any, earlier: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(earlier.getstate())
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(earlier.get_state(legacy=False))
    else:
        getattr(generator, "bit_generator", generator).state = getattr(earlier, "bit_generator", earlier).state


def _globals_used(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _globals_used(constant)


def _is_users(kind: type | types.ModuleType) -> bool:
    module = kind if isinstance(kind, types.ModuleType) else sys.modules.get(kind.__module__)
    file = getattr(module, "__file__", None)
    return not is_installed(file) if file else getattr(module, "__name__", "__main__") == "__main__"


class PythonState:
    def __init__(self) -> None:
        self.containers: list[Container] = []
        self.tensors: dict[int, tuple[str, Tensor]] = {}  # by identity, under the first name that led to each
        self.iterators: list[str] = []  # Python's own, whose state cannot be seen
        self._generators: list[tuple[str, Any, Any]] = []
        self._seen: dict[int, Any] = {}
        self._objects: dict[int, Attributes] = {}  # by the identity of __dict__, which the tracer's proxies share
        self._variables: dict[int, _containers.Variables] = {}
        self._functions: list[types.FunctionType] = []
        self._names: set[str] = set()  # all that those functions mention
        self._tracked: set[type] = set()
        self._undo = contextlib.ExitStack()
        self._walking = False

    @contextlib.contextmanager
    def watching(self, roots: Mapping[str, Any]) -> Iterator[None]:
        """The walk starts from these, under their names."""
        with self._undo:
            for name, root in roots.items():
                self._walk(self._visit, name, root)
            yield

    def changes(self, original: Callable[[Any], Any] = lambda thing: thing) -> list[Change]:
        found = []
        for container in self.containers:
            now = container.entries()
            uses = container.first_uses if isinstance(container, Attributes) else {}
            for key in container.before | now:
                old, new = container.before.get(key, ABSENT), now.get(key, ABSENT)
                if not same(old, new, original):
                    found.append(Change(container, key, old, new, uses.get(key, True)))
        return found

    def drawn_from(self) -> list[str]:
        """The generators of Python's and NumPy's that have been used."""
        return [name for name, generator, state in self._generators if state is None or _state_of(generator) != state]

    def restore(self) -> None:
        for container in self.containers:
            container.restore()
        for _, generator, state in self._generators:
            if state is not None:
                _rewind(generator, pickle.loads(state))

    def replace_values(self, original: Callable[[Any], Any]) -> None:
        """Puts the model's own tensors where traced ones were seen."""
        for container in self.containers:
            container.before = {key: original(value) for key, value in container.before.items()}

    def reads(self) -> Iterator[tuple[Container, Hashable]]:
        for container in self.containers:
            keys = container.keys_read()
            yield from ((container, key) for key in (container.before if keys is None else keys))

    def digest(self) -> bytes:
        """Of the code that was reached and the plain values that were read."""
        digest = hashlib.sha256()
        for function in self._functions:
            code = function.__code__
            digest.update(code.co_code + repr([code.co_names, *filter(is_value, code.co_consts)]).encode())
        for container, key in self.reads():
            if is_value(value := container.before.get(key, ABSENT)):
                digest.update(repr(value).encode())
        return digest.digest()

    # ---- Following forward's reads

    def _track(self, kind: type) -> bool:
        """False for a class that cannot be changed."""
        if kind in self._tracked:
            return True
        get, put = (getattr(kind, name) for name in _TRACKERS)

        def getter(thing: Any, name: str) -> Any:
            self._note(thing, name, read=True)
            return get(thing, name)

        def setter(thing: Any, name: str, value: Any) -> None:
            self._note(thing, name, read=False)
            put(thing, name, value)

        try:
            for name, tracker in zip(_TRACKERS, (getter, setter), strict=True):
                self._undo.enter_context(replaced(kind, name, tracker))
        except (TypeError, AttributeError):
            return False
        self._tracked.add(kind)
        return True

    def _note(self, thing: Any, name: str, read: bool) -> None:
        if self._walking:
            return
        attributes = self._objects.get(id(object.__getattribute__(thing, "__dict__")))
        if attributes is None or name in attributes.first_uses:
            return
        attributes.first_uses[name] = read
        if read:
            self._walk(self._visit_attribute, attributes, type(thing), name)

    def _walk(self, visit: Callable[..., None], *arguments: Any) -> None:
        self._walking = True
        try:
            visit(*arguments)
        finally:
            self._walking = False

    def _visit_attribute(self, attributes: Attributes, kind: type, name: str) -> None:
        if name == "__dict__" and not issubclass(kind, nn.Module):
            for key in attributes.before.keys() - attributes.first_uses.keys():
                attributes.first_uses[key] = True
                self._visit_attribute(attributes, kind, key)
        elif name in attributes.before:
            self._visit(attributes.name_of(name), attributes.before[name])
        else:
            self._visit_inherited(kind, name)

    def _visit_inherited(self, kind: type, name: str) -> None:
        """In every base, since super() is not seen."""
        for base in kind.__mro__:
            if name not in vars(base) or name in _TRACKERS or base.__module__.startswith(("torch.", "builtins")):
                continue
            if _is_users(base) and not name.startswith("__"):
                self._names.add(name)
                self._visit_variable(base.__name__, base, name)
            elif callable(vars(base)[name]):
                self._visit(name, vars(base)[name])

    # ---- The walk

    def _add(self, container: Container) -> None:
        self.containers.append(container)
        for key, value in container.before.items():
            if not is_value(value):
                self._visit(container.name_of(key), value)

    def _visit(self, name: str, thing: Any) -> None:
        if is_value(thing) or thing is ABSENT or isinstance(thing, _containers.SYMBOLIC) or id(thing) in self._seen:
            return
        self._seen[id(thing)] = thing
        match thing:
            case Tensor():
                self.tensors[id(thing)] = name, thing
            case nn.Module():
                self._visit_module(name, thing)
            case dict():
                self._add(_containers.Items(name, thing))
            case list() | collections.deque():
                self._add(_containers.Elements(name, thing))
            case set():
                self._add(_containers.Set(name, thing))
            case np.ndarray() if not thing.dtype.hasobject:
                self._add(_containers.Array(name, thing))
            case tuple():
                for place, item in enumerate(thing):
                    self._visit(f"{name}[{place}]", item)
            case functools.partial():
                self._visit(name, (thing.func, *thing.args, *thing.keywords.values()))
            case types.MethodType() | types.BuiltinMethodType() | staticmethod() | classmethod() | property():
                for part in "__self__", "__func__", "fget":
                    self._visit(name, getattr(thing, part, None))
            case types.FunctionType():
                self._visit_function(thing)
            case functools._lru_cache_wrapper():
                self._add(_containers.Memo(f"the cache of {getattr(thing, '__name__', name)}", thing))
                self._visit(name, thing.__wrapped__)
            case type():
                self._visit_class(thing)
            case _ if isinstance(thing, _GENERATORS):
                self._generators.append((name, thing, _state_of(thing)))
            case Iterator() if not hasattr(thing, "__dict__"):
                self.iterators.append(name)
            case _ if isinstance(thing, _RECORDS) or type(thing).__module__.partition(".")[0] not in _OPAQUE:
                self._visit_object(name, thing)

    def _visit_module(self, name: str, module: nn.Module) -> None:
        self._track(nn.Module)
        attributes = self._objects[id(vars(module))] = Attributes(name, vars(module))
        self.containers.append(attributes)
        self._visit(name, type(module))
        for registry in (vars(module)[key] for key in _REGISTRIES):
            self._seen[id(registry)] = registry
            if isinstance(registry, dict):
                self._add(_containers.Members(name, registry))

    def _visit_object(self, name: str, thing: Any) -> None:
        if hasattr(type(thing), "__slots__"):
            self._add(_containers.Slots(name, thing))
        if not isinstance(getattr(thing, "__dict__", None), dict):
            return
        if self._track(type(thing)):
            self._objects[id(vars(thing))] = attributes = Attributes(name, vars(thing))
            self.containers.append(attributes)
        else:
            self._add(_containers.Members(name, vars(thing)))
        for special in "__call__", "__getattr__", "__getitem__":
            self._visit_inherited(type(thing), special)

    def _visit_class(self, kind: type) -> None:
        for base in filter(_is_users, kind.__mro__):
            for name, value in list(vars(base).items()):
                if not (callable(value) or hasattr(value, "__get__") or name.startswith(("__", "_abc_"))):
                    self._visit_variable(base.__name__, base, name)
                elif issubclass(kind, torch.autograd.Function) and name in ("forward", "backward"):
                    self._visit(name, value)

    def _visit_variable(self, scope: str, owner: Any, name: str) -> None:
        if id(owner) not in self._variables:
            self._variables[id(owner)] = _containers.Variables(scope, owner, self._names)
            self.containers.append(self._variables[id(owner)])
        variables = self._variables[id(owner)]
        variables.add(name)
        self._visit(variables.name_of(name), variables.before[name])

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        self._visit("", getattr(function, "__wrapped__", None))
        if (function.__module__ or "").partition(".")[0] in {*_OPAQUE, "torch"}:
            return
        self._functions.append(function)
        self._names.update(code.co_names)
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        if is_installed(code.co_filename):
            # A library's own variables are caches and registries, which change for reasons of its own.
            held = {name: _containers.Cell(name, cell).before.get(None) for name, cell in cells}
            for name, value in (held | {name: function.__globals__.get(name) for name in code.co_names}).items():
                owner = value.__self__ if isinstance(value, _METHODS) else value
                if isinstance(owner, _GENERATORS) or (name in held and isinstance(value, types.FunctionType)):
                    self._visit(name, value)
            return
        for name, cell in cells:
            if name != "__class__" and id(cell) not in self._seen:
                self._seen[id(cell)] = cell
                self._add(_containers.Cell(name, cell))
        self._visit(f"a default of {function.__name__}", function.__defaults__)
        self._visit(f"a default of {function.__name__}", function.__kwdefaults__)
        self._add(_containers.Members(function.__name__, vars(function)))
        for name in _globals_used(code):
            self._names.add(name)
            self._visit_variable("", function.__globals__, name)
            module = function.__globals__.get(name)
            if isinstance(module, types.ModuleType) and _is_users(module):
                for attribute in filter(vars(module).__contains__, code.co_names):
                    self._visit_variable(name, vars(module), attribute)
