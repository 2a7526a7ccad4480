"""Times training on this machine's cores. docs/performance.md has the method.

tools/python -m benchmarks.speed race|ranks|symbols|depth [WORKLOAD...]
"""

import dataclasses
import json
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks.models import LanguageModel, LlamaBlock, ResNet, Tagger, pictures, text
from benchmarks.workload import Recipe, Workload, call, flags, ratio, save_batches, steps_in

LOCKSTEP = "bazel-bin/tools/lockstep"
ADAMW: Recipe = {"optimizer": "adamw", "lr": 0.0001, "weight-decay": 0.01}
WORKLOADS = {
    "resnet18": Workload(
        partial(ResNet, (2, 2, 2, 2), 64, False, 100), lambda: [pictures(16, 112, 100)], {"lr": 0.001, "momentum": 0.9}
    ),
    "gpt2": Workload(partial(LanguageModel, 8192, 256, 4, 4, 128), lambda: [text(8, 128, 8192)], ADAMW, (0, 1)),
    "llama": Workload(
        partial(LanguageModel, 8192, 384, 4, 6, 0, LlamaBlock), lambda: [text(4, 256, 8192)], ADAMW, (0, 1)
    ),
    "gpt2-124m": Workload(LanguageModel, lambda: [text(2, 256)], ADAMW, (0, 1)),
    "lstm": Workload(partial(Tagger, torch.nn.LSTM, 256, False), lambda: [text(32, 128, 256)], ADAMW),
    "lstm-words": Workload(partial(Tagger, torch.nn.LSTM, 256, False, 2048), lambda: [text(32, 128, 2048)], ADAMW),
    "bilstm": Workload(partial(Tagger, torch.nn.LSTM, 128, True), lambda: [text(16, 128, 256)], ADAMW),
    "gru": Workload(partial(Tagger, torch.nn.GRU, 256, False), lambda: [text(32, 128, 256)], ADAMW),
}
WARM_UP, TIMED = 2, 7
# Runs a command, and prints its peak resident memory in KiB. This process's own would count otherwise.
WITH_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def median(steps: list[tuple[float, float]]) -> float:
    return statistics.median(seconds for _, seconds in steps[WARM_UP:])


class Compiled:
    def __init__(self, workload: Workload, scratch: Path) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        workload.export(self.folder / "model.pt2")
        save_batches(workload.build()[1], self.folder / "data")
        start = time.perf_counter()
        call(LOCKSTEP, "compile", self.folder / "model.pt2", "-o", self.folder / "plan", *flags(workload.recipe))
        self.seconds = time.perf_counter() - start

    def run(self, *options: object, cores: int = 0) -> tuple[list[tuple[float, float]], int]:
        """The steps, and the peak resident memory."""
        with tempfile.TemporaryDirectory(dir=self.folder) as out:
            pinned = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))] if cores else []
            command = [
                LOCKSTEP,
                "run",
                self.folder / "plan",
                "--data",
                self.folder / "data",
                "--steps",
                WARM_UP + TIMED,
                "--out",
                out,
            ]
            peak = call(sys.executable, "-c", WITH_PEAK, *pinned, *command, *options).split()[-1]
            return steps_in(Path(out)), int(peak)


def peer(name: str, mode: str) -> None:
    model, (batch,) = WORKLOADS[name].build()
    if "images" in batch:
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        batch["images"] = batch["images"].contiguous(memory_format=torch.channels_last)
    if mode == "torch.compile":
        model.compile()
    print(json.dumps(WORKLOADS[name].train(model, [batch] * (WARM_UP + TIMED))))


def race(name: str, scratch: Path) -> None:
    # PyTorch's heap is never trimmed. Without the last two, conda-forge's torch.compile emits scalar code.
    libraries = Path(sys.prefix, "lib")
    settings = [f"TORCHINDUCTOR_CACHE_DIR={scratch}", "MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={2**34}"]
    settings += [f"LD_PRELOAD={libraries}/libsleef.so", f"LD_LIBRARY_PATH={libraries}"]
    compiled = Compiled(WORKLOADS[name], scratch)
    runs = {"lockstep": compiled.run()}
    for mode in ("eager", "torch.compile"):
        command = [sys.executable, "-W", "ignore", "-m", "benchmarks.speed", "peer", name, mode]
        *_, printed, peak = call("env", *settings, sys.executable, "-c", WITH_PEAK, *command).splitlines()
        runs[mode] = json.loads(printed), int(peak)
    for who, (steps, kibibytes) in runs.items():
        torch.testing.assert_close(steps[WARM_UP][0], runs["eager"][0][WARM_UP][0], rtol=1e-3, atol=0)
        first = steps[0][1] + (compiled.seconds if who == "lockstep" else 0)
        step, mebibytes = 1e3 * median(steps), kibibytes / 1024
        print(f"{name:10} {who:14} {step:7.1f} ms a step {first:6.1f} s to the first {mebibytes:6.0f} MiB")


def ranks(name: str, scratch: Path) -> None:
    """Each rank has the workload's batch."""
    workload = WORKLOADS[name]
    doubled = [{key: torch.cat([x, x]) for key, x in batch.items()} for batch in workload.build()[1]]
    one, two = (Compiled(each, scratch) for each in (workload, dataclasses.replace(workload, batches=lambda: doubled)))
    share = ratio(lambda: median(one.run(cores=1)[0]), lambda: median(two.run("--devices", "cpu:0,cpu:1", cores=2)[0]))
    print(f"{name:10} two ranks have {share:.0%} of twice one core's throughput")


def symbols(name: str, scratch: Path) -> None:
    free, fixed = (
        Compiled(each, scratch) for each in (WORKLOADS[name], dataclasses.replace(WORKLOADS[name], free_axes=()))
    )
    cost = ratio(lambda: median(free.run()[0]), lambda: median(fixed.run()[0])) - 1
    print(f"{name:10} symbolic sizes cost {cost:+.1%}")


def depth(scratch: Path) -> None:
    for layers in (12, 40, 120):
        workload = Workload(partial(LanguageModel, 512, 64, layers, 2, 32), lambda: [text(2, 9, 512)], ADAMW, (0, 1))
        print(f"{layers:3} layers compile in {Compiled(workload, scratch).seconds:.1f} s")


def main(what: str = "race", *names: str) -> None:
    if what == "peer":
        return peer(*names)
    with tempfile.TemporaryDirectory() as scratch:
        if what == "depth":
            return depth(Path(scratch))
        for name in names or WORKLOADS:
            {"race": race, "ranks": ranks, "symbols": symbols}[what](name, Path(scratch))


if __name__ == "__main__":
    main(*sys.argv[1:])
