"""Kills a training run at random moments and resumes it. It must end in the bits of one that was left alone.

tools/python -m tests.end_to_end.kills 200
"""

import random
import subprocess
import sys
import tempfile
import time

import torch
from safetensors.torch import save_file
from torch import nn

from tests.end_to_end.reports import bits
from tests.end_to_end.wrappers import Classifier, labelled
from tests.harness import LOCKSTEP, Exported, Results, flags, layout

STEPS = 60
RECIPE = {"optimizer": "adamw", "zero": 2, "precision": "f16", "loss_scale_steps": 7, "warmup_steps": 20}


class Victim:
    """Shuffled data, dropout, a schedule, a loss scale and sharded states: all that a checkpoint must hold."""

    def __init__(self, folder):
        torch.manual_seed(0)
        model = Classifier(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Dropout(0.3), nn.Linear(64, 3))
        self.exported = Exported(folder, model, labelled(4, 8, classes=3))
        self.data = self.exported.new_path("safetensors")
        save_file(labelled(51, 8, classes=3), self.data)
        self.plan = self.exported.compile(**RECIPE)
        self.options = {"batch_size": 7, "shuffle": True, "seed": 5, **layout((1, 2))}

    def start(self, out, **options):
        words = ["run", self.plan, "--data", self.data, "--out", out, *flags({**self.options, **options})]
        return subprocess.Popen([LOCKSTEP, *map(str, words)], stderr=subprocess.PIPE, text=True)

    def run(self, out=None, **options):
        return self.exported.run(self.plan, self.data, out, **{**self.options, **options})


def survive(victim, kills):
    """Returns how many runs it took to be killed that often."""
    draw, options = random.Random(0), {"steps": STEPS, "checkpoint_every": 2, "resume": True}
    began = time.monotonic()
    expected = bits(victim.run(**options))
    lifetime, runs = time.monotonic() - began, 0
    while kills > 0:
        out, runs = victim.exported.new_path("out"), runs + 1
        while True:
            process = victim.start(out, **options)
            try:
                process.wait(draw.uniform(0, 0.6 * lifetime) if kills > 0 else 300)
            except subprocess.TimeoutExpired:
                process.kill()
            message = process.communicate()[1]
            if process.returncode != -9:
                break
            kills -= 1
        assert process.returncode == 0, message
        assert "warning" not in message, message
        results = Results(out)
        assert [row["step"] for row in results.metrics] == list(range(1, STEPS + 1))
        assert bits(results) == expected
    return runs


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(f"{survive(Victim(scratch), int(sys.argv[1]))} runs lost nothing to {sys.argv[1]} kills")
