"""Measures the memory and the time that compiling takes for each node of a graph. docs/performance.md has the method.

tools/python -m benchmarks.large_graphs [MODEL...] [NODES...]

torch.export is slow on large graphs, so each model is exported with three blocks, and the middle one is repeated in the
archive's JSON. Nodes are counted as in PyTorch's `graph.nodes`, which has the weights and the inputs beside the ops.
"""

import json
import math
import re
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.models import LanguageModel, LlamaBlock, text
from benchmarks.workload import Recipe, Workload, call, flags

LOCKSTEP = "bazel-bin/tools/lockstep"
ADAMW: Recipe = {"optimizer": "adamw", "lr": 0.0001}
# The copies of a block get other numbers in place of this one, and so many in a row get the same.
STEP_SIZE, STEPS_ALIKE = 0.0078125, 4
# Runs a command, and prints its peak resident memory in KiB and its seconds on all cores.
WITH_USAGE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_maxrss, usage.ru_utime + usage.ru_stime)
"""


class Step(nn.Module):
    """One step of a gated cell. Its step size is a constant of its kernels, so other sizes need other kernels."""

    def forward(self, state: Tensor, cell: nn.Module, drive: Tensor) -> Tensor:
        reset, keep, new = cell(state).chunk(3, 1)
        target = torch.tanh(drive + reset.sigmoid() * new)
        change: Tensor = STEP_SIZE * (1 - keep.sigmoid()) * (target - state)
        return state + change


class Unrolled(nn.Module):
    """A recurrent cell in a Python loop, so that all the steps share their weights."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.embed, self.cell = nn.Linear(width, width), nn.Linear(width, 3 * width)
        self.blocks = nn.ModuleList(Step() for _ in range(depth))

    def forward(self, inputs: Tensor) -> Tensor:
        state = drive = self.embed(inputs)
        for block in self.blocks:
            state = block(state, self.cell, drive)
        loss: Tensor = state.square().mean()
        return loss


MODELS = {
    "gpt2": Workload(partial(LanguageModel, 32, 16, 3, 2, 16), lambda: [text(2, 9, 32)], ADAMW, (0, 1)),
    "llama": Workload(partial(LanguageModel, 32, 16, 3, 2, 0, LlamaBlock), lambda: [text(2, 9, 32)], ADAMW, (0, 1)),
    "unrolled": Workload(partial(Unrolled, 16, 3), lambda: [{"inputs": torch.randn(2, 16)}], ADAMW),
}


def names_in(value: Any) -> Iterator[str]:
    """Those of the tensors and the sizes that a part of the JSON refers to."""
    if isinstance(value, dict):
        if len(value) == 1 and isinstance(name := value.get("name", value.get("as_name")), str):
            yield name
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from names_in(item)


def renamed(value: Any, names: dict[str, str]) -> Any:
    """With these names in place of those that `names_in` finds."""
    if isinstance(value, list):
        return [renamed(item, names) for item in value]
    if not isinstance(value, dict):
        return value
    if len(value) == 1 and isinstance(name := value.get("name", value.get("as_name")), str):
        return dict.fromkeys(value, names.get(name, name))
    return {key: renamed(item, names) for key, item in value.items()}


def count_nodes(graph: dict[str, Any]) -> int:
    return len(graph["inputs"]) + len(graph["nodes"]) + 1


class Contents(NamedTuple):
    nodes: int
    ops: int
    weight_bytes: int


class Template:
    """An archive of a model whose `blocks` are three, each of which hands one tensor to the next."""

    def __init__(self, path: Path) -> None:
        with zipfile.ZipFile(path) as archive:
            self.entries = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
        nodes = json.loads(self.entries["models/model.json"])["graph_module"]["graph"]["nodes"]
        first, middle = (
            [
                place
                for place, node in enumerate(nodes)
                if f",blocks.{block}," in node["metadata"].get("nn_module_stack", "")
            ]
            for block in (0, 1)
        )
        self.start, self.end = first[-1] + 1, middle[-1] + 1

    def write(self, path: Path, nodes: int) -> Contents:
        """Adds blocks until there are at least that many nodes."""
        entries = dict(self.entries)
        model, weights = (
            json.loads(entries[name]) for name in ("models/model.json", "data/weights/model_weights_config.json")
        )
        module = model["graph_module"]
        graph, specs = module["graph"], module["signature"]["input_specs"]
        block, after = graph["nodes"][self.start : self.end], graph["nodes"][self.end :]
        (given,), (result,) = (names_in(graph["nodes"][end - 1]["outputs"]) for end in (self.start, self.end))
        parameters = [
            spec for spec in specs if spec.get("parameter", {}).get("parameter_name", "").startswith("blocks.1.")
        ]
        own = list(names_in([parameters, [node["outputs"] for node in block]]))
        calls = [entry for entry in module["module_call_graph"] if f"{entry['fqn']}.".startswith("blocks.1.")]
        copies = math.ceil((nodes - count_nodes(graph)) / (len(block) + len(parameters)))
        del graph["nodes"][self.end :]

        last = result
        for number in range(3, 3 + copies):
            names = {name: f"{name}_of_{number}" for name in own} | {given: last}
            copy = re.sub(r"blocks\.1\b", f"blocks.{number}", json.dumps([block, parameters, calls]))
            new_nodes, new_specs, new_calls = renamed(
                json.loads(copy.replace(str(STEP_SIZE), str(1 / (1 + number // STEPS_ALIKE)))), names
            )
            graph["nodes"] += new_nodes
            module["module_call_graph"] += new_calls
            for values in (graph["tensor_values"], graph["sym_int_values"]):
                values |= {names[name]: values[name] for name in own if name in values}
            for old, new in zip(parameters, new_specs, strict=True):
                # The user's inputs stay last.
                place = len(weights["config"])
                specs.insert(place, new)
                graph["inputs"].insert(place, {"as_tensor": new["parameter"]["arg"]})
                payload = weights["config"][old["parameter"]["parameter_name"]]
                weights["config"][new["parameter"]["parameter_name"]] = payload | {"path_name": f"weight_{place}"}
                entries[f"data/weights/weight_{place}"] = entries[f"data/weights/{payload['path_name']}"]
            last = names[result]
        graph["nodes"] += renamed(after, {result: last})

        entries["models/model.json"] = json.dumps(model).encode()
        entries["data/weights/model_weights_config.json"] = json.dumps(weights).encode()
        with zipfile.ZipFile(path, "w") as archive:
            for name, contents in entries.items():
                archive.writestr(f"model/{name}", contents)
        weight_bytes = sum(len(entries[f"data/weights/{x['path_name']}"]) for x in weights["config"].values())
        return Contents(count_nodes(graph), len(graph["nodes"]), weight_bytes)


def measure(name: str, sizes: list[int], scratch: Path) -> None:
    archive = scratch / "model.pt2"
    MODELS[name].export(archive)
    template = Template(archive)

    def costs(wanted: int) -> tuple[int, int, int, float]:
        """The nodes, the ops among them, the peak resident bytes without the weights, and the seconds."""
        contents = template.write(archive, wanted)
        command = [LOCKSTEP, "compile", archive, "-o", scratch / "plan", *flags(MODELS[name].recipe)]
        peak, seconds = call(sys.executable, "-c", WITH_USAGE, *command).split()[-2:]
        return contents.nodes, contents.ops, 1024 * int(peak) - contents.weight_bytes, float(seconds)

    least = costs(0)
    for size in sizes:
        whole = costs(size)
        nodes, ops, memory, seconds = (large - small for large, small in zip(whole, least, strict=True))
        if not nodes:
            sys.exit(f"{name} has {least[0]} nodes with three blocks; ask for more")
        print(
            f"{name:9} {whole[0]:7,} nodes {whole[2] / 1e6:6.0f} MB {whole[3]:6.1f} s;",
            f"beyond three blocks, {1e3 * seconds / nodes:5.2f} ms and {memory / nodes / 1e3:5.1f} KB a node,",
            f"or {memory / ops / 1e3:5.1f} KB an op",
            flush=True,
        )


def main(*words: str) -> None:
    sizes = [int(word) for word in words if word.isdigit()] or [10_000, 100_000]
    with tempfile.TemporaryDirectory() as scratch:
        for name in [word for word in words if not word.isdigit()] or MODELS:
            measure(name, sizes, Path(scratch))


if __name__ == "__main__":
    main(*sys.argv[1:])
