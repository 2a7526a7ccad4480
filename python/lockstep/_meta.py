"""Models whose weights are on the `meta` device, and so have shapes but no values.

Such a model is traced as if it were on the CPU, so its graph is the one that it would have with values.
"""

import contextlib
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export.graph_signature import InputKind

from lockstep._errors import ExportError
from lockstep._tracing import replaced


def first_on_meta(tensors: Mapping[str, Any]) -> str | None:
    return next((name for name, x in tensors.items() if isinstance(x, Tensor) and x.is_meta), None)


def _on_cpu(mode: FakeTensorMode, fake: FakeTensor) -> Tensor:
    with mode:
        moved = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device="cpu")
    moved.requires_grad_(fake.requires_grad)
    vars(moved)["_is_param"] = isinstance(fake, nn.Parameter)
    return moved


@contextlib.contextmanager
def tracing_meta_as_cpu() -> Iterator[None]:
    """Otherwise the weights could not meet the batch, or any tensor that forward makes."""
    exporter = importlib.import_module("torch.export._trace")
    original = exporter._fakify_params_buffers

    def fakify(mode: FakeTensorMode, model: nn.Module) -> dict[str, Tensor]:
        fakes = original(mode, model)
        moved = {id(x): _on_cpu(mode, x) for x in fakes.values() if x.device.type == "meta"}
        return {name: moved.get(id(x), x) for name, x in fakes.items()}

    with replaced(exporter, "_fakify_params_buffers", fakify):
        yield


def settle_constants(program: torch.export.ExportedProgram) -> None:
    """Only a state_dict's values can come later, from a file. So any other tensor must have its own, or be unused."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    for spec in program.graph_signature.input_specs:
        value = program.constants.get(spec.target or "") if spec.kind != InputKind.USER_INPUT else None
        if not (spec.target and isinstance(value, Tensor) and value.is_meta):
            continue
        if nodes[spec.arg.name].users:
            raise ExportError(
                f"'{spec.target}' is on the meta device, and no file of weights will give its value, since it is not "
                "in the model's state_dict; build the module that holds it on the CPU"
            )
        program.constants[spec.target] = torch.zeros(value.shape, dtype=value.dtype, device="cpu")
