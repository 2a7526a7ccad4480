"""Writes what Lockstep needs to learn handwritten digits: an exported model and two files of whole arrays.

The images are scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and
C. Kaynak (1998), from the UCI Machine Learning Repository.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.nn import functional as F


def stage(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class DigitReader(nn.Module):
    """An ordinary one-device model. Lockstep asks only that forward returns the loss first."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            stage(1, 16),
            stage(16, 32),
            nn.MaxPool2d(2),
            stage(32, 32),
            nn.Flatten(),
            nn.Dropout(0.25),
            nn.Linear(32 * 4 * 4, 10),
        )

    def forward(self, image: Tensor, label: Tensor) -> dict[str, Tensor]:
        scores = self.net(image)
        guess = scores.argmax(1)
        return {"loss": F.cross_entropy(scores, label), "accuracy": (guess == label).float().mean(), "guess": guess}


def export_model(path: Path) -> None:
    # The example's values do not matter. Its batch axis is declared dynamic, so that the plan takes any number of rows.
    example = torch.zeros(4, 1, 8, 8), torch.zeros(4, dtype=torch.int64)
    rows = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(DigitReader(), example, dynamic_shapes={"image": rows, "label": rows})
    torch.export.save(program, path)


def read_digits() -> list[dict[str, np.ndarray]]:
    """The arrays are named as forward's arguments. The same fifth of the rows is always held out."""
    digits = load_digits()
    image = (digits.images[:, None] / 16).astype(np.float32)
    label = digits.target.astype(np.int64)
    train, held_out = train_test_split(np.arange(len(label)), test_size=0.2, stratify=label, random_state=0)
    return [{"image": image[rows], "label": label[rows]} for rows in (train, held_out)]


def write_data(folder: Path) -> None:
    for name, part in zip(("train", "held_out"), read_digits(), strict=True):
        np.savez(folder / f"{name}.npz", image=part["image"], label=part["label"])


def main() -> None:
    parser = argparse.ArgumentParser(description="Export the digit reader and write its data.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="of the initial weights")
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    export_model(arguments.folder / "model.pt2")
    write_data(arguments.folder)


if __name__ == "__main__":
    main()
