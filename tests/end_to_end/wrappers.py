"""Modules that turn a network, or a few lines of PyTorch, into a program that returns its loss."""

import torch
from torch import nn
from torch.nn import functional as F


class Classifier(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.net = nn.Sequential(*layers)

    def forward(self, x, y):
        scores = self.net(x)
        return F.cross_entropy(getattr(scores, "logits", scores), y)


class TokenPredictor(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, tokens, labels):
        return F.cross_entropy(self.net(input_ids=tokens).logits.flatten(0, 1), labels.flatten())


def program(forward, **parts):
    """A model with this function as its forward. Of the parts, plain tensors become buffers."""
    model = type("Program", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(model, name, part if isinstance(part, nn.Module | nn.Parameter) else nn.Buffer(part))
    return model


SEQUENCE_AXES = {"tokens": (0, 1), "labels": (0, 1)}


def labelled(rows, *shape, classes):
    return {"x": torch.randn(rows, *shape), "y": torch.randint(classes, (rows,))}


def sentences(rows, length, vocabulary):
    """Each row scores a random number of its tokens, and the second row none."""
    scored = torch.arange(length) <= torch.randint(length, (rows, 1))
    scored[1:2] = False
    labels = torch.randint(vocabulary, (rows, length)).where(scored, -100)
    return {"tokens": torch.randint(vocabulary, (rows, length)), "labels": labels}
