import collections
import copy
import os
import signal
import threading
import time

import pytest
import torch
from torch import nn

import lockstep
from tests.python.models import Eager, Lambda, Net, assert_close, assert_same_training, batches, normalised

TWO = {"devices": ["cpu:0", "cpu:1"], "split": [1, 3]}


@pytest.mark.parametrize("options", [{}, TWO, {**TWO, "zero": 3}])
def test_trains_and_evaluates_as_pytorch(options):
    model, data = normalised(), batches()
    before = copy.deepcopy(model.state_dict())
    trainer, eager = (
        lockstep.compile(model, data[0], lr=0.1, momentum=0.9, **options),
        Eager(model, lr=0.1, momentum=0.9),
    )
    for _ in range(2):
        assert_same_training(trainer, eager, data)
        eager.model.eval()
        assert_close(trainer.evaluate(data[1]), eager.model(*data[1]))
        assert_close(trainer.evaluate(data[0][0][:1]), eager.model(data[0][0][:1]))
        eager.model.train()
    assert trainer.steps == 6 and list(trainer.metrics) == ["loss", "right", "grad_norm", "lr"] and model.training
    assert_close(model.state_dict(), before)


def test_batches_of_every_form():
    model, ((x, y),) = Net(), batches(1)
    trainer = lockstep.compile(model, {"y": y, "x": x}, lr=0)
    x, y = batches(6)[0]
    forms = [
        [x, y],
        (x.double(), y.int()),
        {"x": x.T.contiguous().T, "y": y},
        collections.UserDict(x=x.numpy(), y=y.numpy()),
    ]
    assert_close([trainer.step(form) for form in forms], [model(x, y)["loss"].item()] * len(forms))

    whole = Lambda(
        lambda self, batch: (self.layer(batch["pair"][0]) * batch["pair"][1]).sum() * batch["scale"],
        layer=nn.Linear(4, 4),
    )
    batch = {"pair": [x, x], "scale": 2}
    trainer = lockstep.compile(whole, batch, lr=0)
    other = {"scale": 2, "pair": (x, x + 1)}
    assert_close(trainer.step(other), whole(other).item())
    assert_close(trainer.step({**batch, "scale": 3}), whole({**batch, "scale": 3}).item())


@pytest.mark.parametrize("keywords", [False, True])
def test_a_forward_that_takes_anything(keywords):
    class Wrapper(Net):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    model = Wrapper()
    data = [{"x": x, "y": y} if keywords else (x, y) for x, y in batches()]
    trainer = lockstep.compile(model, data[0], lr=0)
    assert_close(trainer.step(data[1]), model(*torch.utils._pytree.tree_leaves(data[1]))["loss"].item())


def test_other_axes():
    class Sequence(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 3)

        def forward(self, Frames, table):
            return (self.layer(Frames) @ table).square().mean()

    model, data = (
        Sequence(),
        [(torch.randn(length, rows, 3), torch.randn(3, 2)) for length, rows in [(1, 4), (5, 3), (2, 1)]],
    )
    axes = {"batch_axis": {"Frames": 1, "table": None}, "lr": 0.1, **TWO}
    assert_same_training(lockstep.compile(model, data[0], dynamic={"Frames": 0}, **axes), Eager(model, lr=0.1), data)
    assert_same_training(lockstep.compile(model, data[0], **axes), Eager(model, lr=0.1), data)


def test_pooling_takes_any_size():
    model = Lambda(
        lambda self, x: self.net(x).square().mean(),
        net=nn.Sequential(nn.Conv2d(1, 2, 1), nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2)),
    )
    data = [(torch.randn(2, 1, height, width),) for height, width in [(16, 12), (9, 14), (11, 7)]]
    assert_same_training(lockstep.compile(model, data[0], dynamic={"x": (2, 3)}, lr=0.1), Eager(model, lr=0.1), data)


def test_learning_rates_change_between_steps():
    model, data = Net(), batches()
    trainer = lockstep.compile(model, data[0], lr=0.1, group=[{"match": "last", "lr": 0.2}])
    eager = Eager(model)
    eager.optimizer = torch.optim.SGD(
        [{"params": layer.parameters()} for layer in (eager.model.first, eager.model.last)]
    )
    for rates in (0.3, 0.0), (0.01, 0.5):
        trainer.lr = eager.optimizer.param_groups[0]["lr"] = rates[0]
        eager.optimizer.param_groups[1]["lr"] = rates[1]
        trainer.set_group_lr("last", rates[1])
        assert_same_training(trainer, eager, data)
    with pytest.raises(lockstep.Error, match="group 'first'"):
        trainer.set_group_lr("first", 1)
    with pytest.raises(lockstep.Error, match="at least 0"):
        trainer.lr = float("nan")
    assert trainer.lr == 0.01


def test_save_leaves_the_users_files_alone(tmp_path, monkeypatch):
    trainer = lockstep.compile(Net(), batches()[0])
    monkeypatch.chdir(tmp_path)
    with pytest.raises(lockstep.Error, match="the working folder"):
        trainer.save(".")
    mine = tmp_path / "table" / "part-00000"
    mine.parent.mkdir()
    mine.write_text("mine")
    for path in ".", mine.parent, mine:
        with pytest.raises(lockstep.Error, match="something else is there"):
            trainer.save(path)
    with pytest.raises(lockstep.Error, match=r"the checkpoint is in \S+ instead"):
        trainer.save(mine / "below a file")
    trainer.load(*tmp_path.glob("lockstep-rescued-*/checkpoint"))
    assert mine.read_text() == "mine"


def test_checkpoints_move_between_layouts(tmp_path):
    model, data, path = normalised(), batches(), tmp_path / "a folder" / "café"
    recipe = {"optimizer": "adam", "lr": 0.01, "eps": 1e-3}
    first, eager = lockstep.compile(model, data[0], zero=3, **TWO, **recipe), Eager(model, **recipe)
    first.save(path)
    assert_same_training(first, eager, data)
    first.save(path)
    assert os.listdir(path.parent) == [path.name]
    second = lockstep.compile(normalised(), data[0], **recipe)
    second.load(path)
    assert_same_training(second, eager, data)
    assert second.steps == 6

    with pytest.raises(lockstep.Error, match="something else is there"):
        second.save(path.parent)
    part = path / "part-00001"
    part.write_bytes(part.read_bytes()[:-9] + b"damaged!!")
    for bad in path, tmp_path / "nothing":
        with pytest.raises(lockstep.Error, match=bad.name):
            second.load(bad)
    assert_same_training(second, eager, data)


def test_what_is_refused_changes_nothing():
    model, data = Net(), batches()
    trainer, eager = lockstep.compile(model, data[0], lr=0.1, **TWO), Eager(model, lr=0.1)
    x, y = data[0]
    for batch, message in [
        ((x, y + 9), r"models.py:\d+: .*label"),
        ((x[:, :3], y), r"(?s)the batch has 'x' \[5, 3\].*models.py:\d+: .*\[5, 3\] X \[4, 6\]"),
        ((x * torch.nan, y), "NaN"),
        ((x, y[:2]), r"(?s)'x' \[5, 4\], 'y' \[2\].*models.py:\d+: "),
        ((x.to(torch.complex64), y), "element type"),
        (x, "(?s)the batch has x, where an earlier one had x, y.*not a scalar loss"),
        ({"x": x, "z": y}, r"does not fit forward\(x, y\)"),
        ("text", "not a str"),
    ]:
        with pytest.raises(lockstep.Error, match=message):
            trainer.step(batch)
    other = Net().state_dict()
    for weights, message in [
        ({**other, "extra": x}, "no extra"),
        ({"first.weight": other["first.weight"]}, "missing"),
        ({**other, "last.bias": x}, "shape"),
    ]:
        with pytest.raises(lockstep.Error, match=message):
            trainer.load_state_dict(weights)
    assert_same_training(trainer, eager, data)
    trainer.load_state_dict(other)
    assert_close(trainer.state_dict(), dict(other))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_decy": 1}, "^there is no recipe key 'weight_decy'; the nearest is 'weight-decay'"),
        ({"lr": -1}, "at least 0"),
        ({"devices": "tpu:0"}, "tpu"),
        ({"dynamic": {"z": 1}}, "tensors are x, y"),
        ({"dynamic": {"y": 1}}, "no axis 1"),
        ({"memory_limit": "lots"}, "such as 512MiB"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(lockstep.Error, match=message):
        lockstep.compile(Net(), batches()[0], **options)


def test_plans_are_cached_by_content():
    def plan(model, **recipe):
        path = lockstep.compile(model, batches()[0], **recipe).plan
        return path, path.stat().st_ino

    first = plan(Net())
    assert plan(Net()) == first
    assert first[0] not in (plan(Net(), lr=0.5)[0], plan(Net(nn.ReLU()))[0])
    scaled = [plan(Net(Lambda(lambda self, x: x * self.scale, scale=scale)))[0] for scale in (1.5, 2.0)]
    assert scaled[0] != scaled[1]
    first[0].write_bytes(b"damaged")
    assert plan(Net())[0] == first[0]


def test_ctrl_c_from_another_thread_stops_a_step():
    """That thread can run only if the step has released the GIL."""
    layer = nn.Linear(1024, 1024)
    model = Lambda(lambda self, x: self.layers(x).square().mean(), layers=nn.Sequential(*[layer, nn.Tanh()] * 30))
    trainer = lockstep.compile(model, torch.ones(2, 1024), lr=0.1, micro_batch=64)
    threads, rows = torch.get_num_threads(), torch.ones(20_000, 1024)
    threading.Thread(target=lambda: (time.sleep(0.3), os.kill(os.getpid(), signal.SIGINT))).start()
    with pytest.raises(KeyboardInterrupt):
        trainer.step(rows)
    assert trainer.steps == 0
    assert_close(trainer.step(rows[:3]), model(rows[:3]).item())
    assert torch.get_num_threads() == threads
