"""The gradient of every differentiable primitive against PyTorch's, with ties and kinks."""

import json
import os
import re
import subprocess
from pathlib import Path

import torch
import torch.nn.functional as F

from tests.ops.compare import Sample, assert_all_pass
from tests.ops.table import SOURCES


def leaf(values):
    return torch.as_tensor(values, dtype=torch.float32).clone().requires_grad_()


def randn(*shape):
    return leaf(torch.randn(shape))


def each(*functions):
    return lambda *args: [function(*args) for function in functions]


def samples():
    kinks = leaf([-2.5, -1.0, -0.5, 0.0, 0.0, 0.5, 1.0, 2.5])
    ties = leaf([-2.5, 1.0, -0.5, 0.0, 3.0, 0.5, -1.0, 2.0])
    nonzero = leaf([0.7, -0.3, 2.0, -1.5, 3.0, 0.4, -0.8, 1.1])
    small, positive = leaf(torch.linspace(-0.9, 0.9, 7)), leaf(torch.linspace(1.1, 4, 7))
    rows = leaf([[1, 3, 3, 2], [0, 2, 5, 5], [0, 4, 0, 4], [2, 2, 2, 2]])
    index = torch.tensor([[0, 0, 3, 1], [2, 2, 2, 0], [3, 1, 0, 2], [1, 1, 3, 3]])
    mask = torch.tensor([True, False, True, True])

    for name in ("neg", "abs", "relu", "sigmoid", "exp", "expm1", "sin", "cos", "tanh", "asinh", "erf", "erfc"):
        yield name, getattr(torch, name), kinks
    yield "rounding", each(torch.floor, torch.ceil, torch.round, torch.trunc), kinks
    for name in ("tan", "asin", "acos", "log1p"):
        yield name, getattr(torch, name), small
    for name in ("rsqrt", "sqrt", "log", "acosh"):
        yield name, getattr(torch, name), positive
    for name in ("add", "sub", "mul", "maximum", "minimum", "atan2", "copysign"):
        yield name, getattr(torch, name), kinks, ties
    for name in ("div", "fmod", "remainder"):
        yield name, getattr(torch, name), kinks, nonzero
    yield "pow", torch.pow, leaf([0, 0, 0, 2, 1.5, 3]), leaf([0, 1, 2.5, 0, -1.5, 2])
    yield "cast", lambda x: x.double() * 2, kinks
    yield "select", lambda a, b: torch.where(a > b, a, b), kinks, ties
    yield "clamp", lambda x: x.clamp(-1, 0.5), kinks
    yield "bounds", each(F.hardtanh, F.leaky_relu, F.elu, F.hardshrink, F.softshrink, F.logsigmoid), kinks
    yield "hard", each(F.relu6, F.hardsigmoid, F.hardswish), leaf([-4, -3, 0, 1, 3, 6, 7])
    yield "overflow", each(F.softplus, F.elu, F.mish, F.logsigmoid), leaf([-200, 200])

    yield "transpose", lambda x: x.permute(2, 0, 1), randn(2, 3, 4)
    yield "reshape", lambda x: x.T.reshape(2, 6), randn(3, 4)
    yield "broadcast", lambda x, y: x.expand(2, 3, 4) + y, randn(3, 1), randn(1, 1, 4)
    yield "slice", lambda x: (x[1:, ::2], x.flip(1)), randn(3, 5)
    yield "windows", lambda x: x.unfold(1, 3, 2), randn(2, 8)
    yield "detach", lambda x: x * x.detach(), kinks
    yield "copy", lambda x: x.T.contiguous(), randn(3, 4)
    yield "pad", lambda x, y: (F.pad(x, (1, 2), value=3), torch.cat([x, y])), randn(2, 3), randn(1, 3)
    yield "fold", lambda x: F.fold(x, (4, 5), 2, dilation=(1, 2), padding=1, stride=(2, 1)), randn(1, 8, 15)

    yield "sum", lambda x: x.sum(0), rows
    yield "product with zeros", lambda x: x.prod(1), rows
    yield "shared extremes", lambda x: (x.amax(1), x.amin(1), x.max()), rows
    yield "first extreme", lambda x: (x.max(1), x.min(1), F.max_pool2d(x[None], 2)), rows
    yield "norm at 0", lambda x: (x.norm(dim=1), x.norm(3, dim=1), x.std(1)), leaf([[0, 0], [3, 4]])
    for name in ("cumsum", "cumprod", "cummax", "cummin"):
        yield name, lambda x, name=name: getattr(torch, name)(x, 1), rows

    yield "gather", lambda x, i: (x.gather(1, i), x.gather(1, i[:, :1]), x[i[0]]), rows, index
    yield "padding row", lambda w, i: F.embedding(i, w, padding_idx=2), rows, index
    yield "scatter", lambda x, i, y: x.scatter(1, i, y), rows, index[2:3], randn(1, 4)
    for how in ("sum", "prod", "amax", "amin", "mean"):
        yield "scatter " + how, lambda x, i, y, how=how: x.scatter_reduce(1, i, y, how), rows, index, leaf(rows.T.data)
    yield "compress", lambda x, m: x[m], rows, mask
    yield "spread", lambda x, y, m: x.index_put((m,), y[m]), rows, randn(4, 4), mask

    yield "matmul", lambda a, b, c: (a @ b, a @ c.T), randn(2, 3, 4), randn(2, 4, 5), randn(6, 4)
    yield "convolution", lambda x, w: F.conv2d(x, w, None, 2, 1, 1, 2), randn(2, 4, 5, 6), randn(6, 2, 3, 2)
    yield "its transpose", lambda x, w: F.conv_transpose1d(x, w, None, 2, 1, 1), randn(2, 3, 5), randn(3, 2, 3)
    # Bounds that fall between vectors of any width, and just beside.
    for name, widths in {"joined": (32, 64, 32), "joined unevenly": (31, 33, 1, 32, 31)}.items():
        yield name, lambda x, y, w=widths: torch.cat(x.split(w, 1)[::-1], 1) + y, randn(3, 128), randn(128)
    yield "groups", lambda x: (x - x.amax((0, 2), keepdim=True)) * x.mean((0, 2), keepdim=True), randn(40, 3, 5)
    yield "transposed table", lambda x, t: x * t.T[1:] + t.flip(0).T[:4], randn(9, 4, 6), randn(6, 5)
    yield "sequence by channel", lambda x, w: F.conv1d(x, w, padding=7, groups=5), randn(2, 5, 29), randn(5, 1, 15)
    yield "strided sequence", lambda x, w: F.conv1d(x, w, stride=2, padding=1), randn(2, 3, 11), randn(32, 3, 4)
    yield "long rows", lambda x: x.log_softmax(1), randn(3, 1030)
    yield "softmax", lambda x: (x.softmax(0), x.log_softmax(1)), rows
    hidden = torch.tensor([[True, False, True], [False, False, False]])
    yield "masked", F.scaled_dot_product_attention, randn(1, 2, 4), randn(1, 3, 4), randn(1, 3, 4), hidden
    yield "normalize", lambda x: (F.layer_norm(x, (4,)), F.batch_norm(x, None, None, training=True)), randn(5, 4)

    # test_complex.py and test_linalg.py have more of these.
    yield "fft", lambda x: torch.fft.irfft(torch.fft.fft(x)), randn(2, 5)
    linalg, matrix = torch.linalg, leaf([[2, 0.5], [0.5, 1]])
    yield "factors", each(linalg.cholesky, linalg.lu, linalg.qr, linalg.eigvalsh, linalg.svdvals), matrix
    yield "solvers", each(linalg.inv, linalg.pinv, lambda a: linalg.solve_triangular(a, a.T, upper=True)), matrix

    yield "fake quantise", lambda x: torch.fake_quantize_per_tensor_affine(x, 0.3, 1, -4, 3), kinks
    learn_tensor = torch._fake_quantize_learnable_per_tensor_affine
    learn_channel = torch._fake_quantize_learnable_per_channel_affine
    yield "learned step", lambda x, s, z: learn_tensor(x, s, z, -4, 3, 0.5), nonzero, leaf([0.3]), leaf([1.2])
    yield (
        "learned steps",
        lambda x, s, z: learn_channel(x, s, z, 0, -4, 3, 0.5),
        randn(2, 9),
        leaf([0.3, 0.1]),
        leaf([1.2, -1]),
    )


def differentiable_primitives():
    """From the ops' definitions, so that a new primitive fails this test until it has a sample."""
    tools = Path(os.environ.get("LOCKSTEP_CPP_ENV") or subprocess.getoutput("tools/environment cpp"))
    names = set()
    for family in (SOURCES / "ops").glob("*.td"):
        command = [tools / "bin/llvm-tblgen", "--dump-json", f"-I{SOURCES}", f"-I{tools}/include", family]
        records = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        for op in map(records.get, records["!instanceof"]["Op"]):
            interfaces = [records[trait["def"]].get("cppInterfaceName") for trait in op["traits"]]
            gradients = re.findall(r"if \(operand == \d\) return (.*);", op["definitions"])
            if {"Differentiable", "JointlyDifferentiable"} & set(interfaces) and set(gradients) != {"{}"}:
                names.add(op["opName"])
    return names


def test_every_differentiable_primitive(tmp_path):
    dumps = tmp_path / "dumps"
    assert_all_pass([Sample(label, f, tuple(args)) for label, f, *args in samples()], tmp_path, "--dump-ir", dumps)
    used = set(re.findall(r"= ls\.(\w+)", min(dumps.glob("*.mlir")).read_text()))
    primitives = differentiable_primitives()
    assert {"matmul", "exp"} <= primitives and "equal" not in primitives
    # Patterns make the first set, and PyTorch's grouped product takes no float64. tests/end_to_end and tests/cuda
    # cover those, and tests/python covers the package's own.
    patterned = {"fused_attention", "gelu", "gelu_gradient", "erf_gelu", "erf_gelu_gradient"}
    elsewhere = patterned | {"grouped_matmul", "custom_gradient", "watch"}
    assert primitives - used == elsewhere
