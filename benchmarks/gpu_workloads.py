"""What the GPU bundle trains. As a script, it compiles them without weights: gpu_workloads LOCKSTEP FOLDER"""

import os
import sys
import tempfile
from pathlib import Path

from benchmarks.models import LanguageModel, LlamaBlock, ResNet, pictures, text
from benchmarks.workload import Recipe, Workload, call, flags

# On simulated GPUs, the same plans get a few rows.
REHEARSAL = "LOCKSTEP_SIMULATED_KERNELS" in os.environ
SGD = {"lr": 0.01, "momentum": 0.9}
ADAMW: Recipe = {"optimizer": "adamw", "lr": 0.0003, "weight-decay": 0.1}
HALF = {"precision": "bf16"}


def small_text(model: str, **recipe: str | float) -> Workload:
    return Workload(
        lambda: LanguageModel(301, 128, 2, 2, 80) if model == "gpt2" else LanguageModel(301, 96, 2, 4, 0, LlamaBlock),
        lambda: [text(rows, length, 301) for rows, length in [(5, 64), (1, 7), *[(3, 80)] * 5]],
        {**SGD, **recipe},
        (0, 1),
    )


def small_resnet(**recipe: str | float) -> Workload:
    return Workload(
        lambda: ResNet((1, 1), 8, classes=10),
        lambda: [pictures(rows, 32, 10) for rows in (7, 3, 4, 4, 4, 4)],
        {**SGD, **recipe},
    )


CHECKED = {
    "gpt2": small_text("gpt2"),
    "gpt2-bf16": small_text("gpt2", precision="bf16"),
    "llama-saving": small_text("llama", zero=3, recompute="blocks.*"),
    "resnet": small_resnet(),
    "resnet-bf16": small_resnet(precision="bf16"),
}
RACED = {
    "gpt2-124m": Workload(
        LanguageModel, lambda: [text(2, 8) if REHEARSAL else text(16, 1024)], {**ADAMW, **HALF}, (0, 1)
    ),
    "resnet-50": Workload(ResNet, lambda: [pictures(2 if REHEARSAL else 128, 224)], {**SGD, **HALF}),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name, workload in (CHECKED | RACED).items():
            archive, plan = Path(scratch, "model.pt2"), Path(sys.argv[2], f"{name}.plan")
            workload.export(archive)
            call(
                sys.argv[1], "compile", archive, "-o", plan, "--target", "cuda", "--no-weights", *flags(workload.recipe)
            )
