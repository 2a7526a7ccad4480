"""Turns torch.utils.checkpoint into plain calls, whose ops a traced graph marks as a region to recompute."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils import checkpoint

from lockstep._tracing import replaced, traced_graph

# compiler/import/exported_program.cc reads it.
_KEY = "lockstep.checkpoint"
# What the form without re-entry wraps the call in, by release of PyTorch.
_GENERATORS = "_checkpoint_without_reentrant_generator", "_checkpoint_without_reentrant_generator_impl"


@contextlib.contextmanager
def marking_checkpoints() -> Iterator[None]:
    numbers = itertools.count(1)

    def region(*args: Any, **kwargs: Any) -> Iterator[None]:
        graph = traced_graph()
        if graph is None:
            yield
            return
        before = next(iter(reversed(graph.nodes)))
        yield
        # An outer region ends later, and so takes over the inner ones.
        number = next(numbers)
        for node in itertools.takewhile(lambda node: node is not before, reversed(graph.nodes)):
            node.meta["custom"] = {**node.meta.get("custom", {}), _KEY: number}

    def reentrant(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        with contextlib.contextmanager(region)():
            return function(*args)

    with contextlib.ExitStack() as undo:
        undo.enter_context(replaced(checkpoint.CheckpointFunction, "apply", staticmethod(reentrant)))
        for name in filter(vars(checkpoint).__contains__, _GENERATORS):
            undo.enter_context(replaced(checkpoint, name, region))
        yield
