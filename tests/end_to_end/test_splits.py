"""Sums, means and statistics over a batch must be the whole batch's, however its rows are dealt out."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.end_to_end.reports import gathers
from tests.end_to_end.wrappers import Classifier, labelled, program
from tests.harness import assert_trained_alike, layout, train


def test_tokens_weigh_the_same_on_every_rank(export):
    model = program(lambda self, x, y: F.cross_entropy(self.head(x).flatten(0, 1), y.flatten()), head=nn.Linear(4, 3))
    skip = -100
    one_and_three, one_rank_idle = [[2, skip, skip], [0, 1, 2]], [[skip] * 3, [1, skip, 0]]
    batches = [{"x": torch.randn(2, 3, 4), "y": torch.tensor(y)} for y in (one_and_three, one_rank_idle)]
    exported = export(model, batches[0])
    plan = exported.check_training(batches, splits=((1, 1),))
    assert gathers(plan) == []

    nothing_scored = [{"x": torch.randn(2, 3, 4), "y": torch.full((2, 3), skip)}]
    results = exported.run(exported.compile(lr=0.05, allow_non_finite=True), nothing_scored, **layout((1, 1)))
    assert math.isnan(results.losses[0])
    assert_trained_alike(results, train(model, nothing_scored, lr=0.05), model.state_dict())


def test_class_weights_are_summed_over_all_ranks(export):
    model = program(
        lambda self, x, y: F.cross_entropy(self.head(x), y, self.weights),
        head=nn.Linear(4, 2),
        weights=torch.tensor([1.0, 9.0]),
    )
    batches = [{"x": torch.randn(4, 4), "y": torch.tensor([0, 0, 1, 1])}] * 2
    export(model, batches[0]).check_training(batches, splits=((1, 1),))


@pytest.mark.parametrize(
    ("reduce", "rows", "split", "loss", "gradient"),
    [
        pytest.param(torch.mean, [0.0, 0.0, 3.0], (2, 1, 0), 1, 1, id="mean with an empty shard"),
        pytest.param(lambda x: x.sum() + 5, [1.0, 2.0], (1, 1), 8, 3, id="sum plus a constant"),
        pytest.param(lambda x: x.sum() ** 2, [1.0, 2.0], (1, 1), 9, 18, id="square of a sum"),
        pytest.param(torch.amax, [-4.0, -2.0], (1, 0, 1), -2, -2, id="maximum with an empty shard"),
        pytest.param(torch.amax, [3.0, 3.0], (1, 1), 3, 3, id="maximum tied across ranks"),
    ],
)
def test_exact_reduction(export, reduce, rows, split, loss, gradient):
    batch = {"x": torch.tensor(rows)}
    exported = export(program(lambda self, x: reduce(x * self.gain), gain=nn.Parameter(torch.ones(()))), batch)
    results = exported.run(exported.compile(lr=1), [batch], **layout(split))
    assert results.losses == [loss]
    assert results.weights["gain"].item() == 1 - gradient


@pytest.mark.parametrize("split", [(2, 5), (2, 0), (1, 1)])
def test_batch_norm_uses_the_whole_batch(export, split):
    model = Classifier(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6, eps=0.01), nn.Linear(6, 3))
    batches = [labelled(sum(split), 4, classes=3) for _ in range(3)]
    export(model, batches[0]).check_training(batches, splits=(split,))


class BatchNormByShard(nn.BatchNorm2d):
    """Normalises each shard alone, and moves the running statistics to the row-weighted mean of the shards'."""

    def __init__(self, channels, shards):
        super().__init__(channels)
        self.shards = [rows for rows in shards if rows]

    def forward(self, x):
        outputs, mean, variance = [], 0, 0
        for shard in x.split(self.shards):
            own_mean, own_variance = self.running_mean.clone(), self.running_var.clone()
            outputs.append(F.batch_norm(shard, own_mean, own_variance, self.weight, self.bias, training=True))
            mean, variance = mean + own_mean * len(shard), variance + own_variance * len(shard)
        self.running_mean, self.running_var = mean / len(x), variance / len(x)
        self.num_batches_tracked += 1
        return torch.cat(outputs)


def test_local_statistics_are_each_devices_own(convnet):
    plan = convnet.compile(lr=0.05, local_statistics=True)
    batches = [labelled(7, 2, 5, 6, classes=3) for _ in range(3)]
    for split in (7,), (2, 5), (3, 0, 1, 3):
        by_shard = Classifier(convnet.model.net[0], BatchNormByShard(5, split), *convnet.model.net[2:])
        results = convnet.run(plan, batches, **layout(split))
        assert_trained_alike(results, train(by_shard, batches, lr=0.05), convnet.model.state_dict(), split)
