"""What a checkpoint brings back, and what stays the new trainer's."""

import copy

import pytest
import torch
from torch import nn

import lockstep

# A changed recipe is told what starts afresh.
pytestmark = pytest.mark.filterwarnings("ignore:.*(start afresh|has no use for)")


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 1)

    def forward(self, x):
        return self.second(self.first(x).tanh()).square().mean()


class Remembering(nn.Linear):
    def __init__(self, scale):
        super().__init__(3, 1)
        self.scale = torch.tensor(scale)
        self.register_buffer("table", torch.randn(3), persistent=False)
        self.register_buffer("total", torch.zeros(3), persistent=False)
        self.calls = torch.zeros(2)

    def forward(self, x):
        loss = super().forward(x * self.table + self.total).square().mean() * self.scale + self.calls.sum()
        self.total.add_(x.mean(0))
        self.calls.add_(1)
        return loss


def eager_steps(model, optimizer, x, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).backward()
        optimizer.step()


def take_steps(trainer, x, steps):
    for _ in range(steps):
        trainer.step(x)


def test_constants_stay_and_written_tensors_come_back(tmp_path):
    x, model = torch.randn(4, 3), Remembering(100.0)
    earlier = lockstep.compile(Remembering(1.0), x)
    take_steps(earlier, x, 2)
    earlier.save(tmp_path / "saved")
    eager, trainer = copy.deepcopy(model), lockstep.compile(model, x)
    trainer.load(tmp_path / "saved")
    eager.load_state_dict(earlier.state_dict())
    eager.total, eager.calls = 2 * x.mean(0), torch.full((2,), 2.0)
    assert trainer.step(x) == pytest.approx(eager(x).item(), rel=1e-5)


@pytest.mark.parametrize("layout", [{}, {"devices": "cpu:0,cpu:1", "zero": 3}], ids=str)
def test_adam_counts_each_parameters_own_steps(tmp_path, layout):
    x, model, recipe = torch.randn(4, 3), Pair(), {"optimizer": "adamw", "lr": 0.01}
    eager = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(eager.parameters(), lr=0.01)
    frozen = lockstep.compile(model, x, group="first:frozen", **recipe)
    take_steps(frozen, x, 20)
    frozen.save(tmp_path / "frozen")
    eager.first.requires_grad_(False)
    eager_steps(eager, optimizer, x, 20)
    eager.first.requires_grad_(True)
    eager_steps(eager, optimizer, x, 4)

    trainer = lockstep.compile(model, x, **recipe, **layout)
    take_steps(trainer, x, 3)  # whose moments must not outlive the load
    trainer.load(tmp_path / "frozen")
    take_steps(trainer, x, 2)
    trainer.save(tmp_path / "thawed")
    last = lockstep.compile(model, x, **recipe)
    last.load(tmp_path / "thawed")
    take_steps(last, x, 2)
    torch.testing.assert_close(last.state_dict(), dict(eager.state_dict()))


def test_skipped_updates_stay_uncounted_in_another_precision(tmp_path):
    x, model, recipe = torch.randn(4, 3), Pair(), {"optimizer": "adam", "lr": 0.01, "warmup_steps": 5}
    overflowing = lockstep.compile(model, x, precision="f16", loss_scale=2.0**60, **recipe)
    take_steps(overflowing, x, 3)
    overflowing.save(tmp_path / "saved")
    resumed, fresh = lockstep.compile(model, x, **recipe), lockstep.compile(model, x, **recipe)
    resumed.load(tmp_path / "saved")
    assert [resumed.step(x) for _ in range(3)] == [fresh.step(x) for _ in range(3)]


def test_rates_set_by_hand_come_back_and_the_others_are_the_plans(tmp_path):
    x, model = torch.randn(4, 3), Pair()
    groups = ["first.weight:lr=0.2", "first.bias:lr=0.3"]
    earlier = lockstep.compile(model, x, lr=0.1, group=groups)
    earlier.lr = 0.1
    earlier.set_group_lr("first.weight", 0.05)
    earlier.save(tmp_path / "saved")
    trainer = lockstep.compile(model, x, lr=0.5, group=["first.bias:lr=0.7", "first.weight:lr=0.9"])
    trainer.load(tmp_path / "saved")
    trainer.save(tmp_path / "again")
    last = lockstep.compile(model, x, lr=0.6, group=["first.weight:lr=0.8", "first.bias:lr=0.4"])
    last.load(tmp_path / "again")
    for loaded, bias_rate in (trainer, 0.7), (last, 0.4):
        loaded.step(x)
        eager = copy.deepcopy(model)
        rates = {"first.weight": 0.05, "first.bias": bias_rate}
        groups = [{"params": weight, "lr": rates.get(name, 0.1)} for name, weight in eager.named_parameters()]
        eager_steps(eager, torch.optim.SGD(groups), x, 1)
        torch.testing.assert_close(loaded.state_dict(), dict(eager.state_dict()))


def test_weights_that_the_plan_would_drop_are_refused(tmp_path):
    x, biased, plain = torch.randn(4, 3), Pair(), Pair()
    plain.second = nn.Linear(3, 1, bias=False)
    lockstep.compile(biased, x).save(tmp_path / "saved")
    trainer = lockstep.compile(plain, x)
    with pytest.raises(lockstep.Error, match=r"'second\.bias' would be lost"):
        trainer.load(tmp_path / "saved")
    torch.testing.assert_close(trainer.state_dict(), dict(plain.state_dict()))
