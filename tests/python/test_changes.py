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
    return square(h.tanh() * SETTINGS.gain * getattr(m, "extra", 1) * float(m.level))


MAKERS = {
    "norm": lambda m: nn.BatchNorm1d(3, affine=False),
    "temperature": lambda m: 2.0,
    "options": lambda m: {"scale": 3},
    "shift": lambda m: torch.zeros(3),
    "level": lambda m: torch.tensor(1.0),
}
CHANGES = {
    "mode": lambda m: m.eval(),
    "frozen": lambda m: m.w.requires_grad_(False),
    "number": lambda m: setattr(m, "temperature", m.temperature * 0.7),
    "new attribute": lambda m: setattr(m, "extra", 2),
    "entry": lambda m: m.options.update(scale=m.options["scale"] + 1),
    "global": lambda m: setattr(SETTINGS, "gain", SETTINGS.gain + 0.125),
    "module": lambda m: setattr(m, "norm", nn.Identity()),
    "tensor attribute": lambda m: setattr(m, "shift", m.shift + 1),
    "buffer": lambda m: setattr(m, "b", m.b.flip(0)),
    "forward hook": lambda m: m.norm.register_forward_hook(lambda _, __, out: out * 2),
    "gradient hook": lambda m: m.w.register_hook(torch.neg),
    "write to a buffer": lambda m: m.b.mul_(2),
    "write to an attribute": lambda m: m.shift.add_(1),
    "value that Python reads": lambda m: m.level.data.add_(1),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("live", [False, True], ids=["recipe", "live"])
def test_a_change_to_the_model_is_followed(change, live):
    (model, eager), data = twins(body, **MAKERS), rows()
    options = {"optimizer": torch.optim.SGD(model.parameters(), lr=0.1)} if live else {"lr": 0.1}
    trainer = lockstep.compile(model, data[0], devices="cpu:0,cpu:1", self_check=False, **options)
    for x in data:
        assert_close(trainer.step(x), eager.step((x,)))
        CHANGES[change](model), CHANGES[change](eager.model)
    assert_close({name: trainer.state_dict()[name] for name in "wv"}, {"w": eager.model.w, "v": eager.model.v})


def test_a_write_to_a_copied_weight_is_an_error():
    model, data = Small(body, **MAKERS), rows()
    trainer = lockstep.compile(model, data[0])
    trainer.step(data[0])
    model.w.data.clamp_(-1, 1)
    with pytest.raises(lockstep.Error, match="'w' was written to"):
        trainer.step(data[1])
    assert trainer.steps == 1


@pytest.mark.parametrize("layout", [{}, {"devices": "cpu:0,cpu:1", "zero": 3}])
def test_what_changes_nothing_keeps_the_plan(layout):
    (model, eager), data = twins(body, **MAKERS), rows()
    trainer = lockstep.compile(model, data[0], lr=0.1, **layout)
    plan = trainer.plan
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
    assert trainer.plan == plan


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
