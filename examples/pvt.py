"""PVT-v2 (Wang and others, 2022) with recomputation, ZeRO-2 and float16 together, on two devices.

It starts from random weights, and learns to tell the directions of noisy stripes.
"""

import copy
from typing import Any

import torch
import transformers

import lockstep
from examples.beside import Batch, eager_step, report


def stripes(rows: int, side: int) -> Batch:
    labels = torch.randint(4, (rows,))
    angle, places = (labels * torch.pi / 4).view(-1, 1, 1, 1), torch.arange(side)
    waves = (0.4 * (angle.cos() * places + angle.sin() * places[:, None])).sin()
    return {"pixel_values": waves + torch.randn(rows, 3, side, side), "labels": labels}


def run(config: transformers.PvtV2Config, side: int, steps: int) -> float:
    torch.manual_seed(0)
    model = transformers.PvtV2ForImageClassification(config)
    data = [stripes(8 - step % 3, side) for step in range(steps)]
    saving: dict[str, Any] = {"recompute": "*.blocks.*", "zero": 2, "precision": "f16", "loss_scale": 1024}
    trainer = lockstep.compile(model, data[0], devices="cpu:0,cpu:1", optimizer="adamw", lr=1e-5, **saving)
    losses = [trainer.step(batch) for batch in data]

    eager = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(eager.parameters(), lr=1e-5)
    return report(
        "float16, against PyTorch in float32", losses, [eager_step(eager, optimizer, batch) for batch in data]
    )


if __name__ == "__main__":
    run(transformers.PvtV2Config(id2label=dict(enumerate("|/-\\"))), side=224, steps=20)
