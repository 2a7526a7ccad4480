"""Trains a workload from Python, and writes metrics.jsonl as `lockstep run` does. The race starts it."""

import argparse
import itertools
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.cpu_workloads import WORKLOADS
from benchmarks.race import PACKAGE, PEERS, TORCH_COMPILE
from benchmarks.workload import Workload, changing_axes


def in_lockstep(workload: Workload) -> Iterator[tuple[float, float]]:
    """The first step's time includes compiling."""
    import lockstep  # The bundle lacks it, and it must not count in a peer's memory.

    model, batches = workload.build()
    optimizer, start = workload.optimizer(model), time.perf_counter()
    trainer = lockstep.compile(model, batches[0], optimizer=optimizer, dynamic=changing_axes(batches))
    for batch in itertools.cycle(batches):
        yield trainer.step(batch), time.perf_counter() - start
        start = time.perf_counter()


def in_pytorch(workload: Workload, compiled: bool, half: bool) -> Iterator[tuple[float, float]]:
    model, batches = workload.build()
    if "images" in batches[0]:
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        for batch in batches:
            batch["images"] = batch["images"].contiguous(memory_format=torch.channels_last)
    if compiled:
        from torch._inductor.cpu_vec_isa import pick_vec_isa

        if not pick_vec_isa():
            sys.exit("error: torch.compile would emit scalar code here, so the race would be unfair to it")
        # It would find these axes by itself, at the price of compiling twice.
        for batch, (name, axes) in itertools.product(batches, changing_axes(batches).items()):
            torch._dynamo.maybe_mark_dynamic(batch[name], axes)
        model.compile()
    return workload.steps(model, itertools.cycle(batches), half)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=WORKLOADS)
    parser.add_argument("who", choices=[PACKAGE, *PEERS])
    parser.add_argument("--autocast", action="store_true", help="let a peer compute in bfloat16")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    workload = WORKLOADS[options.name]
    if options.who == PACKAGE:
        steps = in_lockstep(workload)
    else:
        steps = in_pytorch(workload, options.who == TORCH_COMPILE, options.autocast)
    options.out.mkdir()
    with (options.out / "metrics.jsonl").open("w") as metrics:
        for loss, seconds in itertools.islice(steps, options.steps):
            print(json.dumps({"loss": loss, "seconds": seconds}), file=metrics, flush=True)


if __name__ == "__main__":
    main()
