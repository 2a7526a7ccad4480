"""Small models for the package's tests, and PyTorch's result for them."""

import copy
import functools

import torch
from torch import nn
from torch.nn import functional as F

import lockstep
from tests.harness import assert_same_updates, optimizer_for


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
    """The activation comes first: a bias just before batch norm has no gradient, so Adam would move it by noise."""
    return Net(nn.Sequential(nn.Tanh(), nn.BatchNorm1d(6)))


def batches(*rows):
    return [(torch.randn(count, 4), torch.randint(3, (count,))) for count in rows or (5, 8, 3)]


class Eager:
    """A copy of a model that trains in PyTorch, with a trainer's methods."""

    def __init__(self, model, **recipe):
        self.model, self.start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
        self.optimizer = optimizer_for(self.model, **recipe)

    def step(self, batch):
        self.optimizer.zero_grad()
        loss = torch.utils._pytree.tree_leaves(self.model(*batch))[0]
        loss.backward()
        self.optimizer.step()
        return loss.item()


def assert_close(ours, theirs):
    """Compares numbers, tensors, or lists and dicts of them. A tensor of small values gets a tolerance to match."""
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    if isinstance(theirs, dict | list | tuple):
        for key in theirs if isinstance(theirs, dict) else range(len(theirs)):
            assert_close(ours[key], theirs[key])
    elif (values := torch.as_tensor(theirs).detach()).numel() and (scale := values.double().abs().max().item()) < 1:
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5 * scale)


def assert_same_state(trainer, eager):
    ours, theirs = trainer.state_dict(), dict(eager.model.state_dict())
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    assert_same_updates(ours, theirs, eager.start)


def assert_same_training(trainer, eager, data):
    assert_close([trainer.step(batch) for batch in data], [eager.step(batch) for batch in data])
    assert_same_state(trainer, eager)


class Small(nn.Module):
    """Two weights of three numbers and a buffer. `body` is forward, and `makers` add attributes."""

    def __init__(self, body, **makers):
        super().__init__()
        self.w, self.v = nn.Parameter(torch.tensor([1.0, 2.0, -1.5])), nn.Parameter(torch.tensor([0.5, -0.25, 0.75]))
        self.register_buffer("b", torch.tensor([1.0, 0.5, 0.25]))
        self.body = body
        for name, make in makers.items():
            if (made := make(self)) is not self:
                setattr(self, name, made)

    def forward(self, x):
        return self.body(self, x)


def square(x):
    return (x - 0.3).square().mean()


def rows(*counts):
    return [torch.randn(count, 3) for count in counts or (4, 5, 3)]


def twins(body, **makers):
    """A model, and its like in PyTorch. A deep copy would leave closures with the original's weights."""
    built = []
    for _ in range(2):
        torch.manual_seed(0)
        built.append(Small(body, **makers))
    eager = Eager(nn.Linear(1, 1))
    eager.model, eager.optimizer = built[1], torch.optim.SGD(built[1].parameters(), lr=0.1)
    eager.start = copy.deepcopy(eager.model.state_dict())
    return built[0], eager


def assert_same_steps(trainer, eager, data):
    assert_close([trainer.step(x) for x in data], [eager.step((x.clone(),)) for x in data])
    assert_same_state(trainer, eager)


LAYOUTS = {
    "one": {},
    "uneven": {"devices": "cpu:0,cpu:1,cpu:2", "split": [0, 1, 3]},
    "zero3": {"devices": "cpu:0,cpu:1,cpu:2", "zero": 3},
}


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))


class Script:
    """A model and an optimiser object, made twice from one seed: for a trainer, and for PyTorch."""

    def __init__(self, example, model=mlp, optimizer=torch.optim.Adam, loss=classify, **options):
        self.models = []
        for _ in range(2):
            torch.manual_seed(0)
            self.models.append(model())
        self.optimizers = [
            optimizer(each.parameters()) if isinstance(optimizer, type | functools.partial) else optimizer(each)
            for each in self.models
        ]
        self.model, self.optimizer, self.loss = self.models[0], self.optimizers[0], loss
        self.start = copy.deepcopy(self.models[1].state_dict())
        self.trainer = lockstep.compile(self.model, example, optimizer=self.optimizer, loss=loss, **options)
        self.plans = {self.trainer.plan}

    def eager_step(self, batch):
        self.optimizers[1].zero_grad()
        loss = self.loss(self.models[1], batch)
        loss = loss["loss"] if isinstance(loss, dict) else loss
        loss.backward()
        self.optimizers[1].step()
        return loss.item()

    def train(self, data, between=lambda model, optimizer: None):
        """Asserts that both sides have the same losses, and end with the same weights."""
        for batch in data:
            assert_close(self.trainer.step(batch), self.eager_step(batch))
            self.plans.add(self.trainer.plan)
            for model, optimizer in zip(self.models, self.optimizers, strict=True):
                between(model, optimizer)
        self.assert_same_weights()
        return self

    def assert_same_weights(self):
        ours, theirs = (dict(model.state_dict()) for model in self.models)
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
        if all(self.start.get(name, x).shape == x.shape and name in self.start for name, x in theirs.items()):
            assert_same_updates(ours, theirs, self.start)

    def assert_same_optimizers(self):
        ours, theirs = (optimizer.state_dict() for optimizer in self.optimizers)
        torch.testing.assert_close(ours["state"], theirs["state"], rtol=1e-3, atol=1e-6)
