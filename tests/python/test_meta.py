"""A model on the meta device compiles without weights, and trains once a file gives them."""

import warnings

import pytest
import torch
from safetensors.torch import save_model
from torch import nn
from torch.nn import functional as F

import lockstep
from tests import harness


class Tied(nn.Module):
    """Two of its square weights are one, and two are not."""

    def __init__(self, tied=True):
        super().__init__()
        self.embed, self.norm = nn.Embedding(6, 6), nn.BatchNorm1d(6)
        self.first, self.second, self.head = (nn.Linear(6, 6) for _ in range(3))
        if tied:
            self.head.weight = self.embed.weight
            self.register_buffer("unused", torch.ones(3), persistent=False)

    def forward(self, x, y):
        hidden = self.norm(self.first(self.embed(x) + self.offsets()).tanh())
        return F.cross_entropy(self.head(self.second(hidden).tanh()), y)

    def offsets(self):
        return 0


class Offset(Tied):
    def offsets(self):
        return self.table + torch.arange(6)


def data(device="cpu"):
    return [{name: torch.randint(6, (rows,), device=device) for name in "xy"} for rows in (5, 8, 4)]


def on_meta(kind, **options):
    with torch.device("meta"):
        return kind(**options)


def assert_trains_from_a_file(exported, model, **recipe):
    assert "compile it with --no-weights" in exported.refused_compile(**recipe)
    plan, batches, weights = exported.compile(no_weights=True, **recipe), data(), exported.new_path("safetensors")
    save_model(model, weights)
    results = exported.run(plan, batches, weights=weights)
    harness.assert_trained_alike(results, harness.train(model, batches, lr=0.1, momentum=0.9), model.state_dict())


def test_export_says_that_the_self_check_cannot_run_and_keeps_ties_and_the_optimizer(tmp_path):
    class WithOptimizer(harness.Exported):
        def export(self, example, shapes):
            optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
            lockstep.export(self.model, example, self.archive, optimizer=optimizer)
            self.inputs = list(example)

    hollow, model = on_meta(Offset), Offset()
    hollow.table = model.table = torch.randn(6)
    with pytest.warns(UserWarning, match="the self-check cannot run, since 'embed.weight' is on the meta device"):
        exported = WithOptimizer(tmp_path, hollow, data("meta")[0])
    assert all(x.is_meta for x in hollow.state_dict().values())
    assert_trains_from_a_file(exported, model)
    exported.compile(no_weights=True, eval=True)


def test_an_archive_of_torch_export_save(tmp_path):
    exported = harness.Exported(tmp_path, on_meta(Tied, tied=False), data("meta")[0])
    assert_trains_from_a_file(exported, Tied(tied=False), lr=0.1, momentum=0.9)

    model = on_meta(Tied)
    assert "'unused' cannot be used: it is on the meta device" in harness.Exported(
        tmp_path, model, data("meta")[0]
    ).refused_compile(no_weights=True)
    del model.unused
    assert "may be tied" in harness.Exported(tmp_path, model, data("meta")[0]).refused_compile(no_weights=True)


@pytest.mark.parametrize("registered", [False, True])
def test_a_tensor_that_no_file_of_weights_holds_needs_a_value(registered, tmp_path):
    model, table = on_meta(Offset), torch.ones(6, device="meta")
    model.register_buffer("table", table, persistent=False) if registered else setattr(model, "table", table)
    with warnings.catch_warnings(), pytest.raises(lockstep.ExportError, match="no file of weights will give its value"):
        warnings.simplefilter("error")
        lockstep.export(model, data()[0], tmp_path / "model.pt2", self_check=False)


def test_a_trainer_needs_values():
    with pytest.raises(lockstep.Error, match="is on the meta device, and a trainer needs the weights' values"):
        lockstep.compile(on_meta(Tied), data()[0])
