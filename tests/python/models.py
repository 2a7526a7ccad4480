"""Small models for the package's tests, and PyTorch's result for them."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

from tests.harness import optimizer_for


class Net(nn.Module):
    """Applies `middle` between two layers."""

    def __init__(self, middle=None):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(4, 6), middle or nn.Tanh(), nn.Linear(6, 3)

    def forward(self, x, y=None):
        scores = self.last(self.middle(self.first(x)))
        if y is None:
            return scores
        return {"loss": F.cross_entropy(scores, y), "right": (scores.argmax(1) == y).sum(), "scores": scores}


class Lambda(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, x):
        return self.function(self, x)


def normalised():
    return Net(nn.Sequential(nn.BatchNorm1d(6), nn.Tanh()))


def batches(*rows):
    return [(torch.randn(count, 4), torch.randint(3, (count,))) for count in rows or (5, 8, 3)]


class Eager:
    """A copy of a model that trains in PyTorch, with a trainer's methods."""

    def __init__(self, model, **recipe):
        self.model = copy.deepcopy(model)
        self.optimizer = optimizer_for(self.model, **recipe)

    def step(self, batch):
        self.optimizer.zero_grad()
        loss = torch.utils._pytree.tree_leaves(self.model(*batch))[0]
        loss.backward()
        self.optimizer.step()
        return loss.item()


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def assert_same_training(trainer, eager, data):
    assert_close([trainer.step(batch) for batch in data], [eager.step(batch) for batch in data])
    assert_close(trainer.state_dict(), dict(eager.model.state_dict()))
