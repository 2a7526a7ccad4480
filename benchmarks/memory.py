"""Measures what sharding and recomputation save on GPT-2 124M with AdamW. docs/memory.md has the method.

tools/python -m benchmarks.memory
"""

import functools
import random
import re
import tempfile
from pathlib import Path

from benchmarks.models import LanguageModel, text
from benchmarks.workload import Recipe, Workload, call, flags, ratio, save_batches, steps_in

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


def run(plan: Path, lengths: list[int]) -> tuple[float, str]:
    """The last step's seconds, and the line about memory."""
    with tempfile.TemporaryDirectory() as scratch:
        data, out = save_batches([text(1, length) for length in lengths], Path(scratch, "data")), Path(scratch, "out")
        report = call(LOCKSTEP, "run", plan, "--data", data, "--out", out)
        return steps_in(out)[-1][1], re.findall("peak memory.*iB", report)[0]


def forecast(plan: Path, length: int, ranks: int = 1, rows: int = 1) -> dict[str, float]:
    """For the first rank, with that many rows on each."""
    sizes = {"ranks": ranks, "batch-size": ranks * rows, "size": f"tokens_dim1={length}"}
    report = call(LOCKSTEP, "inspect", plan, *flags(sizes))
    totals, kinds = (line.replace(",", "").split() for line in re.findall(r"^  cpu:0 .*", report, re.MULTILINE))
    return {"peak": int(totals[-4]), "reserved": int(totals[-1]), **dict(zip(KINDS, map(int, kinds[1:]), strict=True))}


def sharding(bench: Bench) -> None:
    for stage in (2, 3):
        plan = bench.compile("--zero", stage, "--no-weights")
        for ranks in (2, 4, 8):
            ideal, held = 4 + 12 / ranks if stage == 2 else 16 / ranks, forecast(plan, 1, ranks)
            state = sum(held[kind] for kind in KINDS[:3])
            print(
                f"stage {stage}, {ranks} ranks:",
                f"{state / bench.parameters:.2f} bytes a parameter, ideally {ideal:.2f};",
                f"{(held['peak'] - state) / MIB:.0f} MiB in flight",
            )


def recomputation(bench: Bench, half: Bench) -> None:
    for options in ([], ["--recompute", "blocks.*"]):
        deep, shallow = (
            forecast(each.compile("--no-weights", *options), 1024, rows=8)["activations"] for each in (bench, half)
        )
        print(f"{' '.join(options) or 'plain'}: {(deep - shallow) / 6 / MIB:.1f} MiB a block")
    plain, saving = bench.compile(), bench.compile("--recompute", "blocks.*")
    cost = ratio(lambda: run(saving, [1024] * 2)[0], lambda: run(plain, [1024] * 2)[0])
    print(f"recomputing takes {cost - 1:.0%} more time")


def fragmentation(bench: Bench) -> None:
    lengths, plan = random.Random(0).choices(range(1, 1025), k=1000), bench.compile("--no-weights")
    forecasts = {length: forecast(plan, length) for length in set(lengths)}
    for steps in (1000, 10):
        peak, reserved = (max(forecasts[length][key] for length in lengths[:steps]) for key in ("peak", "reserved"))
        print(f"{steps} steps, replayed: peak {peak / MIB:.0f} MiB, reserved {reserved / peak:.3f} times that")
    print("10 steps, run:", run(bench.compile(), lengths[:10])[1])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        whole = Bench(Path(scratch), 12)
        sharding(whole)
        recomputation(whole, Bench(Path(scratch), 6))
        fragmentation(whole)
