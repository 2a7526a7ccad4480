"""Times training on this machine's cores. docs/performance.md has the method.

tools/python -m benchmarks.speed race|ranks|symbols [WORKLOAD...]
tools/python -m benchmarks.speed depth
tools/python -m benchmarks.speed prepare WORKLOAD FOLDER
"""

import argparse
import dataclasses
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks import race
from benchmarks.cpu_workloads import ADAMW, WORKLOADS
from benchmarks.models import LanguageModel, text
from benchmarks.workload import Workload, call, flags, ratio, steps_in

LOCKSTEP = "bazel-bin/tools/lockstep"
WARM_UP, TIMED = 2, 7


def median(steps: list[tuple[float, float]]) -> float:
    return statistics.median(seconds for _, seconds in steps[WARM_UP:])


class Compiled:
    def __init__(self, workload: Workload, scratch: Path, lockstep: str = LOCKSTEP) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        workload.prepare(self.folder)
        start = time.perf_counter()
        call(lockstep, "compile", self.folder / "model.pt2", "-o", self.folder / "plan", *flags(workload.recipe))
        self.seconds = time.perf_counter() - start
        self.command = [lockstep, "run", self.folder / "plan", "--data", self.folder / "data"]

    def run(self, *options: object, cores: int = 0) -> list[tuple[float, float]]:
        with tempfile.TemporaryDirectory(dir=self.folder) as out:
            pinned = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))] if cores else []
            call(*pinned, *self.command, "--steps", WARM_UP + TIMED, "--out", out, *options)
            return steps_in(Path(out))


def race_one(name: str, options: argparse.Namespace, scratch: Path) -> race.Result:
    settings = race.peer_settings(options.inductor_cache or scratch / "inductor")
    compiled = Compiled(WORKLOADS[name], scratch, options.lockstep)
    entries = {
        race.COMMAND: race.in_command(compiled.command, {}, compiled.seconds),
        race.PACKAGE: race.in_python(name, race.PACKAGE, {"LOCKSTEP_CACHE": scratch}),
        **{peer: race.in_python(name, peer, settings) for peer in race.PEERS},
    }
    entered = {who: entry for who, entry in entries.items() if who not in options.without}
    return race.run(WORKLOADS[name], entered, options.rounds)


def race_all(options: argparse.Namespace) -> int:
    """Prints each row as soon as it is known, and carries on past failures."""
    table = race.Table([who for who in race.CONTENDERS if who not in options.without])
    print(table.head(), flush=True)
    for name in options.names or WORKLOADS:
        with tempfile.TemporaryDirectory() as scratch:
            print(table.row(name, partial(race_one, name, options, Path(scratch))), flush=True)
    print(table.foot())
    if options.inductor_cache:
        print("Inductor's cache was kept, which may have shortened torch.compile's time to the first step.")
    return int(table.failed)


def ranks(name: str, scratch: Path) -> None:
    """Each rank has the workload's batch."""
    workload = WORKLOADS[name]
    doubled = [{key: torch.cat([x, x]) for key, x in batch.items()} for batch in workload.build()[1]]
    one, two = (Compiled(each, scratch) for each in (workload, dataclasses.replace(workload, batches=lambda: doubled)))
    share = ratio(lambda: median(one.run(cores=1)), lambda: median(two.run("--devices", "cpu:0,cpu:1", cores=2)))
    print(f"{name:10} two ranks have {share:.0%} of twice one core's throughput")


def symbols(name: str, scratch: Path) -> None:
    free, fixed = (
        Compiled(each, scratch) for each in (WORKLOADS[name], dataclasses.replace(WORKLOADS[name], free_axes=()))
    )
    cost = ratio(lambda: median(free.run()), lambda: median(fixed.run())) - 1
    print(f"{name:10} symbolic sizes cost {cost:+.1%}")


def depth(scratch: Path) -> None:
    for layers in (12, 40, 120):
        workload = Workload(partial(LanguageModel, 512, 64, layers, 2, 32), lambda: [text(2, 9, 512)], ADAMW, (0, 1))
        print(f"{layers:3} layers compile in {Compiled(workload, scratch).seconds:.1f} s")


def known(name: str) -> str:
    if name not in WORKLOADS:
        raise argparse.ArgumentTypeError(f"there is no {name}; choose among {', '.join(WORKLOADS)}")
    return name


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="what", required=True)
    racing = commands.add_parser("race", help="Lockstep against eager PyTorch and torch.compile")
    for command in (
        racing,
        commands.add_parser("ranks", help="two devices of one core each against one"),
        commands.add_parser("symbols", help="symbolic sizes against fixed ones"),
    ):
        command.add_argument("names", nargs="*", type=known, metavar="WORKLOAD", help=", ".join(WORKLOADS))
    optional = [race.PACKAGE, race.TORCH_COMPILE]
    racing.add_argument("--without", action="append", default=[], choices=optional, help="leave a contender out")
    racing.add_argument("--inductor-cache", type=Path, metavar="FOLDER", help="keep Inductor's cache between runs")
    racing.add_argument("--rounds", type=int, default=5, help="how many timed turns each contender takes")
    racing.add_argument("--lockstep", default=LOCKSTEP, metavar="PATH", help="the command to race")
    commands.add_parser("depth", help="compile time against the number of layers")
    preparing = commands.add_parser("prepare", help="write model.pt2, data/ and flags, to compile and run by hand")
    preparing.add_argument("name", type=known, metavar="WORKLOAD")
    preparing.add_argument("folder", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    if options.what == "race" and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.what == "prepare" and (options.folder / "data").exists():
        parser.error(f"{options.folder / 'data'} exists; choose another folder, or remove it")
    return options


def main() -> int:
    options = arguments()
    if options.what == "race":
        return race_all(options)
    with tempfile.TemporaryDirectory() as scratch:
        if options.what == "prepare":
            WORKLOADS[options.name].prepare(options.folder)
        elif options.what == "depth":
            depth(Path(scratch))
        else:
            for name in options.names or WORKLOADS:
                {"ranks": ranks, "symbols": symbols}[options.what](name, Path(scratch))
    return 0


if __name__ == "__main__":
    sys.exit(main())
