"""What torch.export alone would lose must train as in PyTorch, or be refused by name."""

import collections
import functools
import itertools
import random
import types
from random import random as draw

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

import lockstep
from tests.python.models import Small, assert_close, assert_same_steps, rows, square, twins


def closure(m):
    w = m.w
    return lambda x: x * w


def hooked(m):
    layer, w = nn.Identity(), m.w
    layer.register_forward_hook(lambda module, args, out: out + w.square())
    return layer


def by_other_roads(m, x):
    h = x * m.listed[0] + m.named["w"] + m.paired[1] + m.closed(x) + m.partial(x) + m.hooked(x) + m.record.w
    return square(h) * 0.1


def on_a_weights_memory(m, x):
    return square(x * m.w + m.frozen * m.peek * m.v + m.buffer + (x @ m.column) + m.ends.sum())


def without_gradients(m, x):
    with torch.inference_mode():
        target = x * m.v
    m.v.requires_grad_(False)
    fooled = square(x * m.w * m.v - target.clone())
    m.v.requires_grad = True
    return fooled + square(x * m.v) + square(torch.autograd.Variable(x * m.v) * m.w)


def through_data(m, x):
    m.b.data = 0.5 * m.b.data + x.mean(0)
    m.w.data.clamp_(-1, 1)
    h = x * m.w
    h.data = h.data.sign()
    return square(h + m.v * m.w.data + m.b)


def assigned(m, x):
    loss = square(x * m.w + m.e + m.h + m.pair[0] - m.pair[1] + m.listed[0] + m.b - 2 * m.c)
    m.e = nn.Parameter(m.e + 1, requires_grad=False)
    m.h = m.h + x.mean(0) + m.count
    m.count += 1
    m.pair = m.pair[1], x.amax(0)
    m.listed[0] = m.listed[0] * 0.5
    m.b, m.c = x.mean(0), m.b
    return loss * 0.1


@functools.cache
def ramp(width):
    return torch.linspace(0, 1, width)


def cached(m, x):
    x = x + ramp(3)
    if m.table is None:
        m.table = torch.arange(3.0)
    m.by_rows[x.dtype] = m.by_rows.get(x.dtype, 2)
    m.warned = m.warned or True
    m.seen = x * m.w
    m.features["hidden"] = x * m.v
    m.last_loss = square(m.seen + m.features["hidden"] + m.table)
    return m.last_loss


def buffer(name, make, **options):
    return lambda m: (m.register_buffer(name, make(m), **options), m)[1]


RIGHT = {
    by_other_roads: {
        "listed": lambda m: [m.w],
        "named": lambda m: {"w": m.w},
        "paired": lambda m: (m.w, m.v),
        "closed": closure,
        "partial": lambda m: functools.partial(torch.mul, other=m.v),
        "hooked": hooked,
        "record": lambda m: types.SimpleNamespace(w=m.w),
    },
    on_a_weights_memory: {
        "frozen": lambda m: nn.Parameter(m.w.data, requires_grad=False),
        "peek": lambda m: m.w.detach(),
        "buffer": buffer("buffer", lambda m: m.v.detach(), persistent=False),
        "column": lambda m: m.w.view(3, 1),
        "ends": lambda m: m.v.detach()[::2],
    },
    without_gradients: {},
    through_data: {},
    assigned: {
        "e": lambda m: nn.Parameter(torch.ones(3), requires_grad=False),
        "h": lambda m: torch.zeros(3),
        "count": lambda m: torch.tensor(0.0),
        "pair": lambda m: (torch.zeros(3), torch.ones(3)),
        "listed": lambda m: [torch.ones(3)],
        "c": buffer("c", lambda m: torch.zeros(3)),
    },
    cached: {"table": lambda m: None, "by_rows": lambda m: {}, "warned": lambda m: False, "features": lambda m: {}},
    lambda m, x: square(m.layer(x) + m.older(x) + m.normed(x)): {
        "layer": lambda m: parametrizations.spectral_norm(nn.Linear(3, 3)),
        "older": lambda m: nn.utils.spectral_norm(nn.Linear(3, 3)),
        "normed": lambda m: nn.utils.weight_norm(nn.Linear(3, 3)),
    },
}


@pytest.mark.filterwarnings("ignore:(?s).*no gradient reaches")
@pytest.mark.parametrize("body", RIGHT, ids=lambda body: body.__name__)
def test_trains_and_evaluates_as_pytorch(body):
    (model, eager), data = twins(body, **RIGHT[body]), rows()
    attributes = dict(vars(model))
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    trainer = lockstep.compile(model, data[0], lr=0.1, devices="cpu:0,cpu:1")
    assert_same_steps(trainer, eager, data)
    assert_close(trainer.evaluate(data[0]), eager.model.eval()(data[0]))
    assert vars(model).keys() == attributes.keys() and all(vars(model)[key] is attributes[key] for key in attributes)
    assert_close(dict(model.state_dict()), weights)
    assert all(parameter.grad is None for parameter in model.parameters())
    model.load_state_dict(trainer.state_dict())
    eager.model.train()
    assert_same_steps(trainer, eager, data[:1])


@pytest.mark.parametrize("body", [by_other_roads, on_a_weights_memory, assigned], ids=lambda body: body.__name__)
def test_verify_takes_the_model_itself(body):
    found = lockstep.verify(Small(body, **RIGHT[body]), rows(), lr=0.1)
    assert found, str(found)


def doing(action):
    return lambda m, x: (action(m, x), square(x * m.w + m.v))[1]


REFUSED = {
    "changes 'name' at every": (doing(lambda m, x: setattr(m, "name", m.name + "!")), {"name": lambda m: ""}),
    r"changes 'seen\['x'\]'": (doing(lambda m, x: m.seen.update("x")), {"seen": lambda m: collections.Counter()}),
    r"changes 'bank\[1\]'": (doing(lambda m, x: m.bank.append(x)), {"bank": lambda m: []}),
    "changes 'centre'": (
        lambda m, x: square((x - vars(m).setdefault("centre", x.mean(0))) * m.w),
        {},
    ),
    "'b' changes its type": (doing(lambda m, x: setattr(m, "b", m.b.double())), {}),
    "'b' changes its shape": (doing(lambda m, x: setattr(m, "b", torch.cat([m.b, m.b]))), {}),
    "'w' is replaced by another parameter": (doing(lambda m, x: setattr(m, "w", nn.Parameter(m.w * 2))), {}),
    "unfreezes 'e'": (
        doing(lambda m, x: m.e.requires_grad_()),
        {"e": lambda m: nn.Parameter(torch.ones(3), requires_grad=False)},
    ),
    r"test_capture.py:\d+: forward calls random.uniform": (doing(lambda m, x: random.uniform(0, 1)), {}),
    "calls numpy.random.rand": (doing(lambda m, x: np.random.rand()), {}),
    "generator without a seed": (doing(lambda m, x: np.random.default_rng().random()), {}),
    "without a seed": (doing(lambda m, x: random.Random().random()), {}),
    "iterator 'ticks'": (doing(lambda m, x: next(m.ticks)), {"ticks": lambda m: itertools.count()}),
    "generator 'draw'": (doing(lambda m, x: draw()), {}),
    "generator 'rng'": (doing(lambda m, x: m.rng.random()), {"rng": lambda m: np.random.default_rng(0)}),
    "'array', a NumPy array on the memory of 'w'": (
        doing(lambda m, x: m.array.sum()),
        {"array": lambda m: m.w.detach().numpy()},
    ),
    "calls torch.manual_seed": (doing(lambda m, x: torch.manual_seed(1)), {}),
    "torch.Generator of its own": (doing(lambda m, x: torch.rand(3, generator=torch.Generator())), {}),
    "two parameters on the same memory": (doing(lambda m, x: None), {"v": lambda m: nn.Parameter(m.w.data)}),
    "PyTorch itself cannot train": (lambda m, x: (x * m.w).exp().add_(1).sum(), {}),
    r"several scalars \(kl, nll\)": (lambda m, x: {"kl": square(m.v), "nll": square(x * m.w)}, {}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused_by_name(message):
    body, makers = REFUSED[message]
    with pytest.raises(lockstep.Error, match=message):
        lockstep.compile(Small(body, **makers), rows()[0])


Losses = collections.namedtuple("Losses", "total kl")


@pytest.mark.parametrize(
    "form",
    [
        lambda loss, kl, x: {"x": x, "kl": kl, "loss": loss},
        lambda loss, kl, x: ({"kl": kl, "loss": loss}, x),
        lambda loss, kl, x: (loss, {"loss": kl}),
        lambda loss, kl, x: Losses(loss, kl),
        lambda loss, kl, x: {"nll": loss, "right": (x > 0).sum()},
    ],
)
def test_the_loss_is_found(form):
    model, eager = twins(lambda m, x: square(x * m.w + m.v))
    model.body = lambda m, x: form(square(x * m.w + m.v), square(m.v * 3), x * m.w)
    data = rows()
    trainer = lockstep.compile(model, data[0], lr=0.1)
    assert_same_steps(trainer, eager, data)
    model.load_state_dict(trainer.state_dict())
    assert_close(trainer.evaluate(data[0]), model(data[0]))


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: square(x * m.w + m.v) if x.shape[0] > 1 else square(x * m.w * m.v) * 3,
        lambda m, x: square(x * m.w + m.v) if x.shape[0] > 1 else square(x * m.v),
        lambda m, x: square(x * m.w + m.v) * (2 if x.shape[0] % 2 else 1),
        lambda m, x: square((x * m.w * m.v).squeeze().softmax(0)),
        lambda m, x: (x[:2] * m.w + m.v).square().sum() / x[:2].shape[0],
    ],
)
@pytest.mark.parametrize("layout", [{}, {"devices": "cpu:0,cpu:1", "zero": 3}])
def test_a_branch_on_a_size_goes_the_users_way(body, layout):
    (model, eager), data = twins(body), rows(4, 1, 5, 1, 2)
    eager.optimizer = torch.optim.Adam(eager.model.parameters(), lr=0.1)
    trainer = lockstep.compile(model, data[0], optimizer="adam", lr=0.1, **layout)
    assert_same_steps(trainer, eager, data)
    assert trainer.steps == len(data)
    assert_close(trainer.evaluate(data[1]), eager.model(data[1]))


def test_a_branch_on_an_empty_axis():
    model = Small(lambda m, x: square(m.w) if x.shape[1] == 0 else (x * m.w).sum() + m.v.sum())
    trainer = lockstep.compile(model, torch.randn(2, 5, 3), dynamic={"x": 1})
    assert_close(trainer.evaluate(torch.randn(2, 0, 3)), square(model.w))


def test_the_other_side_may_be_an_error():
    model = Small(lambda m, x: square(F.batch_norm(x * m.w + m.v, None, None, training=True).tanh()))
    trainer = lockstep.compile(model, rows()[0])
    with pytest.raises(lockstep.Error, match=r"(?s)test_capture.py:\d+: .*more than 1 value per channel"):
        trainer.step(rows(1)[0])
    assert trainer.steps == 0
