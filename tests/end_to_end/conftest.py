"""Exports that several files share, because exporting takes longer than compiling and running."""

import pytest
import torch
from torch import nn

from tests.end_to_end.stack import Stack, text
from tests.end_to_end.wrappers import SEQUENCE_AXES, Classifier, labelled
from tests.harness import Exported


@pytest.fixture(scope="session")
def convnet(tmp_path_factory):
    """Takes `pictures`."""
    torch.manual_seed(1)
    model = Classifier(
        nn.Conv2d(2, 5, 3, bias=False), nn.BatchNorm2d(5), nn.Tanh(), nn.Flatten(), nn.Linear(5 * 3 * 4, 3)
    )
    return Exported(tmp_path_factory.mktemp("convnet"), model, labelled(4, 2, 5, 6, classes=3))


@pytest.fixture(scope="session")
def convnet_plan(convnet):
    return convnet.compile(lr=0.05, momentum=0.9)


@pytest.fixture
def pictures():
    return [labelled(rows, 2, 5, 6, classes=3) for rows in (8, 5, 1, 7)]


@pytest.fixture
def export(tmp_path):
    """Exported, in this test's folder."""
    return lambda *arguments: Exported(tmp_path, *arguments)


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    """Takes `text()`."""
    torch.manual_seed(2)
    return Exported(tmp_path_factory.mktemp("stack"), Stack(), text()[0], SEQUENCE_AXES)
