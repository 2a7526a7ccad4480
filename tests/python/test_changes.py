"""What happens to the model, the trainer and PyTorch's seed after compiling must not be ignored."""

import contextlib
import os
import signal
import types

import pytest
import torch
from torch import nn

import lockstep
from tests.python.models import Net, Small, assert_close, assert_same_steps, batches, rows, square, twins

SETTINGS = types.SimpleNamespace(gain=1.0)


def body(m, x):
    h = m.norm(x * m.w + m.v * m.b) / m.temperature * m.options["scale"] + m.shift
    return square(h.tanh() * SETTINGS.gain * getattr(m, "extra", 1))


MAKERS = {
    "norm": lambda m: nn.BatchNorm1d(3),
    "temperature": lambda m: 2.0,
    "options": lambda m: {"scale": 3},
    "shift": lambda m: torch.zeros(3),
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.eval(), "'norm.training' was True and is now False"),
        (lambda m: m.w.requires_grad_(False), "'w' had requires_grad=True"),
        (lambda m: setattr(m, "temperature", 1.5), "'temperature' was 2.0 and is now 1.5"),
        (lambda m: setattr(m, "extra", 2), "'extra' was unset"),
        (lambda m: m.options.update(scale=4), r"options\['scale'\]"),
        (lambda m: setattr(SETTINGS, "gain", SETTINGS.gain + 1), "SETTINGS.gain"),
        (lambda m: setattr(m, "norm", nn.Identity()), "'norm' was a BatchNorm1d"),
        (lambda m: setattr(m, "shift", torch.ones(3)), "'shift' is no longer the same"),
        (lambda m: m.norm.register_forward_hook(print), "norm._forward_hooks"),
        (lambda m: m.w.register_hook(print), "'w' has gained a gradient hook"),
        (lambda m: m.b.mul_(2), "'b' was written to"),
        (lambda m: m.shift.add_(1), "'shift' was written to"),
        (lambda m: m.w.data.clamp_(-1, 1), "'w' was written to"),
    ],
)
def test_a_change_to_the_model_is_an_error(change, message):
    model, data = Small(body, **MAKERS), rows()
    trainer = lockstep.compile(model, data[0])
    trainer.step(data[0])
    change(model)
    with pytest.raises(lockstep.Error, match=message):
        trainer.step(data[1])
    assert trainer.steps == 1


@pytest.mark.parametrize("layout", [{}, {"devices": "cpu:0,cpu:1", "zero": 3}])
def test_what_changes_nothing_is_allowed(layout):
    (model, eager), data = twins(body, **MAKERS), rows()
    trainer = lockstep.compile(model, data[0], lr=0.1, **layout)
    for epoch in range(2):
        assert_same_steps(trainer, eager, data)
        model.load_state_dict(trainer.state_dict())
        assert_close(trainer.evaluate(data[0]), model.eval()(data[0]))
        model.train()
        model.epoch, model.temperature, model.options = epoch, 1.0 + 1.0, {"scale": 3}
    for changed in model, eager.model:
        changed.w.data.clamp_(-1, 1)
    trainer.load_state_dict(model.state_dict())
    assert_same_steps(trainer, eager, data)


def test_evaluation_follows_an_attribute():
    model, data = Small(body, **MAKERS), rows()
    trainer = lockstep.compile(model, data[0])
    for model.temperature in 2.0, 0.5:
        assert_close(trainer.evaluate(data[0]), model.eval()(data[0]))


def test_a_mistyped_attribute_is_an_error():
    trainer = lockstep.compile(Net(), batches()[0])
    for name, message in ("learning_rate", "did you mean `lr`"), ("steps", "only `lr`"), ("step", "only `lr`"):
        with pytest.raises(AttributeError, match=message) as caught:
            setattr(trainer, name, 1)
        assert isinstance(caught.value, lockstep.Error)


def test_dropout_follows_manual_seed():
    model, (batch,) = Net(nn.Dropout()), batches(64)

    def loss(before, after=None, **options):
        torch.manual_seed(before)
        trainer = lockstep.compile(model, batch, **options)
        if after is not None:
            torch.manual_seed(after)
        return trainer.step(batch)

    assert loss(1) == loss(2, after=1) == loss(2, after=3, seed=1) != loss(2)


def test_saving_in_a_signal_handler(tmp_path, monkeypatch):
    """The handler runs when the native call has returned, and before the trainer has let go of its lock."""
    trainer, calling = lockstep.compile(Net(), batches()[0]), lockstep._native.Client.calling

    @contextlib.contextmanager
    def signalled(*arguments):
        monkeypatch.undo()
        with calling(*arguments) as call:
            yield call
            os.kill(os.getpid(), signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, lambda *_: trainer.save(tmp_path / "saved"))
    try:
        monkeypatch.setattr(lockstep._native.Client, "calling", signalled)
        trainer.step(batches()[0])
    finally:
        signal.signal(signal.SIGUSR1, before)
    other = lockstep.compile(Net(), batches()[0])
    other.load(tmp_path / "saved")
    assert other.steps == 1


@pytest.mark.parametrize(("width", "steps"), [(30, 1), (300, 15)])
def test_an_uncounted_write_is_found_anywhere(width, steps):
    model = Small(lambda m, x: square(x * m.w + m.v) + m.wide.weight.mean(), wide=lambda m: nn.Linear(width, width))
    trainer = lockstep.compile(model, batch := rows()[0])
    trainer.step(batch)
    model.wide.weight.data[-1, -1] = 5
    with pytest.raises(lockstep.Error, match=r"'wide\.weight' was written to"):
        for _ in range(steps):
            trainer.step(batch)
