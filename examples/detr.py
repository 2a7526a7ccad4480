"""DETR with ResNet-50 (Carion and others, 2020): detection at any image size, and then fine-tuning.

The scenes are flowers pasted on a view of a palace, so nothing but the model is downloaded. The two photographs
come with scikit-learn, and are by danielbuechele and vultilion, under CC BY 2.0.
"""

import argparse
import copy
from typing import Any

import torch
import transformers
from sklearn.datasets import load_sample_images
from torch import Tensor, nn
from torch.nn import functional as F

import lockstep
from examples.beside import Batch, eager_step, largest_gap, report

DYNAMIC = {"image": (2, 3), "mask": (1, 2), "boxes": (1,), "labels": (1,)}
FOUR_DEVICES = "cpu:0,cpu:1,cpu:2,cpu:3"
LAYOUTS: dict[str, dict[str, Any]] = {
    "1 device": {},
    "4 devices": {"devices": FOUR_DEVICES},
    "2 replicas of tensor=2": {"devices": FOUR_DEVICES, "mesh": {"tensor": 2}},
}


def generalised_iou(a: Tensor, b: Tensor) -> Tensor:
    """Of boxes given by centre and size."""
    a_low, a_high = a[..., :2] - a[..., 2:] / 2, a[..., :2] + a[..., 2:] / 2
    b_low, b_high = b[..., :2] - b[..., 2:] / 2, b[..., :2] + b[..., 2:] / 2
    common = (torch.minimum(a_high, b_high) - torch.maximum(a_low, b_low)).clamp(min=0).prod(-1)
    union = a[..., 2:].prod(-1) + b[..., 2:].prod(-1) - common
    hull = (torch.maximum(a_high, b_high) - torch.minimum(a_low, b_low)).prod(-1)
    return common / union + union / hull - 1


def set_loss(logits: Tensor, guesses: Tensor, boxes: Tensor, labels: Tensor, count: Tensor) -> Tensor:
    """DETR's loss, on targets that are padded to one length. Only each row's first `count` are real."""
    guess, truth = guesses[:, None], boxes[:, :, None]
    geometry = 5 * (guess - truth).abs().sum(-1) + 2 * (1 - generalised_iou(guess, truth))  # [rows, targets, queries]
    belief = logits.softmax(-1).transpose(1, 2).gather(1, labels[..., None].expand_as(geometry))
    query = lockstep.assign(geometry - belief, count)
    real = torch.arange(boxes.shape[1]) < count[:, None]
    matched = (query[..., None] == torch.arange(logits.shape[1])) & real[..., None]

    nothing = logits.shape[-1] - 1
    wanted = torch.where(matched.any(1), (matched * labels[..., None]).sum(1), nothing)
    weights = torch.where(torch.arange(nothing + 1) == nothing, 0.1, 1.0).to(logits.dtype)
    return F.cross_entropy(logits.transpose(1, 2), wanted, weights) + (geometry * matched).sum() / count.sum().clamp(
        min=1
    )


class Detector(nn.Module):
    """Gives the loss of every decoder layer if there are targets, and otherwise the last layer's detections."""

    def __init__(self, detr: transformers.DetrForObjectDetection) -> None:
        super().__init__()
        self.detr = detr

    def forward(self, image: Tensor, mask: Tensor, **targets: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        layers = self.detr.model(image, mask).intermediate_hidden_states
        outputs = [(self.detr.class_labels_classifier(x), self.detr.bbox_predictor(x).sigmoid()) for x in layers]
        return torch.stack([set_loss(*output, **targets) for output in outputs]).sum() if targets else outputs[-1]


def resized(photo: Tensor, height: int, width: int) -> Tensor:
    return F.interpolate(photo[None], (height, width), mode="bilinear", antialias=True)[0]


def scenes(rows: int, height: int, width: int) -> Batch:
    """Each row is narrower than the one before, and padded. A flower's label is how its colours are rotated."""
    palace, flower = (torch.tensor(photo).permute(2, 0, 1) / 58 - 2 for photo in load_sample_images().images)
    image, mask = torch.zeros(rows, 3, height, width), torch.zeros(rows, height, width, dtype=torch.int64)
    count = torch.randint(1, 4, (rows,))
    targets = int(count.max())
    boxes = torch.cat([0.3 + 0.4 * torch.rand(rows, targets, 2), 0.15 + 0.35 * torch.rand(rows, targets, 2)], -1)
    labels = torch.randint(3, (rows, targets))
    for row in range(rows):
        used, (top, left) = width - row * width // 16, torch.randint(150, (2,)).tolist()
        image[row, :, :, :used], mask[row, :, :used] = resized(palace[:, top:, left:], height, used), 1
        for (x, y, w, h), label in zip(boxes[row, : count[row]].tolist(), labels[row].tolist(), strict=False):
            spot = image[row, :, int((y - h / 2) * height) : int((y + h / 2) * height)]
            spot = spot[..., int((x - w / 2) * used) : int((x + w / 2) * used)]
            spot.copy_(resized(flower[:, 80:380, 160:460].roll(label, 0), *spot.shape[1:]))
    return {"image": image, "mask": mask, "boxes": boxes, "labels": labels, "count": count}


def eager_losses(model: nn.Module, data: list[Batch], warmup_steps: int) -> list[float]:
    groups = [
        {"params": [p for name, p in model.named_parameters() if ("backbone" in name) == slow], "lr": lr}
        for slow, lr in ((False, 1e-5), (True, 1e-6))
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / warmup_steps))
    losses = []
    for batch in data:
        losses.append(eager_step(model, optimizer, batch, clip_norm=0.1))
        schedule.step()
    return losses


def nudged(model: nn.Module) -> nn.Module:
    """A copy with half of the weights changed in their last bit. It shows how far rounding alone carries a run."""
    other = copy.deepcopy(model)
    with torch.no_grad():
        for weight in other.parameters():
            weight.copy_(weight.where(torch.rand_like(weight) < 0.5, weight.nextafter(2 * weight)))
    return other


def run(
    detr: transformers.DetrForObjectDetection, sizes: list[tuple[int, int]], steps: int, warmup_steps: int
) -> dict[str, float]:
    model = Detector(detr).eval()  # which switches dropout off; this model's batch norm is frozen anyway
    data = [scenes(4, 160 + 16 * (step % 3), 208 - 24 * (step % 2)) for step in range(steps)]
    recipe: dict[str, Any] = {
        "optimizer": "adamw",
        "lr": 1e-5,
        "weight_decay": 1e-4,
        "clip_norm": 0.1,
        "warmup_steps": warmup_steps,
        "group": ["*backbone*:lr=1e-6"],
    }
    gaps, curves = {}, {}
    for layout, options in LAYOUTS.items():
        trainer = lockstep.compile(model, data[0], dynamic=DYNAMIC, **options, **recipe)
        for height, width in () if options else sizes:
            batch = {name: x for name, x in scenes(2, height, width).items() if name in ("image", "mask")}
            with torch.no_grad():
                gaps[f"{height}x{width}"] = gap = largest_gap(trainer.evaluate(batch), model(**batch))
            print(f"{height} x {width}: logits and boxes are at most {gap:.1e} from PyTorch's", flush=True)
        curves[f"on {layout}"] = [trainer.step(batch) for batch in data]
    theirs = eager_losses(copy.deepcopy(model), data, warmup_steps)
    gaps |= {name: report(f"{name}, against PyTorch", curve, theirs) for name, curve in curves.items()}
    report("PyTorch, against itself nudged", theirs, eager_losses(nudged(model), data, warmup_steps))
    exact = eager_losses(model.double(), data, warmup_steps)
    return gaps | {"float64": report("PyTorch, against itself in float64", theirs, exact)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the scenes")
    parser.add_argument("--warmup-steps", type=int, default=20, help="1 for none")
    arguments = parser.parse_args()
    if arguments.warmup_steps < 1:
        parser.error("--warmup-steps must be at least 1")
    pretrained = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50", auxiliary_loss=True)
    torch.manual_seed(arguments.seed)
    run(pretrained, [(480, 640), (333, 500), (800, 601), (97, 131)], steps=20, warmup_steps=arguments.warmup_steps)
