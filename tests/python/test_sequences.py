"""Recurrent layers, packed sequences, CTC and mixtures of experts, against eager PyTorch."""

import functools

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import lockstep
from tests.python.models import Script

SPLIT = {"devices": "cpu:0,cpu:1,cpu:2", "split": [0, 1, 3]}
SGD = functools.partial(torch.optim.SGD, lr=0.1, weight_decay=0.1)


def utterances(*shapes, ordered=False):
    """Each has a row of the full length."""
    torch.manual_seed(1)
    data = []
    for rows, length in shapes or [(4, 5), (3, 40), (1, 1), (6, 2)]:
        lengths = torch.randint(1, length + 1, (rows,))
        lengths[-1] = length
        lengths = lengths.sort(descending=True)[0] if ordered else lengths
        data.append({"x": torch.randn(rows, length, 3), "lengths": lengths})
    return data


def train(model, loss, data, dynamic=None, **options):
    script = Script(data[0], model, SGD, loss, dynamic=dynamic or {"x": 1}, **SPLIT | options).train(data)
    assert len(script.plans) == 1


def score(output, last):
    return output.sin().mean() + sum(x.cos().mean() for x in (last if isinstance(last, tuple) else [last]))


def padded(layer, batch):
    return score(*layer(batch["x"] if layer.batch_first else batch["x"].transpose(0, 1)))


def packed(layer, batch, ordered=False):
    output, last = layer(pack_padded_sequence(batch["x"], batch["lengths"], True, enforce_sorted=ordered))
    output, lengths = pad_packed_sequence(output, padding_value=0.5)
    return score(output * lengths[:, None] / 5, last)


LAYERS = {
    "lstm": lambda: nn.LSTM(3, 20, 2, bidirectional=True, proj_size=3, batch_first=True),
    "gru": lambda: nn.GRU(3, 24, 2, bidirectional=True),
    "rnn": lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False),
}


@pytest.mark.parametrize(
    ("kind", "loss"), [("lstm", padded), ("lstm", packed), ("gru", packed), ("rnn", padded), ("rnn", packed)]
)
def test_one_plan_serves_every_length(kind, loss):
    train(LAYERS[kind], loss, utterances())


@pytest.mark.parametrize("options", [{"zero": 3}, {"micro_batch": 2}])
def test_sorted_rows(options):
    train(lambda: nn.LSTM(3, 4), functools.partial(packed, ordered=True), utterances(ordered=True), **options)


def characters():
    """Fewer tokens than the table has rows, more, and more than one run of a sum. None picks the last row."""
    torch.manual_seed(1)
    return [{"x": torch.randint(19, shape)} for shape in [(4, 5), (1, 1), (3, 4), (6, 30), (160, 40)]]


def embedded(layers, batch):
    return padded(layers[1], {"x": layers[0](batch["x"])})


@pytest.mark.parametrize(
    ("padding", "options"), [(None, {}), (3, {}), (None, {"zero": 3}), (None, {"micro_batch": 2})], ids=str
)
def test_tokens_that_repeat(padding, options):
    def model():
        return nn.ModuleList([nn.Embedding(20, 64, padding), nn.LSTM(64, 4, bidirectional=True, batch_first=True)])

    train(model, embedded, characters(), **options)


def test_an_embeddings_unused_row_may_hold_anything():
    def model():
        layers = nn.Sequential(nn.Embedding(20, 64), nn.Linear(64, 5))
        layers[0].weight.data[-1] = torch.nan
        return layers

    def loss(layers, batch):
        return layers(batch["x"]).sin().mean()

    data = characters()
    script = Script(data[0], model, SGD, loss, dynamic={"x": 1}, **SPLIT)
    for batch in data:
        torch.testing.assert_close(float(script.trainer.step(batch)), script.eager_step(batch), rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(*(each.state_dict() for each in script.models), equal_nan=True)


def test_padding_beyond_the_longest_row_may_hold_anything():
    data = utterances((4, 5), (3, 6), (5, 4))
    for batch in data[1:]:
        batch["x"] = F.pad(batch["x"], (0, 0, 0, 2), value=torch.nan)
    train(lambda: nn.GRU(3, 4), packed, data)


def test_a_model_may_read_and_rebuild_the_packed_form():
    def loss(layers, batch):
        sequence = pack_padded_sequence(batch["x"], batch["lengths"], batch_first=True, enforce_sorted=False)
        sequence = PackedSequence(layers[0](sequence.data), *sequence[1:])
        output, last = layers[1](sequence, layers[0](batch["x"][None, :, 0]))
        return score(output.data * torch.arange(output.data.shape[0])[:, None] / 9, last * batch["x"][:, 0])

    train(lambda: nn.ModuleList([nn.Linear(3, 3), nn.GRU(3, 3)]), loss, utterances((4, 5), (3, 7), (6, 2)))


def test_a_batch_may_come_packed():
    def loss(layer, batch):
        output, last = layer(batch["x"])
        return score(pad_packed_sequence(output)[0], last) + (output.data[:, :3] * batch["x"].data).mean()

    data = [{"x": pack_padded_sequence(*batch.values(), True, False)} for batch in utterances((40, 5), (3, 7))]
    Script(data[0], lambda: nn.LSTM(3, 4), SGD, loss, **SPLIT).train(data)


def test_a_gradient_penalty_through_a_recurrent_layer():
    def loss(layer, batch):
        x = batch["x"].requires_grad_()
        return torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)[0].square().mean()

    train(lambda: nn.GRU(3, 4, batch_first=True), loss, utterances((4, 5), (3, 7)))


@pytest.mark.parametrize("length", [0, 6])
def test_a_length_out_of_range_fails_the_step(length):
    (batch,) = utterances((4, 5))
    script = Script(batch, lambda: nn.GRU(3, 4), SGD, packed)
    with pytest.raises(lockstep.Error, match=r"test_sequences\.py.*length"):
        script.trainer.step(batch | {"lengths": torch.tensor([5, length, 2, 1])})


def test_the_plan_does_not_grow_with_a_fixed_length():
    scripts = (Script(batch, LAYERS["gru"], SGD, padded, self_check=False) for batch in utterances((2, 8), (2, 9000)))
    sizes = [script.trainer.plan.stat().st_size for script in scripts]
    assert sizes[1] < 1.2 * sizes[0]


def transcribed():
    data = utterances((4, 12), (3, 30), (1, 4), (6, 5))
    for batch, letters in zip(data, (4, 9, 2, 3), strict=True):
        counts = torch.randint(letters + 1, (len(batch["x"]), 1))
        batch["text"] = torch.randint(1, 4, (len(counts), letters)) * (torch.arange(letters) < counts)
        batch["text"][0, 0] = 1
    return data


@pytest.mark.parametrize(
    ("joined", "normalised", "reduction"), [(False, True, "mean"), (True, True, "sum"), (False, False, "none")]
)
def test_ctc(joined, normalised, reduction):
    def loss(head, batch):
        scores, text = head(batch["x"]).transpose(0, 1), batch["text"]
        scores = scores.log_softmax(2) if normalised else -scores.square()
        targets = text[text > 0] if joined else text if normalised else text % 3  # which makes some letters blanks
        losses = F.ctc_loss(scores, targets, batch["lengths"], (text > 0).sum(1), 0, reduction, zero_infinity=True)
        return losses.mean() / 10

    train(lambda: nn.Linear(3, 4), loss, transcribed(), dynamic={"x": 1, "text": 1})


@pytest.mark.parametrize("options", [{}, {"zero": 3, "recompute": "model.layers.*"}])
def test_mixtral_as_it_is_loaded(options):
    def mixtral():
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
        config = transformers.MixtralConfig(vocab_size=20, num_hidden_layers=1, num_local_experts=5, **sizes)
        return transformers.MixtralForCausalLM(config)

    def loss(model, batch):
        return model(batch["x"], labels=batch["x"], use_cache=False).loss

    train(mixtral, loss, [{"x": torch.randint(20, shape)} for shape in [(4, 5), (3, 9), (1, 2)]], **options)


def test_every_form_of_grouped_product():
    def loss(model, batch):
        weights = [layer.weight for layer in model]
        x, ends = batch["x"].flatten(0, 1).repeat(1, 4).tanh() @ weights[1], batch["lengths"].new_tensor([1, 1, 4])
        ends = torch.cat([ends, ends.new_full((1,), x.shape[0])]).int()
        rows = torch._grouped_mm(x, weights[0], ends)
        columns = torch._grouped_mm(weights[0].mT, rows.repeat(1, 2).T, ends)
        return columns.sin().mean() + torch._grouped_mm(x.T, rows, ends).sin().mean()

    def weights():
        return nn.ModuleList([nn.Bilinear(8, 4, 4, bias=False), nn.Linear(8, 12, bias=False)])

    train(weights, loss, utterances((4, 5), (4, 2)))
