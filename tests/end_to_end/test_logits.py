"""A very wide product is taken a block of rows at a time, with its loss and its gradients."""

import pytest
from torch import nn
from torch.nn import functional as F

from tests.end_to_end.reports import forecast
from tests.end_to_end.wrappers import SEQUENCE_AXES, program, sentences

WORDS = 2051


def predictor(loss):
    def forward(self, tokens, labels):
        return loss(self.head(self.embed(tokens)), labels)

    model = program(forward, embed=nn.Embedding(WORDS, 8), head=nn.Linear(8, WORDS))
    model.head.weight = model.embed.weight
    return model


def plain(scores, labels):
    return F.cross_entropy(scores.flatten(0, 1), labels.flatten())


# Each says whether its gradient can be had a block of rows at a time.
LOSSES = {
    "plain": (plain, True),
    "smoothed": (lambda s, y: F.cross_entropy(s.flatten(0, 1).float(), y.flatten(), label_smoothing=0.1), True),
    "with a z-loss": (lambda s, y: plain(s, y) + 0.01 * s.logsumexp(2).square().mean(), True),
    "squared": (lambda s, y: plain(s, y).square(), False),
}


@pytest.mark.parametrize("name", LOSSES)
def test_logits_are_never_whole(export, name):
    loss, blocked = LOSSES[name]
    batches = [sentences(rows, length, WORDS) for rows, length in ((4, 9), (3, 1400 if name == "plain" else 5))]
    plan = export(predictor(loss), batches[0], SEQUENCE_AXES).check_training(batches, splits=((1,), (0, 1, 3)))
    whole = 4 * 64 * 1024 * WORDS
    assert (forecast(plan, batch_size=64, size="tokens_dim1=1024")["peak"] < whole / 4) == blocked


@pytest.mark.parametrize(("precision", "width"), [("f32", 4), ("bf16", 2)])
def test_the_gradient_takes_the_place_of_the_logits(export, precision, width):
    plan = export(predictor(plain), sentences(4, 9, WORDS), SEQUENCE_AXES).compile(precision=precision)
    one, two = (forecast(plan, batch_size=rows, size="tokens_dim1=1024")["activations"] for rows in (1, 2))
    assert 0.9 < (two - one) / (1024 * WORDS * width) < 1.2


@pytest.mark.parametrize("recipe", [{"zero": 3}, {"micro_batch": 2}, {"recompute": "head"}], ids=str)
def test_blocks_combine_with_other_savings(export, recipe):
    batches = [sentences(5, 1100, WORDS)]
    export(predictor(plain), batches[0], SEQUENCE_AXES).check_training(batches, splits=((1, 4),), **recipe)
