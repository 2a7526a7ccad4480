"""What goes into a traced model and what comes out, and which of that is the loss."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from lockstep._batches import Arguments, Leaves
from lockstep._containers import same
from lockstep._trees import Place


def _keys(spec: pytree.TreeSpec) -> Sequence[Any]:
    """Of a dict, a record or a named tuple; none for other containers."""
    context: Any = spec.context
    if spec.type is collections.namedtuple:
        context = context._fields
    elif spec.type is collections.defaultdict:
        context = context[1]
    elif isinstance(context, list) and context and isinstance(context[0], list):
        context = context[0]  # A dataclass lists the fields that are present, then those that are None.
    return context if isinstance(context, list | tuple) and len(context) == spec.num_children else ()


def loss_place(spec: pytree.TreeSpec, made: Sequence[bool]) -> int:
    """Among the leaves, of which a plan gives those that are `made`: the entry "loss", or else the first.

    compiler/import/signature.cc has the same rule, and refuses to train on a dict that leaves a doubt.
    """
    start = 0
    while not spec.is_leaf():
        children: dict[Any, tuple[pytree.TreeSpec, int]] = {}
        for key, child in zip(_keys(spec) or range(spec.num_children), spec.children(), strict=True):
            if any(made[start : start + child.num_leaves]):
                children[key] = child, start
            start += child.num_leaves
        if not children:
            return 0
        spec, start = children.get("loss") or next(iter(children.values()))
    return start


@dataclasses.dataclass(frozen=True)
class Interface:
    """What goes into a traced model, and what comes out."""

    inputs: dict[Place, str]  # the archive's name for each tensor
    constants: dict[Place, Any]  # the other leaves, whose values the graph has built in
    unbound: frozenset[Place]  # those whose values it has not
    outputs: list[Any]  # for each leaf, its rank, or a ConstantArgument if the plan does not make it
    out_spec: pytree.TreeSpec

    @functools.cached_property
    def loss_place(self) -> int:
        return loss_place(self.out_spec, [not isinstance(out, ConstantArgument) for out in self.outputs])

    def changed(self, leaves: Mapping[Place, Any]) -> list[Place] | None:
        """The constants that have other values in this batch. None if its leaves are others."""
        if leaves.keys() != self.places.keys():
            return None
        if any(isinstance(leaves[place], Tensor) != (place in self.inputs) for place in self.places):
            return None
        return [place for place, value in self.constants.items() if not same(leaves[place], value)]

    @functools.cached_property
    def places(self) -> dict[Place, None]:
        return dict.fromkeys([*self.inputs, *self.constants, *self.unbound])

    def tensors(self, leaves: Mapping[Place, Any]) -> dict[str, Tensor]:
        return {name: leaves[place] for place, name in self.inputs.items()}

    def rebuild(self, tensors: Sequence[Tensor]) -> Any:
        """What forward returns, from a plan that gives all its outputs."""
        made = iter(tensors[1:])  # A plan puts the loss first.
        leaves = [
            out.value
            if isinstance(out, ConstantArgument)
            else _with_rank(tensors[0] if place == self.loss_place else next(made), out)
            for place, out in enumerate(self.outputs)
        ]
        return pytree.tree_unflatten(leaves, self.out_spec)


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    """A plan makes a scalar of a loss that has one element."""
    return tensor if tensor.dim() == rank else tensor.reshape([1] * rank)


def interface_of(
    program: torch.export.ExportedProgram, given: Arguments, leaves: Leaves, unbound: frozenset[Place]
) -> Interface:
    """`given` is what export got for the `leaves`."""
    signature = program.graph_signature
    names = [spec.arg.name for spec in signature.input_specs if spec.kind == InputKind.USER_INPUT]
    named = {id(leaf): name for leaf, name in zip(program.call_spec.in_spec.flatten_up_to(given), names, strict=True)}
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    outputs = [
        out
        if isinstance(out, ConstantArgument) and not isinstance(out.value, int | float)
        else getattr(values.get(out.name), "ndim", 0)
        for out in (spec.arg for spec in signature.output_specs if spec.kind == OutputKind.USER_OUTPUT)
    ]
    return Interface(
        inputs={place: named[id(leaf)] for place, leaf in leaves.items() if isinstance(leaf, Tensor)},
        constants={
            place: leaf for place, leaf in leaves.items() if not isinstance(leaf, Tensor) and place not in unbound
        },
        unbound=unbound,
        outputs=outputs,
        out_spec=program.call_spec.out_spec,
    )
