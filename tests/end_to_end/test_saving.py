"""Recomputation, sharding and micro-batches: the same result in less memory."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.end_to_end.reports import bits, collectives, forecast, line_of
from tests.end_to_end.stack import text
from tests.end_to_end.wrappers import Classifier, labelled, program
from tests.harness import assert_same_updates, layout

LONG = {"batch_size": 8, "size": "tokens_dim1=64"}


def test_recomputation_saves_activations(stack):
    plain, recomputed = (forecast(stack.compile(**recipe), **LONG) for recipe in ({}, {"recompute": "blocks.*"}))
    assert recomputed["activations"] < 0.8 * plain["activations"]


def test_glob_that_matches_nothing_is_refused(stack):
    message = stack.refused_compile(recompute=["blocks.0", "block.1"])
    assert "'block.1'" in message
    assert "'blocks.1'" in message


def test_recomputed_batch_norm_updates_its_statistics_once(convnet, convnet_plan, pictures):
    plan = convnet.check_training(pictures, momentum=0.9, recompute="net")
    assert len(collectives(plan)) == len(collectives(convnet_plan))


def test_dropout_keeps_its_mask(export):
    model = Classifier(nn.Sequential(nn.Linear(6, 30), nn.Dropout(0.5), nn.Tanh(), nn.Linear(30, 3)))
    batches = [labelled(rows, 6, classes=3) for rows in (9, 4, 7)]
    exported = export(model, batches[0])
    plain = exported.run(exported.compile(lr=0.5), batches)
    for recipe in ({"recompute": "net.0"}, {"micro_batch": 2}):
        results = exported.run(exported.compile(lr=0.5, **recipe), batches, **layout((1, 2)))
        torch.testing.assert_close(results.weights, plain.weights)


def test_each_stage_shards_more(export):
    model = Classifier(*(nn.Linear(256, 256) for _ in range(24)))
    exported = export(model, labelled(2, 256, classes=256))
    whole = 4 * sum(weight.numel() for weight in model.parameters())
    stages = [
        forecast(exported.compile(optimizer="adamw", clip_norm=1, zero=stage), batch_size=4, ranks=4)
        for stage in range(4)
    ]
    assert [stage["optimiser"] / whole for stage in stages] == pytest.approx([2, 0.5, 0.5, 0.5], rel=0.05)
    assert stages[3]["weights"] < 0.5 * whole
    assert stages[0]["peak"] > stages[1]["peak"] >= stages[2]["peak"] > stages[3]["peak"]


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_sharded_gradient_is_clipped_whole(export, zero):
    model = program(lambda self, x: (x * self.w).sum(), w=nn.Parameter(torch.zeros(2)))
    batch = {"x": torch.tensor([[1.0, 3], [2, 1]])}
    exported = export(model, batch)
    results = exported.run(exported.compile(lr=1, clip_norm=1, zero=zero), [batch], **layout((1, 1, 1)))
    torch.testing.assert_close(results.weights["w"], torch.tensor([-0.6, -0.8]))


def test_micro_batches_save_activations_and_reduce_once(stack):
    plain, micro = stack.compile(), stack.compile(micro_batch=2)
    assert forecast(micro, **LONG)["activations"] < 0.5 * forecast(plain, **LONG)["activations"]
    assert len(collectives(micro)) <= len(collectives(plain))


@pytest.mark.parametrize(("rows", "scored", "loss"), [(1, [[1, 0, 0], [1, 1, 1]], 13 / 4), (2, [[1, 0, 0]] * 3, 9 / 3)])
def test_micro_batches_divide_by_the_whole_count(export, rows, scored, loss):
    model = program(lambda self, x, mask: (x * self.w * mask).sum() / mask.sum(), w=nn.Parameter(torch.ones(())))
    mask = torch.tensor(scored, dtype=torch.float32)
    batch = {"x": torch.arange(3.0 * len(scored)).view(-1, 3), "mask": mask}
    batch["x"][0, 0] = 1 if rows == 1 else 0
    exported = export(model, batch)
    results = exported.run(exported.compile(lr=1, micro_batch=rows), [batch])
    assert results.losses == [pytest.approx(loss)]
    assert results.weights["w"].item() == pytest.approx(1 - loss)


def test_contrastive_loss_in_micro_batches_is_exact(export):
    def forward(self, a, b):
        return F.cross_entropy(self.tower(a).tanh() @ self.tower(b).T, torch.arange(a.shape[0]))

    batches = [{"a": torch.randn(rows, 4), "b": torch.randn(rows, 4)} for rows in (7, 3)]
    export(program(forward, tower=nn.Linear(4, 5)), batches[0]).check_training(batches, micro_batch=2)


def test_one_batch_norm_in_micro_batches_is_exact(convnet, pictures):
    convnet.check_training(pictures, micro_batch=2)


def test_picked_rows_in_micro_batches(export):
    model = program(lambda self, x: self.f(x[x[..., 0] > 0]).square().mean(), f=nn.Linear(3, 2))
    batches = [{"x": torch.randn(rows, 4, 3)} for rows in (7, 2)]
    export(model, batches[0]).check_training(batches, micro_batch=2)


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
            x = x - x.mean(0)
        return x.exp().mean()


def test_coupled_rows_are_refused_at_their_line_unless_inexact(export):
    batch = {"x": torch.randn(5, 4)}
    exported = export(Normalised(), batch)
    message = exported.refused_compile(micro_batch=3)
    assert line_of(Normalised.forward, "x.mean(0)") in message
    assert "--inexact-micro-batch" in message

    loss = sum(exported.model(part) * len(part) for part in batch["x"].split(3)) / 5
    loss.backward()
    stepped = {name: (weight - weight.grad).detach() for name, weight in exported.model.named_parameters()}
    for zero, split in (0, (1,)), (1, (3, 2)), (2, (3, 2)), (3, (3, 0, 2)):
        plan = exported.compile(lr=1, micro_batch=3, inexact_micro_batch=True, zero=zero, momentum=0.9, clip_norm=1e6)
        results = exported.run(plan, [batch], **layout(split))
        assert results.losses == [pytest.approx(loss.item())]
        torch.testing.assert_close(results.weights, stepped)
    adam = {"optimizer": "adamw", "eps": 1e-3, "micro_batch": 3, "inexact_micro_batch": True}
    first, *others = (
        exported.run(exported.compile(**adam, zero=zero), [batch] * 2, **layout((3, 2))) for zero in range(4)
    )
    for results in others:
        torch.testing.assert_close(results.weights, first.weights)
        assert_same_updates(results.weights, first.weights, exported.model.state_dict())


def test_saving_plans_repeat_bit_for_bit(stack):
    plan, data = stack.compile(optimizer="adam", zero=3, micro_batch=2, recompute="blocks.*"), stack.write(text())
    assert bits(stack.run(plan, data, **layout((2, 1, 1)))) == bits(stack.run(plan, data, **layout((2, 1, 1))))
