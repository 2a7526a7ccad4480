"""Rows travel only where they must meet, and `inspect` says where that is."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.end_to_end.reports import collectives, gathers, line_of
from tests.end_to_end.wrappers import program


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 5), nn.Linear(4, 5)

    def forward(self, x):
        left, right = F.normalize(self.left(x)), F.normalize(self.right(x))
        similarity = left @ right.T
        return F.cross_entropy(similarity * 3, torch.arange(x.shape[0]))


class Scan(nn.Linear):
    def forward(self, x):
        hidden = F.linear(x, self.weight, self.bias)
        running = hidden.cumsum(0)
        return running.sin().mean()


class Sort(nn.Linear):
    def forward(self, x):
        hidden = F.linear(x, self.weight, self.bias)
        ordered = hidden.sort(0).values
        return (ordered * torch.arange(x.shape[0])[:, None]).mean()


def rows():
    return [{"x": torch.randn(n, 4)} for n in (7, 1, 4)]


@pytest.mark.parametrize(
    ("make", "cause"),
    [(Contrastive, "left @ right.T"), (lambda: Scan(4, 3), "cumsum(0)"), (lambda: Sort(4, 3), "sort(0)")],
    ids=["contrastive", "scan", "sort"],
)
def test_rows_that_must_meet_are_gathered_at_their_line(export, make, cause):
    model, batches = make(), rows()
    gathered = gathers(export(model, batches[0]).check_training(batches))
    assert {row["source"] for row in gathered} == {line_of(model.forward, cause)}
    assert all("batch" in row["size"] for row in gathered)


def test_gradient_of_gathered_rows_is_scattered_back(export):
    reduced = collectives(export(Contrastive(), rows()[0]).compile())
    assert [row["kind"] for row in reduced if "batch" in row["size"] and row["kind"] != "allgather"] == [
        "reduce-scatter"
    ]


def test_scan_and_sort_within_rows_gather_nothing(export):
    model = program(lambda self, x: self.layer(x).cumsum(1).sort(1).values[:, 1].mean(), layer=nn.Linear(4, 5))
    batches = rows()
    assert gathers(export(model, batches[0]).check_training(batches)) == []


def test_each_row_indexing_another_input_gathers_nothing(export):
    # This is how Hugging Face models read their attention mask.
    def forward(self, x, mask):
        own = mask[torch.arange(x.shape[0])[:, None], torch.arange(3)]
        return (self.layer(x) * own).square().mean()

    batches = [{**batch, "mask": torch.rand(len(batch["x"]), 5) > 0.3} for batch in rows()]
    assert gathers(export(program(forward, layer=nn.Linear(4, 3)), batches[0]).check_training(batches)) == []


def test_classifier_only_reduces(convnet_plan):
    assert {row["kind"] for row in collectives(convnet_plan)} == {"allreduce sum"}


def test_independent_small_reductions_share_a_collective(export):
    def forward(self, x):
        hidden = self.layer(x)
        return hidden.sum() * hidden.square().mean() + hidden.amax() * hidden.sin().sum(0).prod()

    exported = export(program(forward, layer=nn.Linear(4, 3)), rows()[0])
    (only,) = collectives(exported.compile(eval=True))
    assert only["tensors"] == "4"


def test_gradients_share_a_bucket(export):
    layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(5)))
    exported = export(program(lambda self, x: self.layers(x).square().sum(), layers=layers), rows()[0])
    reduced = collectives(exported.compile())
    assert sum(int(row["tensors"]) for row in reduced) == 1 + len(list(layers.parameters()))
    assert len(reduced) <= 2


def test_local_statistics_save_collectives(convnet, convnet_plan):
    assert len(collectives(convnet.compile(local_statistics=True))) < len(collectives(convnet_plan))
