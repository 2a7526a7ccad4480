"""A model with its data and recipe, and how to train it in PyTorch and in Lockstep. Needs only PyTorch."""

import ctypes
import json
import statistics
import struct
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from benchmarks.models import Batch

Recipe = Mapping[str, str | float]


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    batches: Callable[[], list[Batch]]
    recipe: Recipe
    free_axes: tuple[int, ...] = (0,)

    def build(self) -> tuple[nn.Module, list[Batch]]:
        torch.manual_seed(0)
        return self.model(), self.batches()

    def export(self, path: Path) -> None:
        model, batches = self.build()
        shapes = {
            name: {axis: torch.export.Dim.DYNAMIC for axis in self.free_axes if axis < tensor.dim()}
            for name, tensor in batches[0].items()
        }
        torch.export.save(torch.export.export(model, (), batches[0], dynamic_shapes=shapes), path)

    def prepare(self, folder: Path) -> None:
        """Writes what the command needs: model.pt2, the batches in `data`, and the recipe in `flags`."""
        folder.mkdir(parents=True, exist_ok=True)
        save_batches(self.build()[1], folder / "data")
        (folder / "flags").write_text(" ".join(flags(self.recipe)) + "\n")
        self.export(folder / "model.pt2")

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        adamw = self.recipe.get("optimizer") == "adamw"
        rate, decay = float(self.recipe["lr"]), float(self.recipe.get("weight-decay", 0.01 if adamw else 0))
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        if adamw:
            return torch.optim.AdamW(weights, rate, weight_decay=decay, fused=True)
        return torch.optim.SGD(weights, rate, float(self.recipe.get("momentum", 0)), weight_decay=decay, fused=True)

    def train(self, model: nn.Module, batches: Iterable[Batch], half: bool = False) -> list[tuple[float, float]]:
        return list(self.steps(model, batches, half))

    def steps(self, model: nn.Module, batches: Iterable[Batch], half: bool = False) -> Iterator[tuple[float, float]]:
        """Each step's loss and seconds in PyTorch, on the model's device and in its type."""
        update, weight = self.optimizer(model), next(model.parameters())
        for batch in batches:
            start = time.perf_counter()
            own = {
                name: x.to(weight.device, weight.dtype if x.is_floating_point() else None, True)
                for name, x in batch.items()
            }
            with torch.autocast(weight.device.type, torch.bfloat16, half):
                loss = model(**own)
            loss.backward()
            update.step()
            update.zero_grad()
            yield loss.item(), time.perf_counter() - start


def changing_axes(batches: list[Batch]) -> dict[str, list[int]]:
    """By input, the axes whose sizes differ between the batches."""
    return {
        name: axes
        for name, first in batches[0].items()
        if (axes := [axis for axis in range(first.dim()) if len({batch[name].shape[axis] for batch in batches}) > 1])
    }


def flags(options: Mapping[str, object]) -> list[str]:
    return [word for key, value in options.items() for word in (f"--{key}", str(value))]


def call(*command: object, timeout: float | None = None) -> str:
    """All that the command printed. Raises if it fails."""
    done = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=timeout
    )
    if done.returncode:
        raise RuntimeError(f"{done.stdout}exit status {done.returncode}")
    return done.stdout


def save(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    """Writes a .safetensors file of float32 and int64 tensors."""
    header, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        header[name] = {
            "dtype": "F32" if tensor.is_floating_point() else "I64",
            "shape": tensor.shape,
            "data_offsets": (start, end),
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for tensor in map(torch.Tensor.contiguous, tensors.values()):
            file.write(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))


def save_batches(batches: Iterable[Batch], folder: Path) -> Path:
    folder.mkdir()
    for index, batch in enumerate(batches):
        save(batch, folder / f"{index:05}.safetensors")
    return folder


def steps_in(out: Path) -> list[tuple[float, float]]:
    """Each step's loss and seconds, from a run's folder. A line that is still being written is left out."""
    rows = map(json.loads, (out / "metrics.jsonl").read_text().split("\n")[:-1])
    return [(float(row["loss"]), row["seconds"]) for row in rows]


def ratio(first: Callable[[], float], second: Callable[[], float]) -> float:
    """The median of five, taken in turn, since a shared machine's speed drifts."""
    return statistics.median(first() / second() for _ in range(5))
