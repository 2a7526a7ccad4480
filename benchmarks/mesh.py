"""Times a model that is divided between two one-core devices. docs/mesh.md has the method.

tools/python -m benchmarks.mesh tensor|pipeline|peer [RUNS]
"""

import dataclasses
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor, distributed, nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import parallel
from torch.nn import functional as F

from benchmarks.cpu_workloads import ADAMW, WORKLOADS
from benchmarks.models import Gpt2Block, LanguageModel, text
from benchmarks.speed import TIMED, WARM_UP, Compiled, median
from benchmarks.workload import Workload, call

WORKLOAD = WORKLOADS["gpt2-124m"]
TWO = "--devices", "cpu:0,cpu:1"


def divide_in_pytorch(model: LanguageModel, mesh: DeviceMesh) -> None:
    """Megatron's plan for the blocks, and the vocabulary with its loss."""
    ranks = mesh.size()
    for block in model.blocks:
        assert isinstance(block, Gpt2Block)
        # Each rank's rows of the fused projection must be its own heads' queries, keys and values.
        for fused in block.attend[1].parameters():
            fused.data = fused.data.unflatten(0, (3, ranks, -1)).transpose(0, 1).flatten(0, 2)
        block.heads //= ranks
        columns, rows = parallel.ColwiseParallel, parallel.RowwiseParallel
        plan = {"attend.1": columns(), "merge": rows(), "feed.1": columns(), "feed.3": rows()}
        parallel.parallelize_module(block, mesh, plan)
    model.words = nn.Parameter(dtensor.distribute_tensor(model.words, mesh, [dtensor.Shard(0)]))


def loss_in_pytorch(model: LanguageModel, mesh: DeviceMesh, tokens: Tensor, labels: Tensor) -> Tensor:
    def whole(x: Tensor) -> dtensor.DTensor:
        return dtensor.DTensor.from_local(x, mesh, [dtensor.Replicate()])

    words = F.embedding(whole(tokens), model.words)
    assert isinstance(words, dtensor.DTensor) and model.places is not None
    x = model.norm(model.blocks(words.full_tensor() + model.places[: tokens.shape[1]]))
    return F.cross_entropy(F.linear(whole(x), model.words).flatten(0, 1), labels.flatten())


def train_in_pytorch(folder: str, rank: str) -> None:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[int(rank)]])
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=int(rank), world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    model, (batch,) = WORKLOAD.build()
    assert isinstance(model, LanguageModel)
    divide_in_pytorch(model, mesh)
    # A fused update takes tensors of one kind.
    groups = [
        {"params": [x for x in model.parameters() if isinstance(x, dtensor.DTensor) == divided]}
        for divided in (True, False)
    ]
    update = torch.optim.AdamW(groups, float(ADAMW["lr"]), weight_decay=float(ADAMW["weight-decay"]), fused=True)
    steps = []
    for _ in range(WARM_UP + TIMED):
        start = time.perf_counter()
        with parallel.loss_parallel():
            loss = loss_in_pytorch(model, mesh, **batch)
            torch.autograd.backward(loss)
        update.step()
        update.zero_grad()
        steps.append((loss.item(), time.perf_counter() - start))
    Path(folder, f"{rank}.json").write_text(json.dumps(steps))
    distributed.destroy_process_group()


def run_pytorch(scratch: Path) -> list[tuple[float, float]]:
    folder = tempfile.mkdtemp(dir=scratch)
    # As in benchmarks.speed, PyTorch's heap is never trimmed.
    settings = ["GLOO_SOCKET_IFNAME=lo", "MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={2**34}"]
    command = ["env", *settings, sys.executable, "-W", "ignore", "-m", "benchmarks.mesh", "rank", folder]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rank: call(*command, rank), (0, 1)))
    return [(loss, seconds) for loss, seconds in json.loads(Path(folder, "0.json").read_text())]


def on_mesh(workload: Workload, mesh: str, scratch: Path) -> Callable[[], list[tuple[float, float]]]:
    compiled = Compiled(dataclasses.replace(workload, recipe={**workload.recipe, "mesh": mesh}), scratch)
    return lambda: compiled.run(*TWO, cores=2)


def main(what: str, runs: str = "3") -> None:
    workload = WORKLOAD
    if what == "pipeline":
        workload = dataclasses.replace(workload, batches=lambda: [text(8, 128)], recipe={**ADAMW, "micro-batch": 1})
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        ours = on_mesh(workload, "pipeline=2" if what == "pipeline" else "tensor=2", scratch)
        alone = None if what == "peer" else Compiled(workload, scratch)
        ratios = []
        for _ in range(int(runs)):
            other, steps = alone.run(cores=1) if alone else run_pytorch(scratch), ours()
            torch.testing.assert_close(steps[WARM_UP][0], other[WARM_UP][0], rtol=1e-3, atol=0)
            ratios.append(median(other) / median(steps))
            print(f"{what}: {1e3 * median(steps):.0f} ms a step against {1e3 * median(other):.0f} ms", flush=True)
    ratio = statistics.median(ratios)
    print(f"{ratio / 2:.0%} of twice one core's throughput" if alone else f"{ratio:.2f} times as fast as PyTorch")


if __name__ == "__main__":
    train_in_pytorch(*sys.argv[2:]) if sys.argv[1] == "rank" else main(*sys.argv[1:])
