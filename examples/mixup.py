"""Fine-tunes timm's ConvNeXt-Atto with Mixup and CutMix, a one-cycle schedule and a moving average of the weights.

`train` is a stock PyTorch loop, with the two lines that Lockstep changes marked. The images are noisy stripes.
"""

import copy

import numpy as np
import timm
import torch
from timm.data.mixup import Mixup
from timm.loss.cross_entropy import SoftTargetCrossEntropy
from timm.utils.model_ema import ModelEmaV3
from torch import Tensor, nn

import lockstep
from examples.beside import Trained, compare, weight_gap
from examples.pvt import stripes

CLASSES = 4
# Images and their labels.
Batch = tuple[Tensor, Tensor]


def train(model: nn.Module, data: list[Batch], *, stock: bool) -> tuple[list[float], nn.Module]:
    """Returns the losses, and the model with the averaged weights."""
    np.random.seed(0)  # Mixup draws from NumPy.
    mixup = Mixup(mixup_alpha=0.2, cutmix_alpha=1.0, num_classes=CLASSES)  # type: ignore[no-untyped-call]
    mixed = [mixup(images.clone(), labels) for images, labels in data]
    criterion = SoftTargetCrossEntropy()  # type: ignore[no-untyped-call]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=2e-4, total_steps=len(data))
    ema = ModelEmaV3(model, decay=0.8)

    def loss_of(model: nn.Module, batch: Batch) -> Tensor:
        images, targets = batch
        loss: Tensor = criterion(model(images), targets)
        return loss

    model.train()
    if not stock:
        trainer = lockstep.compile(model, mixed[0], optimizer=optimizer, loss=loss_of, devices="cpu:0,cpu:1")  # Line 1.
    losses = []
    for batch in mixed:
        if stock:
            optimizer.zero_grad()
            loss = loss_of(model, batch)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        else:
            losses.append(trainer.step(batch))  # Line 2.
        scheduler.step()
        ema.update(model)
    return losses, ema.module


def draw(rows: int, side: int) -> Batch:
    batch = stripes(rows, side)
    return batch["pixel_values"], batch["labels"]


def run(start: nn.Module, side: int, steps: int) -> dict[str, float]:
    data = [draw(16, side) for _ in range(steps)]
    ours, stock, precise = copy.deepcopy(start), copy.deepcopy(start), copy.deepcopy(start).double()

    our_losses, our_average = train(ours, data, stock=False)
    stock_losses, stock_average = train(stock, data, stock=True)
    precise_losses, _ = train(precise, [(images.double(), labels) for images, labels in data], stock=True)
    gaps, _, _ = compare(
        start, Trained(ours, our_losses), Trained(stock, stock_losses), Trained(precise, precise_losses), "float64"
    )
    average = weight_gap(our_average, stock_average, start)
    print(f"the moving averages of Lockstep and PyTorch differ by {average:.1e} of the distance that they have moved")

    images, labels = draw(128, side)
    with torch.no_grad():
        scores = {"Lockstep": our_average(images), "PyTorch": stock_average(images)}
    for name, logits in scores.items():
        print(f"{name}: the averaged model gets {(logits.argmax(1) == labels).sum()} of {len(labels)} new images right")
    apart = float((scores["Lockstep"] - scores["PyTorch"]).abs().max())
    print(f"their logits are at most {apart:.1e} apart")
    return {**gaps._asdict(), "average": average, "logits": apart}


if __name__ == "__main__":
    torch.manual_seed(0)
    run(timm.create_model("convnext_atto.d2_in1k", pretrained=True, num_classes=CLASSES), side=64, steps=20)
