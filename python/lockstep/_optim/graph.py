"""The graph of an update. Nothing in it is written to, and equal computations are one node."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch

aten = torch.ops.aten

# Besides ATen's ops, of which an in-place one here works on a copy:
INPUT = "input"  # the state or gradient that has a `name`
ITEM = "item"  # the Python number in a scalar
WRITE = "write"  # `base` after `value` is stored through some `views` of it

Arguments: TypeAlias = tuple[tuple[str, Any], ...]


class Untraceable(Exception):
    """The optimiser does something that a graph cannot. The message says what."""


class Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


NUMBER, TRUTH = Type((), torch.float64), Type((), torch.bool)


class View(NamedTuple):
    op: Any
    arguments: Arguments  # all but the first
    types: tuple[Type, ...]
    result: int


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: Any
    arguments: Arguments  # by their names in the op's schema
    types: tuple[Type, ...]  # of all the op's results
    result: int
    number: int  # an operand has a lower one

    @property
    def type(self) -> Type:
        return self.types[self.result]

    def operands(self) -> Iterator["Node"]:
        for _, value in self.arguments:
            yield from (x for x in (value if isinstance(value, tuple) else [value]) if isinstance(x, Node))


def _key(value: Any) -> Any:
    """Python takes 1, 1.0 and True for equal."""
    if isinstance(value, tuple):
        return tuple(map(_key, value))
    return repr(value) if isinstance(value, int | float) else value


def leading_to(roots: Iterable[Node]) -> list[Node]:
    """The nodes that these need, each after its operands."""
    found, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.operands()
    return sorted(found, key=lambda node: node.number)


def inputs_of(roots: Iterable[Node]) -> dict[str, Node]:
    return {node.arguments[0][1]: node for node in leading_to(roots) if node.op == INPUT}


def evaluate(root: Node, inputs: Mapping[str, Any]) -> Any:
    """Of a node that depends only on numbers."""
    values: dict[Node, Any] = {}
    for node in leading_to([root]):
        arguments = {name: values[x] if isinstance(x, Node) else x for name, x in node.arguments}
        if node.op == INPUT:
            values[node] = torch.scalar_tensor(inputs[arguments["name"]], dtype=torch.float64, device="cpu")
        else:
            values[node] = node.op(**arguments)
    return values[root].item()


class Graph:
    def __init__(self) -> None:
        self._nodes: dict[Any, Node] = {}
        self._choices: dict[tuple[Node, Node, Node], Node] = {}

    def add(self, op: Any, arguments: Arguments, *types: Type, result: int = 0) -> Node:
        key = op, _key(arguments), types, result
        if (node := self._nodes.get(key)) is None:
            node = self._nodes[key] = Node(op, arguments, types, result, len(self._nodes))
        return node

    def input(self, name: str, type: Type) -> Node:
        return self.add(INPUT, (("name", name),), type)

    def constant(self, value: Any, type: Type = NUMBER) -> Node:
        return self.add(aten.full.default, (("size", type.shape), ("fill_value", value), ("dtype", type.dtype)), type)

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        type = node.type._replace(dtype=dtype)
        return node if node.type == type else self.add(aten._to_copy.default, (("self", node), ("dtype", dtype)), type)

    def reshape(self, node: Node, shape: tuple[int, ...]) -> Node:
        type = node.type._replace(shape=shape)
        return node if node.type == type else self.add(aten.reshape.default, (("self", node), ("shape", shape)), type)

    def item(self, scalar: Node) -> Node:
        return self.add(ITEM, (("self", scalar),), scalar.type)

    def view(self, node: Node, view: View) -> Node:
        if view.op in (aten.view.default, aten._unsafe_view.default):
            return self.reshape(node, view.types[0].shape)
        return self.add(view.op, (("self", node), *view.arguments), *view.types, result=view.result)

    def where(self, condition: Node, a: Node, b: Node) -> Node:
        return self.add(aten.where.self, (("condition", condition), ("self", a), ("other", b)), a.type)

    def choose(self, condition: Node, a: Node, b: Node) -> Node:
        """`a` if the boolean scalar holds, and otherwise `b`. What they have in common is computed once."""
        if a is b:
            return a
        if a.type != b.type:
            raise Untraceable("a state's shape or type depends on a branch")
        if (condition, a, b) not in self._choices:
            if (
                a.op == b.op != INPUT
                and (a.types, a.result) == (b.types, b.result)
                and self._alike(a.arguments, b.arguments)
            ):
                merged = self.add(a.op, self._merged(condition, a.arguments, b.arguments), *a.types, result=a.result)
            else:
                merged = self.where(condition, a, b)
            self._choices[condition, a, b] = merged
        return self._choices[condition, a, b]

    def _alike(self, a: Any, b: Any) -> bool:
        if isinstance(a, Node) and isinstance(b, Node):
            return a.type == b.type and (a.op == ITEM) == (b.op == ITEM)
        if isinstance(a, Node) or isinstance(b, Node):
            node, other = (a, b) if isinstance(a, Node) else (b, a)
            return node.op == ITEM and node.type == NUMBER and isinstance(other, int | float)
        if type(a) is tuple and type(b) is tuple:
            return len(a) == len(b) and all(map(self._alike, a, b))
        return bool(_key(a) == _key(b))

    def _merged(self, condition: Node, a: Any, b: Any) -> Any:
        if isinstance(a, Node) or isinstance(b, Node):
            return self.choose(
                condition, *(x if isinstance(x, Node) else self.item(self.constant(float(x))) for x in (a, b))
            )
        return tuple(self._merged(condition, x, y) for x, y in zip(a, b, strict=True)) if type(a) is tuple else a
