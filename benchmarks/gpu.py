"""Checks and times Lockstep on this machine's GPUs, from the folder that tools/gpu-bundle makes.

It carries on past failures, ends within 8 minutes, and prints one table. Details go to standard error.
"""

import functools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.gpu_workloads import CHECKED, RACED, REHEARSAL
from benchmarks.workload import call, save, save_batches, steps_in

BUNDLE = Path(__file__).resolve().parents[1]
DEADLINE = time.monotonic() + 465
WARM_UP, TIMED = (1, 1) if REHEARSAL else (10, 20)
PEERS = ("eager", "torch.compile")


def limited(seconds: float, *command: object, devices: str = "cuda:0") -> str:
    """Runs one of the bundle's programs, or a peer, for no longer than is left."""
    left = DEADLINE - time.monotonic()
    if left < 1:
        raise RuntimeError("no time was left")
    wheels = Path(torch.__file__).parents[1].glob("nvidia/*/lib")
    folders = [BUNDLE / "lib", *filter(None, [os.environ.get("LD_LIBRARY_PATH")]), *wheels]
    settings = [] if command[0] == sys.executable else ["LD_LIBRARY_PATH=" + ":".join(map(str, folders))]
    return call("env", *settings, f"LOCKSTEP_DEVICES={devices}", *command, timeout=min(seconds, left))


def in_lockstep(name: str, devices: str, *options: object) -> list[tuple[float, float]]:
    model, batches = (CHECKED | RACED)[name].build()
    with tempfile.TemporaryDirectory() as scratch:
        weights, out = Path(scratch, "weights.safetensors"), Path(scratch, "out")
        save(model.state_dict(), weights)
        files = ["--weights", weights, "--data", save_batches(batches, Path(scratch, "data")), "--out", out]
        command = [
            BUNDLE / "bin/lockstep-run",
            "run",
            BUNDLE / f"plans/{name}.plan",
            "--devices",
            devices,
            "--timeout",
            30,
        ]
        limited(150 if REHEARSAL else 60, *command, *files, *options)
        return steps_in(out)


def milliseconds(steps: list[tuple[float, float]]) -> float:
    return 1000 * statistics.median(seconds for _, seconds in steps[WARM_UP:])


def conform(pattern: str, devices: str) -> str:
    report = limited(60, BUNDLE / "bin/conformance", "--gtest_brief=1", f"--gtest_filter={pattern}", devices=devices)
    return next(line for line in reversed(report.splitlines()) if "PASSED" in line).partition("] ")[2].rstrip(".")


def agree(name: str, devices: str) -> str:
    """Each loss depends on all the updates before it."""
    workload = CHECKED[name]
    model, batches = workload.build()
    pairs = zip(in_lockstep(name, devices), workload.train(model.double(), batches), strict=True)
    error = torch.tensor([ours[0] / exact[0] - 1 for ours, exact in pairs]).abs().max().item()
    if not error <= (2e-2 if "precision" in workload.recipe else 2e-4):
        raise RuntimeError(f"a loss is off by {error:.1e}")
    return f"losses within {error:.1e}"


def time_peer(name: str, peer: str) -> float:
    torch.backends.cudnn.benchmark = True
    model, (batch,) = RACED[name].build()
    if "images" in batch:
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        batch["images"] = batch["images"].contiguous(memory_format=torch.channels_last)
    if not REHEARSAL:
        model.cuda()
        batch = {key: tensor.pin_memory() for key, tensor in batch.items()}
    if peer == "torch.compile":
        model.compile()
    return milliseconds(RACED[name].train(model, [batch] * (WARM_UP + TIMED), half=not REHEARSAL))


def race(name: str, runner: str, times: dict[str, float]) -> str:
    if runner == "lockstep":
        times[name] = milliseconds(in_lockstep(name, "cuda:0", "--steps", WARM_UP + TIMED))
        return f"{times[name]:.1f} ms a step"
    peer = float(limited(150, sys.executable, "-m", "benchmarks.gpu", name, runner).splitlines()[-1])
    return f"{peer:.1f} ms a step" + (f"; Lockstep is {peer / times[name]:.2f} times as fast" if name in times else "")


def trials(two_gpus: bool) -> dict[str, Callable[[], str]]:
    """The quick and the important first."""
    bind = functools.partial
    found: dict[str, Callable[[], str]] = {"conformance": bind(conform, "-TwoProcesses.*", "cuda:0")}
    found |= {f"{name} against PyTorch": bind(agree, name, "cuda:0") for name in CHECKED}
    found["two NCCL ranks on one GPU"] = bind(conform, "TwoProcesses.*", "cuda:0")
    if two_gpus:
        found["collectives on two GPUs"] = bind(conform, "Collectives.*", "cuda:0,cuda:1")
        found |= {f"{name} on two GPUs": bind(agree, name, "cuda:0,cuda:1") for name in ("llama-saving", "resnet")}
    times: dict[str, float] = {}
    return found | {
        f"{name}, {runner}": bind(race, name, runner, times) for runner in ("lockstep", *PEERS) for name in RACED
    }


def main() -> int:
    try:
        machine = limited(30, BUNDLE / "bin/lockstep-run", "devices")
    except Exception as error:
        machine = str(error)
    rows = []
    for title, trial in trials("cuda:1" in machine).items():
        print(f"{title}...", file=sys.stderr, flush=True)
        try:
            rows.append((title, "ok", trial()))
        except Exception as error:
            print(error, file=sys.stderr)
            lines = str(error).splitlines() or [repr(error)]
            rows.append((title, "FAILED", next((line for line in lines if "error" in line.lower()), lines[-1])[-150:]))
    print(machine, f"PyTorch {torch.__version__}", sep="\n")
    if REHEARSAL:
        print("A rehearsal: the GPUs are simulated and PyTorch is on the CPU, so the times mean nothing.")
    print(*(f"{title:32} {verdict:7} {detail}" for title, verdict, detail in rows), sep="\n")
    return int(any(verdict != "ok" for _, verdict, _ in rows))


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(time_peer(*sys.argv[1:]))
    else:
        sys.exit(main())
