"""ResNet-18 at 4 bits, by learned step size quantisation (Esser and others, 2020), on Fashion-MNIST.

Three plans work on one set of weights: training in float32, calibration, and quantisation-aware training.
Fashion-MNIST is by H. Xiao, K. Rasul and R. Vollgraf of Zalando Research (2017), under the MIT licence.
"""

import argparse
import copy
import gzip
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lockstep
from examples.beside import eager_step, report


class Quantize(torch.autograd.Function):
    """Rounds to whole steps in [low, high]. torch.export alone would lose this backward, and learn nothing."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, step: Tensor, low: int, high: int, damping: float) -> Tensor:
        ctx.save_for_backward(x / step)
        ctx.settings = low, high, damping
        return (x / step).clamp(low, high).round() * step

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        (steps,), (low, high, damping) = ctx.saved_tensors, ctx.settings
        inside = (steps > low) & (steps < high)
        return g * inside, g * damping * (steps.clamp(low, high).round() - steps * inside), None, None, None


class Quantizer(nn.Module):
    """With a step for each of `channels` along `axis`."""

    def __init__(self, channels: int, axis: int, low: int, high: int) -> None:
        super().__init__()
        self.mode, self.axis, self.low, self.high = "off", axis, low, high
        self.step = nn.Parameter(torch.zeros([channels if place == axis else 1 for place in range(4)]))

    def forward(self, x: Tensor) -> Tensor:
        if self.mode == "calibrate":
            with torch.no_grad():
                typical = x.abs().mean([axis for axis in range(4) if axis != self.axis], keepdim=True)
                self.step.copy_(torch.maximum(self.step, 2 * typical / self.high**0.5))
        if self.mode != "quantize":
            return x
        step = self.step.abs() + 1e-4
        quantized: Tensor = Quantize.apply(x, step, self.low, self.high, 0.01)  # type: ignore[no-untyped-call]
        return quantized


class QuantizedConv(nn.Module):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv
        self.inputs, self.weights = Quantizer(conv.in_channels, 1, 0, 15), Quantizer(conv.out_channels, 0, -8, 7)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(self.inputs(x), self.weights(self.conv.weight), None, self.conv.stride, self.conv.padding)


class Classifier(nn.Module):
    """The first and the last layer stay in float32."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net
        for name, module in list(net.named_modules()):
            if isinstance(module, nn.Conv2d) and module.in_channels > 3:
                net.set_submodule(name, QuantizedConv(module))

    def in_mode(self, mode: str) -> "Classifier":
        for module in self.modules():
            if isinstance(module, Quantizer):
                module.mode = mode
        return self

    def forward(self, image: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.net((image[:, None] / 255 - 0.29).expand(-1, 3, -1, -1) / 0.35)
        return F.cross_entropy(scores, label), (scores.argmax(1) == label).sum()


def run(net: nn.Module, train: TensorDataset, test: TensorDataset, steps: int) -> dict[str, float]:
    loader = DataLoader(train, 128, shuffle=True, drop_last=True)
    stream: Iterator[list[Tensor]] = itertools.chain.from_iterable(itertools.repeat(loader))
    model, example = Classifier(net), next(stream)
    recipe: dict[str, Any] = {"momentum": 0.9, "schedule": "cosine", "schedule_steps": steps}

    def accuracy(name: str, evaluate: Any) -> float:
        share = sum(int(evaluate(batch)[1]) for batch in DataLoader(test, 500)) / len(test)
        print(f"{name}: {share:.2%} of the test images", flush=True)
        return share

    plain = lockstep.compile(model, example, lr=0.03, group=["*.step:frozen"], **recipe)
    for batch in itertools.islice(stream, steps):
        plain.step(batch)
    results = {"float32": accuracy("float32", plain.evaluate)}

    calibration = lockstep.compile(model.in_mode("calibrate"), example, share=plain, optimizer="none")
    for batch in itertools.islice(stream, 4):
        calibration.step(batch)

    trainer = lockstep.compile(model.in_mode("quantize"), example, share=plain, lr=0.005, **recipe)
    results["calibrated"] = accuracy("4 bits, calibrated", trainer.evaluate)
    eager = copy.deepcopy(model)
    eager.load_state_dict(trainer.state_dict())
    optimizer = torch.optim.SGD(eager.parameters(), 0.005, 0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    ours, theirs = [], []
    for image, label in itertools.islice(stream, steps):
        ours.append(trainer.step((image, label)))
        theirs.append(eager_step(eager, optimizer, {"image": image, "label": label}))
        schedule.step()
    # A value that rounds the other way moves by a whole step, so the two runs soon part.
    results["first step"] = report("the first step at 4 bits", ours[:1], theirs[:1])
    results["trained"] = accuracy("4 bits, trained", trainer.evaluate)
    with torch.no_grad():
        results["PyTorch"] = accuracy("4 bits, trained by PyTorch", lambda batch: eager.eval()(*batch))
    return results


def read_set(folder: Path, prefix: str) -> TensorDataset:
    def read(name: str, header: int) -> Tensor:
        return torch.tensor(
            np.frombuffer(gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)
        )

    return TensorDataset(read("images-idx3", 16).view(-1, 28, 28), read("labels-idx1", 8).long())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with the four .gz files; by default they are downloaded")
    parser.add_argument("--steps", type=int, default=150, help="of each kind of training")
    arguments = parser.parse_args()
    folder = arguments.data or Path(torchvision.datasets.FashionMNIST("out", download=True).raw_folder)
    try:
        train, test = read_set(folder, "train"), read_set(folder, "t10k")
    except (OSError, EOFError) as error:
        parser.error(f"cannot read Fashion-MNIST: {error}")
    torch.manual_seed(0)
    run(torchvision.models.resnet18(num_classes=10), train, test, arguments.steps)


if __name__ == "__main__":
    main()
