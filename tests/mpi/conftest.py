from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.harness import Exported

RECIPE = {"lr": 0.05, "momentum": 0.9}


class Classifier(nn.Module):
    """Batch norm needs small allreduces, the weights a large one, and the term between rows a gather."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 96, bias=False), nn.BatchNorm1d(96), nn.Tanh(), nn.Linear(96, 96))
        self.head = nn.Linear(96, 5)

    def forward(self, x, label):
        logits = self.head(self.body(x))
        return F.cross_entropy(logits, label) + 0.1 * (logits @ logits.T).logsumexp(1).mean(), logits


def rows(count):
    return {"x": torch.randn(count, 6), "label": torch.randint(5, (count,))}


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    torch.manual_seed(0)
    exported = Exported(tmp_path_factory.mktemp("classifier"), Classifier(), rows(4))
    batches = [rows(count) for count in (9, 3, 16, 7)]
    return SimpleNamespace(
        exported=exported,
        recipe=RECIPE,
        plan=exported.compile(**RECIPE),
        batches=batches,
        data=exported.write(batches),
        rows=rows,
    )
