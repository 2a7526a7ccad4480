"""A CPU's products skip the rows that no output depends on. That must change no result."""

import functools
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import lockstep
from tests.python.models import LAYOUTS, Script

WIDTH, HEADS, CLASSES = 128, 4, 130
SGD = functools.partial(torch.optim.SGD, lr=0.02)


def attend(x, linear, mask=None, causal=False):
    q, k, v = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in (x, linear(x), x.sin()))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal).transpose(1, 2).flatten(2)


def attend_as_stock(x, linear, real):
    """Tokens come first, and the heads share an axis with the rows of the batch."""
    sizes, joined = (WIDTH, HEADS), torch.cat([linear.weight, linear.weight.T, linear.weight.flip(0)])
    rest = None, None, None, False, 0.0, linear.weight, linear.bias
    return F.multi_head_attention_forward(x, x, x, *sizes, joined, *rest, key_padding_mask=~real, need_weights=False)[0]


def earlier(x):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()


def lowest_where_not(mask):
    return (1 - mask.float()) * torch.finfo(torch.float32).min


def where_positive(x, linear, real):
    return linear(x).where((x * real[..., None]).sum(2, True) > 0, 0)


# Each gets the activations, a linear layer, and which tokens are not padding.
LAYERS = {
    "gelu": lambda x, linear, real: F.gelu(linear(x)),
    "gate": lambda x, linear, real: F.silu(linear(x)) * x,
    "layer norm": lambda x, linear, real: linear(F.layer_norm(x, (WIDTH,))),
    "rms norm": lambda x, linear, real: linear(x * (x.square().mean(2, True) + 1e-6).rsqrt()),
    "no epsilon": lambda x, linear, real: linear(x / x.norm(dim=2, keepdim=True)),
    "logarithm": lambda x, linear, real: linear(x.square().sum(2, True).log() * x / 8),
    "all keys": lambda x, linear, real: attend(x, linear),
    "causal": lambda x, linear, real: attend(x, linear, causal=True),
    "boolean mask": lambda x, linear, real: attend(x, linear, real[:, None, None]),
    "additive mask": lambda x, linear, real: attend(x, linear, lowest_where_not(real[:, None, None])),
    "causal and padded": lambda x, linear, real: attend(x, linear, earlier(x) & real[:, None, None]),
    "causal and additive": lambda x, linear, real: attend(
        x, linear, lowest_where_not(earlier(x) & real[:, None, None])
    ),
    "stock attention": lambda x, linear, real: attend_as_stock(x.tanh().transpose(0, 1), linear, real).transpose(0, 1),
    "masked": lambda x, linear, real: linear(x.tanh()) * real[..., None],
    "shifted": lambda x, linear, real: F.pad(linear(x.tanh()), (0, 0, 0, 1))[:, 1:],
    "running sum": lambda x, linear, real: linear(x.tanh()).cumsum(1) / 9,
    "centred": lambda x, linear, real: linear(x - x.mean((0, 1))),
    "softmax of tokens": lambda x, linear, real: linear(x.softmax(1)),
    "own mask": lambda x, linear, real: where_positive(x.tanh(), linear, real),
    "shared epsilon": lambda x, linear, real: linear(squares := x * x + 1) * squares.rsqrt(),
    "tokens first": lambda x, linear, real: linear(x.transpose(0, 1).tanh()).transpose(0, 1),
}
LOSSES = {
    "tokens": lambda x, head, b: F.cross_entropy(head(x).flatten(0, 1), b["labels"].flatten()),
    "next tokens": lambda x, head, b: F.cross_entropy(head(x)[:, :-1].flatten(0, 1), b["labels"][:, 1:].flatten()),
    "tokens first": lambda x, head, b: F.cross_entropy(head(x.transpose(0, 1)).flatten(0, 1), b["labels"].T.flatten()),
    "first token": lambda x, head, b: head(x[:, 0]).sin().mean(),
    "last token": lambda x, head, b: head(x)[:, -1].sin().mean(),
    "masked mean": lambda x, head, b: head((x * b["real"][..., None]).sum(1) / b["real"].sum(1, True)).sin().mean(),
    "masked error": lambda x, head, b: head(x).square().mean(2).where(b["real"], 0).sum() / b["real"].sum(),
}


def padded_batches(on_the_left):
    """The second token is never padding, and always has a label. Some other real tokens have none."""
    torch.manual_seed(1)
    data = []
    for rows, length in (4, 9), (5, 40), (1, 3):
        real = torch.arange(length) < torch.randint(2, length + 1, (rows, 1))
        labelled = real & (torch.rand(rows, length) < 0.7) | (torch.arange(length) == 1)
        labels = torch.randint(CLASSES, (rows, length)).where(labelled, -100)
        batch = {"x": torch.randn(rows, length, WIDTH), "real": real, "labels": labels}
        data.append({name: x.flip(1) if on_the_left else x for name, x in batch.items()})
    return data


def script_for(layers, loss, example, **options):
    def model():
        return nn.ModuleList([*(nn.Linear(WIDTH, WIDTH) for _ in layers), nn.Linear(WIDTH, CLASSES)])

    def forward(linears, batch):
        x = batch["x"]
        for name, linear in zip(layers, linears, strict=False):
            x = x + LAYERS[name](x, linear, batch["real"])
        return LOSSES[loss](x * 0.5, linears[-1], batch)

    return Script(example, model, SGD, forward, dynamic=dict.fromkeys(example, 1), **options)


def train_at_random(seed):
    draw = random.Random(seed)
    layers = [list(LAYERS)[(3 * seed + place) % len(LAYERS)] for place in range(3)] + draw.sample(list(LAYERS), 2)
    draw.shuffle(layers)
    loss, layout = list(LOSSES)[seed % len(LOSSES)], draw.choice(list(LAYOUTS))
    data = padded_batches(on_the_left=draw.random() < 0.4)
    print(layers, loss, layout)
    # PyTorch's fused kernel gets the gradient wrong for a query whose keys all have the lowest bias.
    with sdpa_kernel(SDPBackend.MATH):
        script_for(layers, loss, data[0], **LAYOUTS[layout]).train(data)


@pytest.mark.parametrize("seed", range(7))
def test_random_stacks(seed):
    train_at_random(seed)


def test_a_nan_in_padding_spoils_a_gradient_as_in_pytorch():
    batch = padded_batches(on_the_left=False)[1]
    script = script_for(["gelu"], "masked error", batch)
    batch["x"][~batch["real"]] = torch.nan
    script.eager_step(batch)
    assert script.models[1][0].weight.isnan().all()
    with pytest.raises(lockstep.Error, match=r"the gradient of '0\.weight' is NaN"):
        script.trainer.step(batch)
