"""Ops whose import works with symbolic sizes, trained at sizes other than the example's, on uneven splits."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.harness import Exported

SPLITS = ((1,), (0, 1, 2))


class Each(nn.Module):
    """Each function gets the input times a parameter of its own, whose update shows that function's gradient."""

    def __init__(self, functions, shape):
        super().__init__()
        self.functions = functions
        self.scales = nn.ParameterDict({name: torch.rand(shape) + 0.5 for name in functions})

    def forward(self, x):
        loss = 0
        for name, function in self.functions.items():
            y = function(x * self.scales[name])
            place = torch.arange(y.shape[-1]).to(y.dtype)
            loss = loss + (y + place).sin().sum() / x.numel()
        return loss


def written(x):
    x[:, 1:, ::2] = x[:, :-1, ::2] * 2
    x[x > 1] = 0.5
    x[x < -1] *= 3
    return x


SEQUENCES = {
    "shift": lambda x: x[:, 1:] * x[:, :-1],
    "ends": lambda x: x[:, -1] + x[:, 0] + x[:, -3:].sum(1) + x[:, 2::3].sum(1),
    "roll": lambda x: x.roll(2, 1).cumsum(1),
    "pad_to_multiple": lambda x: F.pad(x, (0, 0, 0, -x.shape[1] % 4), value=2).cumsum(1),
    "heads": lambda x: torch.einsum("bthd,bshd->bhts", *[x.unflatten(2, (2, 2))] * 2),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "scaled": lambda x: x * x.shape[1] ** -0.5 + x.shape[1] / 3,
    "by_row": lambda x: x[torch.arange(x.shape[0]), x[..., 0].argmax(1)],
    "ordered": lambda x: x.sort(1).values.cumsum(1),
    "statistics": lambda x: x.var(1, correction=0) + x.logsumexp(1) + x.topk(2, 2).values.mean((1, 2))[:, None],
    "masked": lambda x: x[x[..., 0] > 0],
    "written": written,
    "repeated": lambda x: x.repeat_interleave(2, 1).cumsum(1) + x.repeat(1, 2, 1),
}

IMAGES = {
    "max": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "average": lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "whole": lambda x: F.adaptive_avg_pool2d(x, 1) + F.adaptive_max_pool2d(x, 1),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (3, 2)) + F.adaptive_max_pool2d(x, (3, 2)),
    "doubled": lambda x: F.interpolate(x, scale_factor=2),
    "halved": lambda x: F.interpolate(x, scale_factor=0.5, mode="bilinear"),
    "fixed": lambda x: F.interpolate(x, (5, 4), mode="bicubic", align_corners=True),
    "reflected": lambda x: F.pad(x, (2, 1, 1, 0), mode="reflect"),
    "patches": lambda x: F.unfold(x, 2, stride=2),
    "normalised": lambda x: F.group_norm(x, 2) + F.instance_norm(x),
    "shuffled": lambda x: F.pixel_shuffle(x, 2),
}


def test_sequences(tmp_path):
    batches = [{"x": torch.randn(n, t, 4)} for n, t in ((3, 9), (1, 4), (4, 14))]
    Exported(tmp_path, Each(SEQUENCES, 4), batches[0], {"x": (0, 1)}).check_training(batches, SPLITS)


def test_images(tmp_path):
    # Export fixes whether the height and the width are even.
    batches = [{"x": torch.randn(n, 4, h, w)} for n, h, w in ((3, 9, 14), (1, 5, 4), (4, 13, 6))]
    Exported(tmp_path, Each(IMAGES, (4, 1, 1)), batches[0], {"x": (0, 2, 3)}).check_training(batches, SPLITS)


def test_picking_one_element_a_row_moves_no_rows(tmp_path):
    exported = Exported(tmp_path, Each({"by_row": SEQUENCES["by_row"]}, 4), {"x": torch.randn(3, 5, 4)})
    exported.compile(dump_ir=tmp_path / "dumps")
    text = "".join(dump.read_text() for dump in (tmp_path / "dumps").glob("*.mlir"))
    assert "all_reduce" in text and "all_gather" not in text


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        results = self.layer(x if getattr(self.layer, "batch_first", True) else x.transpose(0, 1))
        return sum(y.sin().mean() for y in torch.utils._pytree.tree_leaves(results))


@pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:The tensor attributes")
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True, proj_size=3), (3, 4)),
        (lambda: nn.GRU(4, 5), (3, 4)),
        (lambda: nn.RNN(4, 5, bias=False, nonlinearity="relu"), (3, 4)),
        (lambda: nn.LSTMCell(4, 5), (4,)),
    ],
)
def test_recurrent_layers(tmp_path, make, shape):
    batches = [{"x": torch.randn(n, *shape)} for n in (3, 1, 4)]
    Exported(tmp_path, Recurrent(make()), batches[0]).check_training(batches, SPLITS)
