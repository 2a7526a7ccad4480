"""Plans compiled with --eval."""

import copy
import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

from tests.end_to_end.wrappers import labelled, program
from tests.harness import Exported, layout


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    def forward(self, x, y):
        scores = self.net(x)
        return {
            "loss": F.cross_entropy(scores, y),
            "accuracy": (scores.argmax(1) == y).float().mean(),
            "scores": scores,
        }

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 9), nn.BatchNorm1d(9), nn.ReLU(), nn.Dropout(0.5), nn.Linear(9, 3))
    return Exported(tmp_path_factory.mktemp("scorer"), program(forward, net=net), labelled(4, 4, classes=3))


@pytest.fixture(scope="module")
def plan(scorer):
    return scorer.compile(eval=True)


def summary(results):
    return json.loads((results.folder / "summary.json").read_text())


@pytest.mark.parametrize("split", [(1,), (0, 1, 3)])
def test_trained_weights_score_as_after_model_eval(scorer, plan, tmp_path, split):
    trained = scorer.run(scorer.compile(lr=0.1), [labelled(16, 4, classes=3) for _ in range(5)])
    model = copy.deepcopy(scorer.model).eval()
    model.load_state_dict(trained.weights)
    assert model.net[1].running_mean.abs().max() > 0.01

    # Batches of 5, 5 and 1, so a mean of their means would be wrong.
    data, path = labelled(11, 4, classes=3), tmp_path / "data.safetensors"
    save_file(data, path)
    results = scorer.run(plan, path, batch_size=5, weights=trained.folder / "model.safetensors", **layout(split))
    expected = model(**data)
    torch.testing.assert_close(results.outputs["scores"], expected["scores"])
    assert summary(results) == pytest.approx(
        {"rows": 11, "loss": expected["loss"].item(), "accuracy": expected["accuracy"].item()}, rel=1e-5
    )
    assert [row["rows"] for row in results.metrics] == [5, 5, 1]
    assert not (results.folder / "model.safetensors").exists()


def test_no_row_is_repeated_or_dropped(scorer, plan):
    x = torch.randn(3, 4)
    guess = copy.deepcopy(scorer.model.net).eval()(x).argmax(1)
    results = scorer.run(plan, [{"x": x, "y": (guess + torch.tensor([1, 2, 0])) % 3}], **layout((1, 1)))
    assert summary(results)["accuracy"] == pytest.approx(1 / 3)


class Centred(nn.Linear):
    """Training writes a non-persistent buffer and a tensor attribute. `scale` is a constant."""

    def __init__(self, scale):
        super().__init__(4, 3)
        self.register_buffer("centre", torch.zeros(4), persistent=False)
        self.top, self.scale = torch.zeros(1), torch.tensor([scale])

    def forward(self, x):
        if self.training:
            self.centre.copy_(x.mean(0) + 3)
            self.top.copy_(x.max())
        return ((super().forward(x - self.centre) + self.top) * self.scale).square().mean()


def test_evaluation_while_training_sees_all_that_training_writes(tmp_path):
    batch = {"x": torch.randn(5, 4)}
    training = Exported(tmp_path / "training", Centred(1.0), batch)
    scoring = Exported(tmp_path / "scoring", Centred(2.0).eval(), batch)
    data = training.write([batch])
    results = training.run(training.compile(), data, steps=2, eval_plan=scoring.compile(eval=True), eval_data=data)
    model = Centred(2.0)
    model.load_state_dict(results.weights)
    model(**batch)
    last = json.loads((results.folder / "eval.jsonl").read_text().splitlines()[-1])
    assert last["loss"] == pytest.approx(model.eval()(**batch).item(), rel=1e-5)
