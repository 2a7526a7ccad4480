"""What the Python interface costs: its guards, a traced optimiser, and start-up.

tools/python -m benchmarks.interface steps
tools/python -m benchmarks.interface start-up
"""

import argparse
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import transformers
from torch import nn

import lockstep
from lockstep._native import Client

ROUNDS = 60


def gpt2(width: int, layers: int, vocabulary: int) -> nn.Module:
    sizes = {"n_embd": width, "n_layer": layers, "n_head": width // 64, "vocab_size": vocabulary, "n_positions": 128}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config.from_dict(sizes | {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0})
    model: nn.Module = transformers.AutoModelForCausalLM.from_config(config)
    return model


def tokens(rows: int, length: int) -> dict[str, torch.Tensor]:
    return {name: torch.randint(8192, (rows, length)) for name in ("input_ids", "labels")}


def timed(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        began = time.perf_counter()
        result = function(*args)
        seconds.append(time.perf_counter() - began)
        return result

    return call


def steps() -> None:
    """The two trainers take turns. All that a step spends outside the runtime counts as its guards."""
    model, batch = gpt2(256, 4, 8192), tokens(8, 128)
    trainers = {
        "built-in AdamW": lockstep.compile(copy.deepcopy(model), batch, optimizer="adamw", lr=1e-4, weight_decay=0.01),
        "traced AdamW": lockstep.compile(model, batch, optimizer=torch.optim.AdamW(model.parameters(), 1e-4)),
    }
    whole: dict[str, list[float]] = {name: [] for name in trainers}
    inside: dict[str, list[float]] = {name: [] for name in trainers}
    for _ in range(ROUNDS):
        for name, trainer in trainers.items():
            with mock.patch.object(Client, "step", timed(Client.step, inside[name])):
                timed(trainer.step, whole[name])(batch)
    for name in trainers:
        step = statistics.median(whole[name])
        guards = statistics.median(a - b for a, b in zip(whole[name], inside[name], strict=True))
        print(f"{name:15} {step * 1e3:6.1f} ms a step, of which {guards * 1e3:.2f} ms ({guards / step:.1%}) in Python")


def resident(field: str) -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field))


def start_once(self_check: bool) -> None:
    """Only the last layer norm trains, so that the trainer needs next to nothing besides the weights."""
    tiny = gpt2(64, 1, 8192)
    lockstep.compile(tiny, tokens(2, 8), optimizer=torch.optim.SGD(tiny.parameters()))  # loads all the code
    before = resident("VmRSS")
    model = gpt2(1024, 16, 50257).requires_grad_(False)
    optimizer = torch.optim.SGD(model.get_submodule("transformer.ln_f").requires_grad_().parameters())
    weights, began = sum(x.nbytes for x in model.parameters()), time.perf_counter()
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    lockstep.compile(model, tokens(2, 8), optimizer=optimizer, self_check=self_check)
    print(json.dumps([weights, resident("VmHWM") - before, time.perf_counter() - began]))


def start_up() -> None:
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        for name, cache, check in ("self-check off", first, 0), ("first time", second, 1), ("cache hit", second, 1):
            command = [sys.executable, "-c", f"from benchmarks.interface import start_once; start_once({check} > 0)"]
            said = subprocess.check_output(command, env=os.environ | {"LOCKSTEP_CACHE": cache})
            weights, peak, seconds = json.loads(said)
            print(
                f"{name:15} {seconds:5.1f} s, at most {peak / weights:.2f} times the weights' {weights / 2**20:.0f} MiB"
            )


def main() -> None:
    measures = {"steps": steps, "start-up": start_up}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    measures[parser.parse_args().measure]()


if __name__ == "__main__":
    main()
