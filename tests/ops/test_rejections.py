"""A batch that PyTorch rejects, for its values or for its sizes, fails the step with a message that names the cause."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lockstep
from tests.harness import Exported, layout
from tests.ops.test_import import Model, rows

NAN, INF = torch.nan, torch.inf
TABLE = torch.ones(3, 2)

# The function of a [rows, 2] input, its last row when it is good and when it is bad, and what the error says.
BY_VALUE = {
    "floor_divide": (lambda x: 6 // x, [1, 2], [1, 0], "divides by 0"),
    "trunc": (lambda x: torch.div(x, x, rounding_mode="trunc"), [1, 2], [1, 0], "divides by 0"),
    "remainder": (lambda x: 7 % x, [1, 2], [0, 2], "divides by 0"),
    "fmod": (lambda x: x.fmod(x), [1, 2], [0, 2], "divides by 0"),
    "unused": (lambda x: (6 // x, x)[1], [1, 2], [1, 0], "divides by 0"),
    "python": (lambda x: x * (1 / x.min().item()), [1, 2], [1, 0], "divides by 0"),
    "bce_input": (lambda x: F.binary_cross_entropy(x, x * 0 + 1), [0.0, 1], [0.5, 2], "input outside [0, 1]"),
    "bce_target": (lambda x: F.binary_cross_entropy(torch.ones_like(x), x), [0.0, 1], [0, NAN], "target outside"),
    "bernoulli": (torch.bernoulli, [0.0, 1], [0.5, -0.1], "probability outside"),
    "normal": (lambda x: torch.normal(0.0, x), [0.0, 1], [1.0, -1], "standard deviation"),
    "negative_weight": (lambda x: torch.multinomial(x, 1), [0.0, 1], [2.0, -1], "multinomial"),
    "no_weight": (lambda x: torch.multinomial(x, 3, True), [0.0, 1], [0.0, 0], "multinomial"),
    "histc": (torch.histc, [0.0, 1], [0, INF], "histc"),
    "take": (lambda x: TABLE.take_along_dim(x), [0, 5], [0, -1], "index -1"),
    "offsets": (lambda x: F.embedding_bag(x[0], TABLE, x[-1]), [0, 1], [1, 1], "start at 0"),
    "repeats": (lambda x: TABLE[0].repeat_interleave(x[-1], output_size=3), [1, 2], [1, 1], "output_size"),
}

# The same for a [rows, 2, length] input, with a good and a bad length.
BY_SIZE = {
    "amax": (lambda x: x.amax(2), 1, 0, "not empty"),
    "argmin": (lambda x: x.argmin(2), 1, 0, "not empty"),
    "norm": (lambda x: x.norm(INF, 2), 1, 0, "not empty"),
    "pool": (lambda x: F.adaptive_avg_pool1d(x, 2), 1, 0, "not empty"),
    "topk": (lambda x: x.topk(2).values, 2, 1, "topk"),
    "reflect": (lambda x: F.pad(x, (1, 0), mode="reflect"), 2, 1, "must lie within"),
    "resize": (lambda x: F.interpolate(x, scale_factor=0.5), 2, 1, "not empty"),
    "instance_norm": (F.instance_norm, 2, 1, "instance norm"),
    "chunk": (lambda x: x.chunk(2, 2)[1], 2, 1, "chunk_dim2 = 1"),
    "modulo": (lambda x: torch.arange(3) % (x.shape[2] - 1), 2, 1, "divides by 0"),
    "randint": (lambda x: torch.randint(1, x.shape[2], (2,)), 2, 1, "randint"),
}


class Each(nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.cases, self.w = cases, nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        return sum(self.cases[name][0](x).sum() * self.w for name, x in inputs.items())


def check_each(tmp_path, cases, make, example, dynamic):
    def batch(spoiled=None):
        return {"inputs": {name: make(case[1], case[2 if name == spoiled else 1]) for name, case in cases.items()}}

    model = Each(cases)
    exported = Exported(tmp_path, model, example or batch(), {"inputs": dynamic})
    plan = exported.compile()
    model(**batch())
    assert len(exported.run(plan, [batch()], **layout((0, 1, 2))).losses) == 1
    for name, (*_, words) in cases.items():
        with pytest.raises((RuntimeError, IndexError, ValueError, ZeroDivisionError)):
            model(**batch(name))
        assert words in exported.refused_run(plan, [batch(name)], **layout((0, 1, 2))), name


def test_values(tmp_path):
    check_each(tmp_path, BY_VALUE, lambda good, last: torch.tensor([good, good, last]), None, (0,))


def test_sizes(tmp_path):
    example = {"inputs": {name: torch.ones(3, 2, 8) for name in BY_SIZE}}
    check_each(tmp_path, BY_SIZE, lambda _, length: torch.ones(3, 2, length), example, (0, 2))


@pytest.mark.parametrize("norm", [nn.BatchNorm1d(4), nn.BatchNorm1d(4, track_running_stats=False), nn.GroupNorm(4, 4)])
def test_statistics_need_two_values_in_the_whole_batch(tmp_path, norm):
    # Two normalised rows are opposites, so the mean of an odd function of them would be zero at any scale.
    model = Model(lambda self, x: (self.norm(x) * self.w + 1).sin().mean(), norm=norm)
    exported, one = Exported(tmp_path, model, rows()[0]), rows((1, 4))
    plan = exported.compile()
    loss = exported.run(plan, two := rows((2, 4)), **layout((1, 1))).losses
    assert "more than one value" in exported.refused_run(plan, one)
    evaluation = exported.compile(eval=True)
    if getattr(norm, "track_running_stats", False):
        assert exported.run(evaluation, one).losses == pytest.approx([model.eval()(**one[0]).item()], abs=1e-5)
    else:
        assert "more than one value" in exported.refused_run(evaluation, one)
    assert loss == pytest.approx([model.train()(**two[0]).item()], abs=1e-3)


def test_a_check_in_a_custom_backward_sees_the_gradient(tmp_path):
    class Divided(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return (6 // gradient.abs().ceil().long()).to(gradient.dtype)

    model = Model(lambda self, x: (Divided.apply(self.w) * x).sum())
    good = {"x": torch.tensor([[1.0, 1, 1, 2], [0, 1, 2, 4]])}
    exported = Exported(tmp_path, model, good)
    lockstep.export(model, good, exported.archive, self_check=False)
    plan = exported.compile(lr=1)
    torch.testing.assert_close(exported.run(plan, [good]).weights["w"], model.w.detach() - torch.tensor([6, 3, 2, 1]))
    assert "divides by 0" in exported.refused_run(plan, [{"x": torch.zeros(2, 4)}])
