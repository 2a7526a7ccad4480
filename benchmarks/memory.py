"""Measures what sharding and recomputation save on GPT-2 124M with AdamW. docs/memory.md has the method.

tools/python -m benchmarks.memory
"""

import functools
import random
import re
import statistics
import tempfile
from pathlib import Path

from benchmarks.models import LanguageModel, text
from benchmarks.workload import Recipe, Workload, call, flags, save_batches, steps_in

LOCKSTEP = "bazel-bin/tools/lockstep"
RECIPE: Recipe = {"optimizer": "adamw", "lr": 0.0003, "clip-norm": 1.0}
KINDS = ("weights", "gradients", "optimiser", "activations", "workspace")
MIB = 2**20


class Bench:
    def __init__(self, folder: Path, depth: int) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        workload = Workload(functools.partial(LanguageModel, depth=depth), lambda: [text(2, 9)], RECIPE, (0, 1))
        workload.export(self.folder / "model.pt2")
        self.parameters = sum(weight.numel() for weight in workload.model().parameters())

    def compile(self, *options: object) -> Path:
        plan = Path(tempfile.mkdtemp(dir=self.folder), "model.plan")
        call(LOCKSTEP, "compile", self.folder / "model.pt2", "-o", plan, *flags(RECIPE), *options)
        return plan

    def run(self, lengths: list[int], *options: object) -> tuple[float, str]:
        """The median seconds a step, and the line about memory."""
        plan = self.compile(*options)
        data = save_batches([text(1, length) for length in lengths], plan.with_name("data"))
        report = call(LOCKSTEP, "run", plan, "--data", data, "--out", plan.with_name("out"))
        return statistics.median(step[1] for step in steps_in(plan.with_name("out"))[1:]), re.findall(
            "peak memory.*iB", report
        )[0]


def forecast(plan: Path, length: int, ranks: int = 1) -> dict[str, float]:
    """For the first rank, with a row on each."""
    report = call(LOCKSTEP, "inspect", plan, "--ranks", ranks, "--batch-size", ranks, "--size", f"tokens_dim1={length}")
    totals, kinds = (line.replace(",", "").split() for line in re.findall(r"^  cpu:0 .*", report, re.MULTILINE))
    reserved = float(totals[-2]) * {"MiB": MIB, "GiB": 1024 * MIB}[totals[-1]]
    return {"peak": int(totals[-3]), "reserved": reserved, **dict(zip(KINDS, map(int, kinds[1:]), strict=True))}


def sharding(bench: Bench) -> None:
    for stage in (2, 3):
        plan = bench.compile("--zero", stage, "--no-weights")
        for ranks in (2, 4, 8):
            ideal, held = 4 + 12 / ranks if stage == 2 else 16 / ranks, forecast(plan, 1, ranks)
            state = sum(held[kind] for kind in KINDS[:3])
            print(
                f"stage {stage}, {ranks} ranks:",
                f"{state / bench.parameters:.2f} bytes a parameter, ideally {ideal:.2f};",
                f"{(state - ideal * bench.parameters) / MIB:.0f} MiB over; peak {held['peak'] / MIB:.0f} MiB",
            )


def recomputation(bench: Bench, half: Bench) -> None:
    for options in ([], ["--recompute", "blocks.*"]):
        deep, shallow = (
            forecast(each.compile("--no-weights", *options), 1024, 1)["activations"] for each in (bench, half)
        )
        seconds, memory = bench.run([1024] * 5, *options)
        block = (deep - shallow) / 6 / MIB
        print(f"{' '.join(options) or 'plain'}: {block:.1f} MiB a block, {seconds:.2f} s a step, {memory}")


def fragmentation(bench: Bench) -> None:
    lengths, plan = random.Random(0).choices(range(1, 1025), k=1000), bench.compile("--no-weights")
    forecasts = {length: forecast(plan, length) for length in set(lengths)}
    for steps in (1000, 10):
        peak, reserved = (max(forecasts[length][key] for length in lengths[:steps]) for key in ("peak", "reserved"))
        print(f"{steps} steps, replayed: peak {peak / MIB:.0f} MiB, reserved {reserved / peak:.3f} times that")
    print("10 steps, run:", bench.run(lengths[:10])[1])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        whole = Bench(Path(scratch), 12)
        sharding(whole)
        recomputation(whole, Bench(Path(scratch), 6))
        fragmentation(whole)
