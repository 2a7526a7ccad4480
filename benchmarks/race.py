"""Races processes that train one workload, and tabulates the results. Needs only PyTorch.

A shared machine's speed drifts, so the contenders take timed turns, and each batch counts with its median time.
Each is a process that keeps training and logging to metrics.jsonl. It is suspended outside its turn, so its idle
threads cannot spin while another is timed. The step that the suspension interrupted is not counted.
"""

import contextlib
import math
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from benchmarks import matmul_limit
from benchmarks.workload import Workload, steps_in

CONTENDERS = COMMAND, PACKAGE, EAGER, TORCH_COMPILE = "lockstep", "lockstep.compile", "eager", "torch.compile"
PEERS = EAGER, TORCH_COMPILE
# A turn has at least this many timed steps, and takes each batch equally often.
TURN = 3
# A contender is killed long before this step. It only ends one that has outlived its race.
LAST_STEP = 10_000
POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Entry:
    """How to start a contender. The command must take --steps and --out."""

    command: Sequence[object]
    settings: Mapping[str, object]
    seconds_compiling: float = 0


def in_command(command: Sequence[object], settings: Mapping[str, object], seconds_compiling: float = 0) -> Entry:
    # The time for which it is suspended must not count as a hang.
    return Entry([*command, "--timeout", 86400, "--checkpoint-seconds", 0], settings, seconds_compiling)


def in_python(name: str, who: str, settings: Mapping[str, object], *options: object) -> Entry:
    return Entry([sys.executable, "-W", "ignore", "-m", "benchmarks.cpu_contender", name, who, *options], settings)


def peer_settings(inductor_cache: Path) -> dict[str, object]:
    """PyTorch's heap is never trimmed."""
    settings = {"TORCHINDUCTOR_CACHE_DIR": inductor_cache.absolute(), "MALLOC_MMAP_MAX_": 0}
    settings["MALLOC_TRIM_THRESHOLD_"] = 2**34
    if (sleef := Path(sys.prefix, "lib/libsleef.so")).exists():
        # Without these, conda-forge's torch.compile emits scalar code.
        settings |= {"LD_PRELOAD": sleef, "LD_LIBRARY_PATH": sleef.parent}
    return settings


class Contender:
    def __init__(self, process: subprocess.Popen[bytes], folder: Path, deadline: float) -> None:
        self.process, self.folder, self.deadline = process, folder, deadline

    def steps(self) -> list[tuple[float, float]]:
        return steps_in(self.folder / "out") if (self.folder / "out/metrics.jsonl").exists() else []

    def advance(self, count: int, everyone: Iterable["Contender"]) -> list[tuple[int, tuple[float, float]]]:
        """Lets it run alone for that many more steps, and returns them with their numbers."""
        others = [each for each in everyone if each is not self]
        done = len(self.steps())
        self.process.send_signal(signal.SIGCONT)
        while len(steps := self.steps()) < done + count:
            if self.process.poll() is not None:
                raise RuntimeError(f"{(self.folder / 'log').read_text()}exit status {self.process.returncode}")
            if time.monotonic() > self.deadline:
                raise RuntimeError("no time was left")
            for other in others:  # Job control, such as a shell's `fg`, wakes them all.
                other.process.send_signal(signal.SIGSTOP)
            time.sleep(POLL_SECONDS)
        self.process.send_signal(signal.SIGSTOP)
        return list(enumerate(steps[done : done + count], done))

    def peak_mebibytes(self) -> float:
        """Not every sandbox's kernel reports it."""
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())
        return int(peak[1]) / 1024 if peak else math.nan


@contextlib.contextmanager
def started(entry: Entry, deadline: float) -> Iterator[Contender]:
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w") as log:
        command = list(map(str, [*entry.command, "--steps", LAST_STEP, "--out", Path(scratch, "out")]))
        settings = os.environ | {name: str(value) for name, value in entry.settings.items()}
        with subprocess.Popen(command, stdout=log, stderr=log, env=settings) as process:
            try:
                yield Contender(process, Path(scratch), deadline)
            finally:
                process.kill()


@dataclass
class Measured:
    losses: list[float]  # of the warm-up
    first: float  # seconds to compile and to take the first step
    seconds: dict[int, list[float]] = field(default_factory=dict)  # of the timed steps, by batch
    mebibytes: float = 0

    @property
    def step(self) -> float:
        """A virtual machine may stall one step in five, so a mean of even a few steps would often hold a stall."""
        return statistics.mean(map(statistics.median_low, self.seconds.values()))


@dataclass
class Result:
    measured: dict[str, Measured] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    operations: float = 0
    random: bool = False  # Each contender draws other masks, so their losses differ.

    def peers(self) -> list[Measured]:
        return [self.measured[who] for who in PEERS if who in self.measured]

    def speed_up(self, who: str) -> float:
        return min(peer.step for peer in self.peers()) / self.measured[who].step

    def loss_error(self, who: str) -> float:
        """The largest relative difference from eager PyTorch. Each loss depends on all the updates before it."""
        own, eager = (torch.tensor(self.measured[each].losses, dtype=torch.float64) for each in (who, EAGER))
        return (own / eager - 1).abs().max().item()

    def check_losses(self, allowed: float) -> None:
        for who, measured in self.measured.items():
            if not all(map(math.isfinite, measured.losses)):
                self.failures[who] = "a loss is not finite"
            elif not self.random and EAGER in self.measured and not self.loss_error(who) <= allowed:
                self.failures[who] = f"a loss is off by {self.loss_error(who):.1e}"


def summary(error: Exception) -> str:
    """Prints the whole error, and returns its most telling line."""
    print(error, file=sys.stderr)
    lines = str(error).splitlines() or [repr(error)]
    return next((line for line in reversed(lines) if "error" in line.lower()), lines[-1])[:200]


def describe(workload: Workload) -> tuple[Result, int]:
    """A result without measurements, and the number of batches."""
    model, batches = workload.build()
    generator = torch.get_rng_state()
    operations = matmul_limit.operations(model, batches)
    return Result(operations=operations, random=not torch.equal(generator, torch.get_rng_state())), len(batches)


def run(
    workload: Workload, entries: Mapping[str, Entry], rounds: int, allowed: float = 1e-3, deadline: float = math.inf
) -> Result:
    """`allowed` bounds the losses' relative error. The others carry on if a contender fails."""
    result, batches = describe(workload)
    turn = batches * math.ceil(TURN / batches)
    with contextlib.ExitStack() as stack:
        running: dict[str, Contender] = {}

        @contextlib.contextmanager
        def or_retire(who: str) -> Iterator[None]:
            try:
                yield
            except RuntimeError as error:
                result.failures[who] = summary(error)
                result.measured.pop(who, None)
                running.pop(who).process.kill()

        for who, entry in entries.items():
            running[who] = stack.enter_context(started(entry, deadline))
            with or_retire(who):
                warm_up = [step for _, step in running[who].advance(turn, running.values())]
                result.measured[who] = Measured([loss for loss, _ in warm_up], entry.seconds_compiling + warm_up[0][1])
        for _ in range(rounds):
            for who, contender in list(running.items()):
                with or_retire(who):
                    for number, (_, seconds) in contender.advance(1 + turn, running.values())[1:]:
                        result.measured[who].seconds.setdefault(number % batches, []).append(seconds)
                    result.measured[who].mebibytes = contender.peak_mebibytes()
    result.check_losses(allowed)
    return result


class Table:
    """A Markdown table of results. A cell with several figures has them in the order of the contenders."""

    def __init__(self, contenders: Sequence[str]) -> None:
        self.contenders = contenders
        self.speed_ups: dict[str, list[float]] = {who: [] for who in contenders if who not in PEERS}
        self.rate = matmul_limit.best_rate()
        self.failed = False

    def titles(self) -> list[str]:
        ours = " / ".join(self.speed_ups)
        return [
            "workload",
            *(f"ms per step: {who}" for who in self.contenders),
            *(f"times the faster peer: {who}" for who in self.speed_ups),
            f"share of the matmul limit: {COMMAND}",
            f"peak MiB: {ours} / the leaner peer",
            f"seconds to the first step: {' / '.join(self.contenders)}",
            "losses against eager",
        ]

    def head(self) -> str:
        return self.line(self.titles()) + "\n" + self.line(["---"] * len(self.titles()))

    def line(self, cells: Sequence[str]) -> str:
        return f"| {' | '.join([*cells, *[''] * (len(self.titles()) - len(cells))])} |"

    def row(self, name: str, race: Callable[[], Result]) -> str:
        """Runs the race."""
        try:
            result = race()
        except Exception as error:  # One workload's failure must not hide the results of the others.
            self.failed = True
            return self.line([name, f"FAILED: {summary(error)}"])
        self.failed |= bool(result.failures)
        self.rate = max(self.rate, matmul_limit.best_rate())
        measured, peers = result.measured, result.peers()
        ratios = {who: result.speed_up(who) for who in self.speed_ups if peers and who in measured}
        for who, ratio in ratios.items():
            self.speed_ups[who].append(ratio)

        def each(contenders: Sequence[str], show: Callable[[Measured], str]) -> list[str]:
            return [show(measured[who]) if who in measured else "-" for who in contenders]

        leaner = f"{min(peer.mebibytes for peer in peers):,.0f}" if peers else "-"
        cells = [
            name,
            *each(self.contenders, lambda x: f"{1e3 * x.step:,.0f}"),
            *(f"{ratios[who]:.2f}" if who in ratios else "-" for who in self.speed_ups),
            *each([COMMAND], lambda x: f"{result.operations / self.rate / x.step:.0%}"),
            " / ".join([*each(list(self.speed_ups), lambda x: f"{x.mebibytes:,.0f}"), leaner]),
            " / ".join(each(self.contenders, lambda x: f"{x.first:.1f}")),
            self.verdict(result),
        ]
        return self.line(cells)

    def verdict(self, result: Result) -> str:
        if result.failures:
            return "; ".join(f"{who} FAILED: {cause}" for who, cause in result.failures.items())
        if result.random:
            return "not compared: dropout"
        return f"within {max(map(result.loss_error, self.speed_ups)):.0e}"

    def foot(self) -> str:
        means = [f"{statistics.geometric_mean(each):.2f}" if each else "-" for each in self.speed_ups.values()]
        return (
            self.line(["geometric mean", *[""] * len(self.contenders), *means])
            + f"\n\nThe best float32 matrix product ran at {self.rate / 1e9:.0f} GFLOP/s."
        )
