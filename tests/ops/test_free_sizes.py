"""Ops for which torch.export fixes a size, and lockstep.export leaves it free."""

import torch
import torch.nn.functional as F

import lockstep
from tests.harness import Exported
from tests.ops.test_import import Model, rows


def exported_by_lockstep(folder, model, example, dynamic):
    exported = Exported(folder, model, example, {"x": ()})
    lockstep.export(model, example, exported.archive, dynamic={"x": dynamic})
    return exported


def test_pools_whose_last_window_overhangs(tmp_path):
    def body(self, x):
        h = x * self.w[:, None, None]
        pooled = [F.avg_pool2d(h, 3, 2, ceil_mode=True), F.avg_pool2d(h, 2, 2, 1, ceil_mode=True)]
        pooled += [F.max_pool2d(h, 2, 3, 1, ceil_mode=True), F.max_pool2d(h, 2, 2, 1, 2, ceil_mode=True)]
        return sum(y.sin().mean() * y.shape[2] / y.shape[3] for y in pooled)

    batches = rows(*((3, 4, n, n + 1) for n in (8, 5, 6, 7, 3)))
    exported_by_lockstep(tmp_path, Model(body), batches[0], (2, 3)).check_training(batches)


def test_cross_entropy_with_probabilities(tmp_path):
    def body(self, x):
        logits, target, weight = x * self.w[:, None], x.softmax(1), torch.tensor([1, 2, 0.5, 3], dtype=x.dtype)
        return (
            F.cross_entropy(logits[..., 0], target[..., 1])
            + F.cross_entropy(logits, target, weight, label_smoothing=0.3)
            + F.cross_entropy(logits, target, weight, reduction="sum") / 10
            + F.cross_entropy(logits, target, label_smoothing=0.1, reduction="none").sin().mean()
        )

    batches = rows((3, 4, 5), (1, 4, 2), (5, 4, 3))
    exported_by_lockstep(tmp_path, Model(body), batches[0], 2).check_training(batches)
