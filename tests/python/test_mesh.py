"""A trainer on a mesh trains as on one device, through all its plans."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lockstep
from tests.python.models import Eager, Net, Script, assert_close, assert_same_training, batches, classify

FOUR = "cpu:0,cpu:1,cpu:2,cpu:3"


def deep():
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 3))


def divisions(trainer):
    return {state.names[0]: state.division for state in trainer._graph.plan.of_kind("Parameter")}


@pytest.mark.parametrize(
    "options",
    [
        {"mesh": {"tensor": 2}, "split": [1, 2], "zero": 3},
        {"mesh": {"tensor": 2, "pipeline": 2}, "micro_batch": 2},
    ],
    ids=["tensor", "pipeline"],
)
def test_a_live_model_through_many_plans(options, tmp_path):
    def frozen_at_first():
        model = deep()
        model[0].requires_grad_(False)
        return model

    def change(model, _):
        model[0].requires_grad_(True)
        model[2].weight.data.mul_(0.9)

    data = batches(5, 8, 1)
    script = Script(data[0], frozen_at_first, devices=FOUR, **options)
    trainer, first = script.trainer, divisions(script.trainer)
    assert any(x.rows for x in first.values())
    script.train(data, change)
    assert len(script.plans) == 2 and divisions(trainer) == first
    assert_close(trainer.step(*data), script.eager_step(tuple(map(torch.cat, zip(*data, strict=True)))))
    assert_close(trainer.evaluate(data[1]), classify(script.models[1], data[1]))
    trainer.sync()
    script.assert_same_weights()
    script.assert_same_optimizers()

    trainer.save(tmp_path / "saved")
    other = Script(data[0], deep)
    other.trainer.load(tmp_path / "saved")
    assert_close(other.trainer.step(data[0]), script.eager_step(data[0]))


def test_a_graph_that_is_traced_again_keeps_its_plan():
    data = batches()
    script = Script(data[0], mesh={"tensor": 2})
    for optimizer in script.optimizers:
        torch.optim.lr_scheduler.StepLR(optimizer, 1)  # It adds a setting that the update does not read.
    assert len(script.train(data).plans) == 1


def test_shard_and_averages_and_a_second_trainer():
    model, data = Net(), batches()
    eager, average = Eager(model, lr=0.1), copy.deepcopy(model)
    shard = {"*.weight": 1, "last.weight": None}
    trainer = lockstep.compile(model, data[0], mesh="tensor=3", shard=shard, lr=0.1, ema=0.5)
    assert [divisions(trainer)[name].rows for name in ("first.weight", "last.weight")] == [4, 0]
    for batch in data:
        assert_same_training(trainer, eager, [batch])
        torch._foreach_lerp_([x.data for x in average.parameters()], [x.data for x in eager.model.parameters()], 0.5)
    assert_close(trainer.state_dict(ema=True), average.state_dict())
    assert_close(trainer.evaluate(data[0][0], ema=True), average(data[0][0]))
    assert_same_training(lockstep.compile(model, data[0], share=trainer, lr=0.1), eager, data)
    with pytest.raises(lockstep.Error, match="the mesh is that of the other trainer, which has tensor=3"):
        lockstep.compile(model, data[0], share=trainer, mesh={"tensor": 2})


class Causal(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)

    def forward(self, tokens, labels=None):
        x = self.embed(tokens)[:, None]
        logits = self.head(F.scaled_dot_product_attention(x, x, x, is_causal=True)[:, 0])
        return logits if labels is None else F.cross_entropy(logits.transpose(1, 2), labels)


def test_a_context_axis_that_was_fixed_at_first():
    model, data = Causal(), [tuple(torch.randint(9, (2, 2, length))) for length in (7, 4, 11)]
    eager = Eager(model, lr=0.1)
    trainer = lockstep.compile(model, data[0], mesh={"context": 3}, context_axis={"tokens": 1, "labels": 1}, lr=0.1)
    assert_same_training(trainer, eager, data)
    assert_close(trainer.evaluate(data[0][0]), eager.model(data[0][0]))


def test_later_plans_keep_the_mesh_that_was_chosen():
    model, data = Net(nn.Sequential(nn.Linear(6, 512), nn.Tanh(), nn.Linear(512, 6))), batches(2, 1)
    eager = Eager(model, lr=0.1)
    trainer = lockstep.compile(model, data[0], devices="cpu:0,cpu:1", mesh="auto", lr=0.1)
    assert_same_training(trainer, eager, data)
    assert_close(trainer.evaluate(data[0][0]), eager.model(data[0][0]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": {"heads": 2}}, "mesh is 'heads=2', but must be"),
        ({"mesh": {"tensor": 3}, "devices": FOUR}, "takes 3 devices, but there are 4"),
        ({"mesh": "auto", "split": [1, 2]}, "split has one share for each replica"),
        ({"mesh": {"context": 2}, "context_axis": {"z": 1}}, "context_axis names 'z'"),
        ({"layout": "first.weight=6,4,-1"}, "a trainer sets `layout` itself"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(lockstep.Error, match=message):
        lockstep.compile(Net(), batches()[0], **options)


class Positions(nn.Module):
    """The gradient of its table is a total over the rows while it is still divided along the length."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(5, 4))

    def forward(self, x):
        return (x + self.table.tanh()).sin().mean()


def test_batches_accumulate_a_total_that_the_context_axis_divides():
    model, parts = Positions(), [torch.randn(rows, 5, 4) for rows in (3, 2)]
    eager = copy.deepcopy(model)
    trainer = lockstep.compile(model, parts[0], mesh={"context": 3}, context_axis={"x": 1}, lr=0.5)
    trainer.step(*parts)
    eager(torch.cat(parts)).backward()
    assert_close(trainer.state_dict()["table"], eager.table - 0.5 * eager.table.grad)
