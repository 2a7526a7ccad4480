"""Tests the AVX-512 code on a machine that lacks it, in an emulator. tests/avx512/emulate lists its packages.

    tools/bazel build //tools:lockstep //tools/cli:lockstep-run //runtime/cpu/dense:dense_test
    tools/python -m tests.avx512.check KERNEL

It runs the dense routines' own tests, and trains two models against PyTorch.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

from tests.end_to_end import test_processors
from tests.harness import Exported, Results, assert_trained_alike, train

PROGRAMS = "bazel-bin/tools/cli/lockstep-run", "bazel-bin/runtime/cpu/dense/dense_test"
RECIPE = {"lr": 0.01, "momentum": 0.9}


class Calls(nn.Module):
    """Each kind of library call."""

    def __init__(self):
        super().__init__()
        self.convolutions = nn.ModuleList(
            [nn.Conv2d(3, 32, 3, 2, 1), nn.Conv2d(32, 32, 3, 1, 1), nn.Conv2d(32, 32, 3, 1, 1, groups=32)]
        )
        self.encoder = nn.TransformerEncoderLayer(32, 2, 160, dropout=0.0, batch_first=True)
        self.head = nn.Linear(32, 7)

    def forward(self, x, y):
        for convolution in self.convolutions:
            x = F.gelu(convolution(x))
        tokens = x.flatten(2).transpose(1, 2)
        hidden = self.encoder(tokens, src_key_padding_mask=torch.arange(tokens.shape[1]) > 9 + 4 * y[:, None])
        return F.cross_entropy(self.head(hidden.mean(1)), y)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernel", metavar="KERNEL", help="a Linux kernel for the emulator")
    kernel = parser.parse_args().kernel
    torch.manual_seed(0)
    models = {"mixture": test_processors.Mixture(), "calls": Calls()}
    batches = [test_processors.batch(*sizes) for sizes in ((5, 15, 13), (17, 5, 33))]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        script = ["grep -q avx512vl /proc/cpuinfo"]
        for name, model in models.items():
            exported = Exported(folder / name, model, batches[0], {"x": (0, 2, 3)})
            plan, data = exported.compile(cpu="avx512", **RECIPE), exported.write(batches)
            script.append(f"lockstep-run run {name}/{plan.name} --data {name}/{data.name} --out out/{name}")
        script.append("dense_test --gtest_filter='*/1'")  # those with the processor's own routines
        (folder / "run.sh").write_text("\n".join(script) + "\n")
        subprocess.run([Path(__file__).with_name("emulate"), kernel, folder, *PROGRAMS], check=True)
        for name, model in models.items():
            expected = train(model, batches, **RECIPE)
            assert_trained_alike(Results(folder / "out" / name), expected, model.state_dict(), name)
            print(f"{name} agrees with PyTorch")


if __name__ == "__main__":
    main()
