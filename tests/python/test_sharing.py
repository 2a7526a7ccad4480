"""Several plans on one set of weights."""

import copy
import gc

import pytest
import torch
from torch import nn

import lockstep
from tests.python.models import Eager, Lambda, Net, assert_close, assert_same_training, batches


@pytest.mark.parametrize("zero", [0, 3])
def test_two_models_with_their_own_optimizers(zero):
    """Both train `shared`. Each has a layer that only it trains, and the second also reads the first's."""
    shared, own, other = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1)
    first = Lambda(lambda self, x: self.own(self.shared(x)).square().mean(), shared=shared, own=own)
    second = Lambda(lambda self, x: (self.a(self.b(x)) - self.c(x)).square().mean(), a=other, b=shared, c=own)
    data = [(x,) for x, _ in batches()]
    one = lockstep.compile(first, data[0], optimizer="adam", lr=0.05, devices="cpu:0,cpu:1", split="1,2", zero=zero)
    two = lockstep.compile(second, data[0], share=one, lr=0.1, momentum=0.5, group=["c:frozen"], zero=zero)

    eager_one, eager_two = Eager(first), Eager(second)
    eager_one.model, eager_two.model = copy.deepcopy([first, second])
    eager_one.optimizer = torch.optim.Adam(eager_one.model.parameters(), 0.05)
    eager_two.optimizer = torch.optim.SGD([*eager_two.model.a.parameters(), *eager_two.model.b.parameters()], 0.1, 0.5)
    for batch in data:
        assert_same_training(one, eager_one, [batch])
        assert_same_training(two, eager_two, [batch])
    del one
    gc.collect()
    assert_same_training(two, eager_two, data)


class Scaler(nn.Module):
    """Calibration sets its parameter, and a buffer that is no part of the state_dict."""

    def __init__(self):
        super().__init__()
        self.calibrating, self.scale = False, nn.Parameter(torch.ones(6))
        self.register_buffer("largest", torch.zeros(6), persistent=False)

    def forward(self, x):
        if self.calibrating:
            with torch.no_grad():
                self.largest.copy_(torch.maximum(self.largest, x.abs().amax(0)))
                self.scale.copy_(1 / self.largest)
        return x * self.scale + self.largest


def test_calibration_then_training():
    model, data = Net(Scaler()), batches()
    eager = Eager(model, lr=0.1)
    model.middle.calibrating = eager.model.middle.calibrating = True
    calibration = lockstep.compile(model, data[0], optimizer="none", devices="cpu:0,cpu:1")
    assert_close([calibration.step(batch) for batch in data], [eager.model(*batch)["loss"].item() for batch in data])
    assert calibration.steps == 3
    model.middle.calibrating = eager.model.middle.calibrating = False
    trainer = lockstep.compile(model, data[0], share=calibration, lr=0.1)
    assert_same_training(trainer, eager, data)
    assert_close(trainer.evaluate(data[0]), eager.model(*data[0]))


def test_plans_draw_different_noise():
    model, data = Net(nn.Dropout()), batches(64)
    one = lockstep.compile(model, data[0], lr=0)
    two, alone = lockstep.compile(model, data[0], lr=0, share=one), lockstep.compile(model, data[0], lr=0)
    assert two.step(data[0]) != one.step(data[0]) == alone.step(data[0])


def test_a_plan_that_cannot_share_leaves_the_first_whole():
    model, data = Net(), batches()
    one = lockstep.compile(model, data[0], lr=0.1)
    with pytest.raises(lockstep.Error, match="shard their weights alike"):
        lockstep.compile(model, data[0], share=one, zero=3)
    with pytest.raises(lockstep.Error, match="those of the other trainer"):
        lockstep.compile(model, data[0], share=one, devices="cpu:1")
    assert_same_training(one, Eager(model, lr=0.1), data)
