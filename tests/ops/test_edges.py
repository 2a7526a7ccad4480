"""Values and gradients at zeros, bounds, ties, infinities, NaN and the ends of each type's range."""

import functools
import itertools
import math

import torch
import torch.nn.functional as F

from tests.ops.compare import Probe, Sample, compare

INF, NAN = math.inf, math.nan


class Strict(Probe):
    """Each element on its own scale, with no exception for infinities and NaN."""

    atol = 1e-6

    def score(self, i, result, finite=False):
        return (result * getattr(self, f"weights{i}")).sum().float()

    def difference(self, found):
        for name, expected in self.expected.items():
            actual = found(name)
            if expected.is_floating_point():
                wrong = ~torch.isclose(actual, expected, rtol=1e-4, atol=self.atol, equal_nan=True)
            else:
                wrong = actual != expected
            if wrong.any():
                return (
                    f"{name} at {wrong.nonzero().tolist()} is {actual[wrong].tolist()}, not {expected[wrong].tolist()}"
                )
        return None


class Relative(Strict):
    atol = 2e-45


class Exact(Strict):
    def difference(self, found):
        wrong = [name for name, expected in self.expected.items() if not torch.equal(found(name), expected)]
        return f"{wrong[0]} is {found(wrong[0])}, not {self.expected[wrong[0]]}" if wrong else None


def leaf(values):
    return torch.as_tensor(values, dtype=torch.float32).clone().requires_grad_()


def pairs(values):
    return [leaf(side) for side in zip(*itertools.product(values, repeat=2), strict=True)]


def named(owner, names):
    return {name: getattr(owner, name) for name in names.split()}


def probes(kind, functions, *args):
    return [kind(Sample(label, function, args)) for label, function in functions.items()]


def check(tmp_path, *groups):
    given = list(itertools.chain(*groups))
    outcomes = compare(given, tmp_path, "--allow-non-finite")
    problems = [f"{o.label} {o.status}: {o.detail}" for o in outcomes if o.status != "passed"]
    assert len(outcomes) == len(given) and not problems, "\n".join(problems)


def test_functions_of_one_number(tmp_path):
    magnitudes = [1e-20, 1e-6, 0.5, 1, 2, 3, 20, 88, 100, 1e4, 1e20]
    finite = [0, *magnitudes, *(-x for x in magnitudes)]
    functions = named(
        torch,
        "sigmoid tanh exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal abs sinh cosh asinh acosh atanh asin "
        "acos atan erf erfc sign round frac nan_to_num logit square",
    ) | named(F, "softplus elu selu celu logsigmoid relu relu6 leaky_relu hardtanh softshrink hardshrink")
    powers = {f"power {e}": lambda x, e=e: x**e for e in (0, 1, 3, -1, -2, 0.5, -0.5, 1.5)}
    functions |= {"clamp": lambda x: x.clamp(0, 1), "clamped logit": lambda x: x.logit(0.1)}
    check(
        tmp_path,
        probes(Strict, functions, leaf([*finite, INF, -INF, NAN])),
        probes(Strict, powers, leaf([*finite, INF, NAN])),
        probes(Strict, named(F, "gelu silu mish hardswish hardsigmoid"), leaf(finite)),
        probes(Strict, named(torch, "sinc"), leaf([0, 1e-20, 0.5, -1, 2.5])),
    )


def test_results_too_small_for_an_absolute_tolerance(tmp_path):
    tails = {
        "elu": F.elu,
        "logits": lambda x: F.binary_cross_entropy_with_logits(x, torch.zeros(2), reduction="none"),
    }
    check(
        tmp_path,
        probes(Relative, named(torch, "sinh cosh atanh tanh expm1 log1p erf"), leaf([1e-3, -1e-6, 1e-20])),
        probes(Relative, {"exp": lambda x: x.detach().exp()}, torch.linspace(-110, 90, 2001)),
        probes(Relative, {"log": torch.log}, torch.tensor([1e-45, 1e-42, 1e-39, 2e-38])),
        probes(Relative, {"log of a softmax": lambda x: x.softmax(0).log()}, torch.tensor([0.0, -92])),
        probes(Relative, tails, leaf([-20, -12])),
        probes(Relative, {"std": lambda x: x.std(1)}, leaf([[1e-30, 0, 0], [3e20, 1e20, 1e20], [2, 2, 2]])),
        probes(Exact, {"log2": lambda x: x.log2()}, 2.0 ** torch.arange(-60, 60)),
        probes(Exact, {"wide log2": lambda x: x.log2()}, 2.0 ** torch.arange(-60, 60).double()),
        probes(Exact, {"log10": lambda x: x.log10()}, 10.0 ** torch.arange(11)),
    )


def test_functions_of_two_numbers(tmp_path):
    functions = named(torch, "pow hypot logaddexp logaddexp2 maximum minimum fmax xlogy div")
    functions |= {
        "lower bound": lambda a, b: a.clamp(min=b),
        "upper bound": lambda a, b: a.clamp(max=b),
        "equal bounds": lambda a, b: a.clamp(b, b * 1),
        "crossed bounds": lambda a, b: a.clamp(b, -b),
    }
    moderate = named(torch, "atan2 fmod remainder copysign") | {
        "floor": lambda a, b: torch.div(a, b, rounding_mode="floor"),
        "trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
        "logits": lambda a, b: F.binary_cross_entropy_with_logits(a, b, pos_weight=torch.tensor(3), reduction="none"),
        "huber": lambda a, b: F.huber_loss(a, b, reduction="none"),
        "kl": lambda a, b: F.kl_div(a, b, reduction="none"),
    }
    values = [0, 1, -1, 0.1, 0.2, -3, 6]
    check(
        tmp_path,
        probes(Strict, functions, *pairs([*values, INF, -INF, NAN])),
        probes(Strict, moderate, *pairs(values)),
        probes(Strict, named(torch, "hypot"), *pairs([1e30, 1e-30, 1])),
        probes(
            Strict, {"bce": functools.partial(F.binary_cross_entropy, reduction="none")}, *pairs([0, 1e-40, 0.3, 1])
        ),
    )


def test_ties_and_products(tmp_path):
    rows = leaf([[2, 0, 3, 4], [0, 1, 0, 2], [5, 5, 1, 1], [0, 0, 0, 0], [1e-30, 1e-30, 1e30, 1]])
    halves = (torch.arange(4) // 2).expand(4, 4)
    functions = {
        "prod": lambda x: x.prod(1),
        "cumprod": lambda x: x.cumprod(1),
        "median": lambda x: x.median(1),
        "chebyshev": lambda x: torch.cdist(x[:4], x[:4] + 1, p=INF),
        "first in a bag": lambda x: F.embedding_bag(torch.tensor([[1, 0, 3], [3, 1, 1]]), x, mode="max"),
        "by frequency": lambda x: F.embedding(torch.tensor([[1, 0, 3], [3, 1, 1]]), x, scale_grad_by_freq=True),
    }
    for how in ("amax", "amin"):
        functions[how] = lambda x, how=how: x[:4].scatter_reduce(1, halves, x[:4], how, include_self=False)
    holes = {
        "median": lambda x: x.median(1),
        "pool": lambda x: F.max_pool1d(x, 3, 1, 1, return_indices=True),
        "adaptive pool": lambda x: F.adaptive_max_pool1d(x, 2, return_indices=True),
        "global pool": lambda x: F.adaptive_max_pool1d(x, 1, return_indices=True),
    }
    check(
        tmp_path,
        probes(Strict, functions, rows),
        probes(Strict, holes, torch.tensor([[1, NAN, NAN, 1], [-INF, -INF, -INF, 2]])),
    )


def test_rows_of_equal_numbers_have_no_spread(tmp_path):
    rows = torch.tensor([0.1, 1000.1, 1e8 / 3, 1e9])[:, None].repeat(1, 37)
    spreads = {"std": lambda x: x.std(1), "var": lambda x: x.var(1)}
    check(
        tmp_path,
        probes(Strict, spreads, leaf(rows)),
        probes(Strict, {"layer norm": lambda x: F.layer_norm(x, (37,))}, rows),
    )


def test_integers_at_the_ends_of_their_range(tmp_path):
    functions = {
        "floor": lambda x: x // 3,
        "remainder": lambda x: x % 7,
        "wrapping power": lambda x: (x**70, (x * 0 + 3) ** x),
        "shifts": lambda x: ((x << 3) >> 1, x >> 70),
        "comparisons": lambda x: (x < 1000, x == -1),
    }
    groups = []
    for kind in (torch.uint8, torch.int8, torch.int32, torch.int64):
        ends = torch.iinfo(kind)
        groups.append(probes(Exact, functions, torch.tensor([ends.min, 0, 1, 6, 70, ends.max], dtype=kind)))
    check(tmp_path, *groups)


def test_resizing_reads_the_elements_that_pytorch_does(tmp_path):
    def resizings(modes, key, values, **more):
        return {
            f"{mode} {key} {value} {more}": functools.partial(F.interpolate, mode=mode, **{key: value}, **more)
            for mode in modes
            for value in values
        }

    class Rounded(Strict):
        atol = 2e-5

    nearest, smooth = ("nearest", "nearest-exact"), ("bilinear", "bicubic")
    # PyTorch has other kernels for small pictures, and for channels-last ones. Some skip an axis that keeps its size.
    small = resizings(nearest + smooth, "scale_factor", [1.2, (1.3, 1.5), 2.2, 0.7])
    small |= resizings(smooth, "scale_factor", [0.7, (1.2, 1.6)], antialias=True)
    small |= resizings(smooth, "size", [(1, 2)], antialias=True, align_corners=True)
    last = {
        label: lambda x, resize=resize: resize(x.permute(0, 3, 1, 2))
        for label, resize in resizings(nearest, "scale_factor", [(70.0, 2.2)]).items()
    }
    lines = resizings(nearest, "scale_factor", [1.05, 2.05]) | resizings(nearest, "size", [41, 46, 47, 74])
    check(
        tmp_path,
        probes(Rounded, small, leaf(torch.rand(1, 2, 3, 4))),
        probes(Rounded, resizings(nearest, "scale_factor", [(70.0, 2.2)]), leaf(torch.rand(1, 1, 2, 4))),
        probes(Rounded, last, leaf(torch.rand(1, 2, 4, 4))),
        probes(Rounded, lines, leaf(torch.rand(1, 1, 14))),
        probes(Rounded, resizings(nearest, "size", [41, 46]), torch.rand(1, 1, 14).double().requires_grad_()),
    )
