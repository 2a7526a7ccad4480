"""Looking into PyTorch's tracer while it runs, and changing things for that long."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

_ABSENT = object()


def traced_graph() -> torch.fx.Graph | None:
    """The graph that this thread's ops are going into, if any."""
    mode = get_proxy_mode()
    return None if mode is None else mode.tracer.graph


def grad_enabled_in(graph: torch.fx.Graph) -> bool:
    """As the graph has it. A Function's forward runs without gradients, but the graph is not told."""
    switches = graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled, sort=False)
    return bool(max(switches).args[0]) if switches else True


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)
