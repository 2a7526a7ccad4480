"""Losses that call torch.autograd.grad, against eager PyTorch."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import lockstep
from tests.python.models import Script, assert_close

SPLIT = {"devices": "cpu:0,cpu:1,cpu:2", "split": [0, 1, 3]}
ADAMW = functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3, weight_decay=0.1)


def rows(*shape):
    return [(torch.randn(count, *shape),) for count in (6, 3, 5)]


def slope(y, x):
    return grad(y.sum(), x, create_graph=True)[0]


def penalty(model, batch):
    x = batch[0].requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):
        return (slope(model(x), x).flatten(1).norm(dim=1) - 1).square().mean()


def convolutions():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.SiLU(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 2), nn.GroupNorm(2, 4)
    return nn.Sequential(*layers, nn.ELU(), nn.Flatten(), nn.Linear(16, 1), nn.Tanh())


def transformer():
    return nn.Sequential(nn.TransformerEncoderLayer(8, 1, 12, 0, "gelu", batch_first=True), nn.Linear(8, 1), nn.Tanh())


def mlp(activation=nn.Tanh):
    return nn.Sequential(nn.Linear(2, 8), activation(), nn.Linear(8, 8), activation(), nn.Linear(8, 1))


@pytest.mark.parametrize(
    ("model", "shape", "options"),
    [
        (convolutions, (2, 8, 8), SPLIT),
        (convolutions, (2, 8, 8), {**SPLIT, "zero": 3, "recompute": "*"}),
        (transformer, (5, 8), SPLIT),
        (transformer, (5, 8), {"micro_batch": 2}),
    ],
)
def test_gradient_penalty(model, shape, options):
    data = rows(*shape)
    Script(data[0], model, ADAMW, penalty, **options).train(data)


def test_a_third_derivative_and_a_bias_that_gets_no_gradient():
    def residual(model, batch):
        x, t = (column.detach().requires_grad_() for column in batch[0].unbind(1))
        u = model(torch.stack([x, t], 1))[:, 0]
        by_x, by_t = grad(u, (x, t), torch.ones_like(u), create_graph=True)
        return (by_t + by_x.square() + slope(slope(by_x, x), x)).square().mean()

    data = rows(2)
    script = Script(data[0], mlp, ADAMW, residual, **SPLIT).train(data)
    assert torch.equal(script.model[4].bias, script.start["4.bias"])
    assert_close(script.trainer.evaluate(data[0]), residual(script.models[1], data[0]).detach())


def test_a_recipes_optimizer_decays_what_gets_zeros():
    model, data = mlp(nn.ReLU), rows(2)
    eager = copy.deepcopy(model)
    trainer = lockstep.compile(model, data[0], loss=penalty, lr=0.1, weight_decay=0.5)
    trainer.step(data[0])
    penalty(eager, data[0]).backward()
    torch.optim.SGD(eager.parameters(), 0.1, weight_decay=0.5).step()
    assert_close(trainer.state_dict(), dict(eager.state_dict()))


def by_parameters(model, batch):
    loss = model(batch[0]).square().mean()
    return loss + sum(g.square().sum() for g in grad(loss, list(model.parameters()), create_graph=True))


def by_an_activation(model, batch):
    hidden = model[:2](batch[0])
    twin = hidden.clone()
    y = model[2:](twin) * hidden.mean()
    return y.mean() + slope(y, twin).square().sum()


def adversarial(model, batch):
    with torch.no_grad():
        x = batch[0] * 2
    (direction,) = grad(model(x.requires_grad_()).square().sum(), x)
    return model(x.detach() + 0.1 * direction).square().mean()


def with_an_unused_input(model, batch):
    x, other = (batch[0].clone().requires_grad_() for _ in range(2))
    unused, used = grad(model(x).sum(), (other, x), create_graph=True, allow_unused=True)
    assert unused is None
    return used.square().mean()


def without_grad_mode(model, batch):
    x = batch[0].requires_grad_()
    y = model(x).sum()
    with torch.no_grad():
        (g,) = grad(y, x, create_graph=True)
    return y + g.square().sum()


def after_an_earlier_use(model, batch):
    earlier = model(x := batch[0].float())
    return slope((model(x.requires_grad_()) - earlier / 2).square(), x).square().sum()


def by_what_an_op_returned_as_it_was(model, batch):
    hidden = model[0](batch[0])
    earlier = hidden.tanh()
    same = F.dropout(hidden, 0.0).to(torch.float32)
    return slope(model[2:](earlier + same), same).square().sum()


@pytest.mark.parametrize(
    "loss",
    [
        *(by_parameters, by_an_activation, adversarial, with_an_unused_input),
        *(without_grad_mode, after_an_earlier_use, by_what_an_op_returned_as_it_was),
    ],
)
def test_ways_to_call_it(loss):
    data = rows(2)
    Script(data[0], mlp, ADAMW, loss, **SPLIT).train(data)


# The importer states the slopes of these, or shortens their gradients.
FUNCTIONS = [
    *(F.elu, F.selu, F.gelu, F.softplus, F.mish, F.logsigmoid, torch.sinh, torch.cosh, torch.sinc, torch.erf),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: x * F.gelu(x - 1e9, approximate="tanh").exp(),
    lambda x: x.sigmoid().logit() * x.sigmoid().log2() * x.tanh().mul(0.9).atanh(),
    lambda x: x.var(1) + x.std(0).sum(),
    lambda x: x.logsumexp(1) + x.log_softmax(1)[:, 0] + x.softmax(0)[:, 1],
    lambda x: torch.hypot(x[:, 0], x[:, 1]) + torch.logaddexp(x[:, 2], x[:, 3]) + torch.atan2(x[:, 0], x[:, 3]),
    lambda x: F.binary_cross_entropy_with_logits(x[:, :2], x[:, 2:].sigmoid(), pos_weight=torch.tensor([2.0, 0.5])),
    lambda x: F.binary_cross_entropy(x.sigmoid(), torch.full_like(x, 0.3)),
    lambda x: F.smooth_l1_loss(x[:, :2], x[:, 2:]) + F.cosine_similarity(x[:, :2], x[:, 2:]),
    lambda x: F.layer_norm(x, (4,))[:, 0] + F.rms_norm(x, (4,))[:, 1] + F.normalize(x)[:, 2],
    lambda x: x.prod(1) + x.cumsum(1).amax(1) + x.sort(1).values[:, 1] + x.clamp(-0.5, 0.5).sum(1),
    lambda x: F.interpolate(x[:, None], size=7, mode="linear"),
]


def test_second_derivatives_of_functions():
    def loss(model, batch):
        x = batch[0].requires_grad_()
        return sum(slope(f(layer(x)).sin(), x).square().mean() for f, layer in zip(FUNCTIONS, model, strict=True))

    data = rows(3)
    sgd = functools.partial(torch.optim.SGD, lr=0.01)
    Script(data[0], lambda: nn.ModuleList(nn.Linear(3, 4) for _ in FUNCTIONS), sgd, loss).train(data[:1])


def test_mixed_precision():
    model, data = mlp(), rows(2)
    exact, rounded = (
        lockstep.compile(copy.deepcopy(model), data[0], loss=penalty, lr=0.5, precision=precision)
        for precision in ("f32", "bf16")
    )
    for batch in data:
        assert rounded.step(batch) == pytest.approx(exact.step(batch), rel=2**-5)


def test_a_custom_backward_on_the_way_is_refused():
    class Halve(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x / 2)
        backward = staticmethod(lambda _, g: g / 2)

    with pytest.raises(lockstep.ExportError, match=r"test_inner_gradients.py:\d+: .*custom autograd.Function"):
        lockstep.compile(mlp(), rows(2)[0], loss=lambda model, batch: penalty(lambda x: model(Halve.apply(x)), batch))


def test_a_hook_on_the_input_is_refused():
    model = mlp()
    model[0].weight.register_hook(lambda g: 2 * g)
    with pytest.raises(lockstep.ExportError, match="an input that has a gradient hook"):
        lockstep.compile(model, rows(2)[0], loss=by_parameters)
