"""Counts how well a step divides among more cores than this machine has. docs/cpu.md has the method.

tools/bazel build //python //:simulated_cores.so
tools/python -m benchmarks.threads [--threads 16,64] [--by kind|kernel|command] [WORKLOAD...]
"""

import argparse
import bisect
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.cpu_workloads import WORKLOADS
from benchmarks.speed import LOCKSTEP, Compiled
from benchmarks.workload import call

SIMULATOR = "bazel-bin/simulated_cores.so"
STEPS = 4
ROWS = 12

Event = Mapping[str, Any]


@dataclass(frozen=True)
class Count:
    """Times are in microseconds."""

    barriers: int = 0
    work: float = 0  # of all the threads
    path: float = 0  # the serial parts, and the slowest thread's time before each barrier

    def __add__(self, other: "Count") -> "Count":
        return Count(self.barriers + other.barriers, self.work + other.work, self.path + other.path)


def counts_of(events: Sequence[Event], log: str, threads: int) -> list[Count]:
    """One for each event of a trace, from the simulator's lines for the barriers."""
    starts = [event["ts"] for event in events]
    counts = [Count(0, event["dur"], event["dur"]) for event in events]
    for line in log.splitlines():
        clock, total, longest, members = map(int, line.split())
        if members > threads:
            raise RuntimeError(f"a team has {members} members on {threads} cores")
        index = bisect.bisect(starts, clock / 1e3) - 1
        if index >= 0 and clock / 1e3 < starts[index] + events[index]["dur"]:
            counts[index] += Count(1, (total - longest) / 1e3)
    if threads > 1 and not any(line.endswith(f" {threads}") for line in log.splitlines()):
        raise RuntimeError(f"no team had {threads} threads; a CPU quota may allow fewer")
    return counts


def simulate(plan: Path, data: Path, threads: int) -> list[tuple[Event, Count]]:
    """The commands of a step. Other programs can only slow one down, so each has its quickest count of several."""
    with tempfile.TemporaryDirectory() as scratch:
        out, log = Path(scratch, "out"), Path(scratch, "barriers")
        settings = [f"LD_PRELOAD={Path(SIMULATOR).resolve()}", f"SIMULATED_BARRIERS={log}"]
        settings += [f"SIMULATED_CORES={threads}", f"OMP_NUM_THREADS={threads}"]
        call("env", *settings, LOCKSTEP, "run", plan, "--data", data, "--steps", STEPS, "--profile", "--out", out)
        events = [event for event in json.loads((out / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
        counts = counts_of(events, log.read_text(), threads)
    runs: dict[int, list[tuple[Event, Count]]] = defaultdict(list)
    for event, count in zip(events, counts, strict=True):
        runs[event["args"]["command"]].append((event, count))
    step = []
    for own in runs.values():
        trips, left = divmod(len(own), STEPS)
        if left:
            raise RuntimeError("the steps ran different commands; give them all the same batch")
        step += [min(own[trip::trips], key=lambda run: run[1].path) for trip in range(trips)]
    return step


def grouped(step: Iterable[tuple[Event, Count]], by: str) -> dict[str, Count]:
    groups: dict[str, Count] = defaultdict(Count)
    for event, count in step:
        details = event["args"]
        names = {"kind": event["cat"], "kernel": event["name"]}
        names["command"] = f"{details['command']} {details['module']} {event['name']}"
        groups[names[by]] += count
    return groups


def report(name: str, threads: int, alone: Mapping[str, Count], team: Mapping[str, Count]) -> None:
    """The whole step, and the groups that lengthen its critical path most."""
    print(f"\n{name} on {threads} simulated cores")
    print("barriers  ms alone  ms of path  work  balance  efficiency")
    worst = sorted(team, key=lambda group: alone[group].work / threads - team[group].path)[:ROWS]
    rows = [("the step", sum(alone.values(), Count()), sum(team.values(), Count()))]
    for group, one, many in rows + [(group, alone[group], team[group]) for group in worst]:
        print(
            f"{many.barriers:8} {one.work / 1e3:9.2f} {many.path / 1e3:11.3f} {many.work / one.work:5.2f}"
            f" {many.work / threads / many.path:8.0%} {one.work / threads / many.path:11.0%}  {group[:70]}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["resnet18", "gpt2", "llama", "lstm"])
    parser.add_argument("--threads", default="16,64")
    parser.add_argument("--by", choices=["kind", "kernel", "command"], default="kind")
    options = parser.parse_args()
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Compiled(WORKLOADS[name], Path(scratch)).folder
            alone = grouped(simulate(folder / "plan", folder / "data", 1), options.by)
            for threads in map(int, options.threads.split(",")):
                report(name, threads, alone, grouped(simulate(folder / "plan", folder / "data", threads), options.by))


if __name__ == "__main__":
    main()
