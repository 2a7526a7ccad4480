"""Races Lockstep's CPU back end against PyTorch on this machine's cores, from the folder that tools/gpu-bundle makes.

It carries on past failures, ends within 8 minutes, and prints one table for each number of threads and precision. They
are also kept as cpu.md, in $OUT or else in the bundle's folder `results`.

Given arguments, it compiles the plans instead: cpu_bundle LOCKSTEP FOLDER
"""

import functools
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks import race
from benchmarks.cpu_workloads import WORKLOADS
from benchmarks.workload import call, flags, save, save_batches

BUNDLE = Path(__file__).resolve().parents[1]
RESULTS = Path(os.environ.get("OUT", BUNDLE / "results"))
DEADLINE = time.monotonic() + 465
ROUNDS = 3
ON_ALL_CORES = "gpt2-124m", "resnet18", "gpt2", "lstm"
IN_BF16 = "gpt2-124m", "resnet18"
ON_FEWER_CORES = "gpt2", "resnet18"
FEWER_THREADS = 16, 2


@dataclass(frozen=True)
class Setting:
    threads: int
    precision: str
    names: Sequence[str]


def compile_plans(lockstep: str, folder: Path) -> None:
    """For either instruction set, since the other machine's processor is not known. They hold no weights."""
    with tempfile.TemporaryDirectory() as scratch:
        for name in sorted({*ON_ALL_CORES, *IN_BF16, *ON_FEWER_CORES}):
            archive = Path(scratch, "model.pt2")
            WORKLOADS[name].export(archive)
            for cpu, precision in [("avx2", "f32"), ("avx512", "f32"), *[("avx512", "bf16")] * (name in IN_BF16)]:
                recipe = flags({**WORKLOADS[name].recipe, "cpu": cpu, "precision": precision})
                call(
                    lockstep,
                    "compile",
                    archive,
                    "-o",
                    folder / plan_name(name, cpu, precision),
                    "--no-weights",
                    *recipe,
                )


def plan_name(name: str, cpu: str, precision: str) -> str:
    return f"{name}.{cpu}.{precision}.plan"


def processor(key: str) -> str:
    return str(re.findall(rf"^{key}\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[0])


def settings(cores: int, has_bf16: bool) -> list[Setting]:
    """The most valuable first, since the time may not reach the last."""
    return [
        Setting(cores, "f32", ON_ALL_CORES),
        *[Setting(cores, "bf16", IN_BF16)] * has_bf16,
        *(Setting(threads, "f32", ON_FEWER_CORES) for threads in FEWER_THREADS if threads < cores),
    ]


def race_one(name: str, setting: Setting, unpacked: Path) -> race.Result:
    if time.monotonic() > DEADLINE:
        raise RuntimeError("no time was left")
    half, threads = setting.precision == "bf16", {"OMP_NUM_THREADS": setting.threads}
    cpu = "avx512" if "avx512vl" in processor("flags").split() else "avx2"
    with tempfile.TemporaryDirectory() as scratch:
        model, batches = WORKLOADS[name].build()
        save(model.state_dict(), weights := Path(scratch, "weights.safetensors"))
        files = ["--weights", weights, "--data", save_batches(batches, Path(scratch, "data"))]
        command = [unpacked / "lockstep", "run", unpacked / plan_name(name, cpu, setting.precision), *files]
        entries = {race.COMMAND: race.in_command(command, threads | {"LD_LIBRARY_PATH": unpacked})}
        for peer in race.PEERS:
            tuned = race.peer_settings(unpacked / "inductor") | threads
            entries[peer] = race.in_python(name, peer, tuned, *["--autocast"] * half)
        return race.run(WORKLOADS[name], entries, ROUNDS, 2e-2 if half else 1e-3, DEADLINE)


def report(unpacked: Path) -> Iterator[str]:
    """Runs the races, and yields each line as soon as it is known."""
    # Lockstep's count respects a container's quota, and PyTorch is given the same.
    machine = call("env", f"LD_LIBRARY_PATH={unpacked}", unpacked / "lockstep", "devices")
    cores = int(re.findall(r"(\d+) core", machine)[0])
    bf16 = sorted({"avx512_bf16", "amx_bf16"}.intersection(processor("flags").split()))
    yield f"{processor('model name')}, {cores} cores, with {' and '.join(bf16) or 'no bf16 instructions'}."
    yield f"PyTorch {torch.__version__}. Lockstep's plans were compiled beforehand, which its first step leaves out."
    for setting in settings(cores, bool(bf16)):
        torch.set_num_threads(setting.threads)
        table = race.Table([race.COMMAND, *race.PEERS])
        yield f"\n### {setting.threads} threads, {setting.precision}\n\n{table.head()}"
        for name in setting.names:
            yield table.row(name, functools.partial(race_one, name, setting, unpacked))
        yield table.foot()


def main() -> int:
    RESULTS.mkdir(exist_ok=True)
    failed = False
    with tempfile.TemporaryDirectory() as unpacked, (RESULTS / "cpu.md").open("w") as kept:
        call("tar", "-xf", BUNDLE / "cpu.tar.gz", "-C", unpacked)
        for line in report(Path(unpacked)):
            failed |= "FAILED" in line
            for file in (sys.stdout, kept):
                print(line, file=file, flush=True)
    return int(failed)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        compile_plans(sys.argv[1], Path(sys.argv[2]))
    else:
        sys.exit(main())
