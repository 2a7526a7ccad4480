"""Places a difference: finds the first module of the eager model whose output the graph does not compute."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from lockstep._comparison import comparable


class Locator:
    def __init__(self, model: nn.Module, tolerance: float, undo: contextlib.ExitStack) -> None:
        self._tolerance = tolerance
        self._eager: list[tuple[str, Any]] = []
        self._graph: list[Any] = []
        for path, module in model.named_modules():
            undo.enter_context(module.register_forward_hook(lambda _, __, out, path=path: self._note(path, out)))

    @staticmethod
    def _summaries(value: Any) -> Iterator[tuple[torch.Size, float, float]]:
        for tensor in pytree.tree_leaves(value):
            if isinstance(tensor, Tensor) and tensor.is_floating_point():
                flat = comparable(tensor).flatten()
                ramp = torch.arange(flat.numel(), device=flat.device) % 7 + 1
                yield tensor.shape, float(flat.norm()), float((flat * ramp).norm())

    def _note(self, path: str, output: Any) -> None:
        self._eager.extend((path, summary) for summary in self._summaries(output))

    def watch(self, value: Any, private_to: set[str]) -> None:
        self._graph.extend((private_to, *summary) for summary in self._summaries(value))

    def first(self) -> str:
        def computed(path: str, shape: torch.Size, *norms: float) -> bool:
            return any(
                extents == shape and path not in private_to and math.dist(others, norms) <= self._tolerance * norms[1]
                for private_to, extents, *others in self._graph
            )

        return next((path for path, summary in self._eager if not computed(path, *summary)), "")
