"""The comparison of a model with its graph, which every capture makes."""

import time

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lockstep
from tests.python.models import Lambda, Net, Small, assert_close, batches, rows, square


def lying(change):
    liar = Lambda(lambda self, x: change(self, x, torch.compiler.is_exporting()), weight=nn.Parameter(torch.ones(6)))
    liar.register_buffer("seen", torch.zeros(()))
    return Net(nn.Sequential(nn.Tanh(), liar, nn.Dropout()))


@pytest.mark.parametrize(
    ("change", "place"),
    [
        (lambda self, x, lie: x * self.weight * (1.001 if lie else 1), "output of module 'middle.1'"),
        (lambda self, x, lie: x * (self.weight.detach() if lie else self.weight), "'weight' of module 'middle.1'"),
        (lambda self, x, lie: (self.seen.add_(1 + lie), x)[1], "buffer 'seen' of module 'middle.1'"),
        (lambda self, x, lie: x + time.perf_counter() % 1, "output of module 'middle.1'"),
    ],
)
def test_a_difference_is_refused_at_its_place(tmp_path, change, place):
    with pytest.raises(lockstep.ExportError, match=f"step 1 of the self-check, the .*{place}"):
        lockstep.export(lying(change), batches()[0], tmp_path / "model.pt2")
    lockstep.export(lying(change), batches()[0], tmp_path / "model.pt2", self_check=False)


def test_a_stale_copy_of_a_weight_shows_in_the_second_step():
    def body(m, x):
        if m.scale is None:
            m.scale = m.w.detach().norm()
        return square(x * m.w + m.v * m.scale)

    with pytest.raises(lockstep.ExportError, match=r"(?s)step 2 .*changes 'scale'"):
        lockstep.compile(Small(body, scale=lambda m: None), rows()[0])


@pytest.mark.filterwarnings("error:.*self-check was skipped")
def test_rounding_is_no_difference(tmp_path):
    def reordered(self, x, lie):
        return (x * 3 * self.weight / 3 if lie else x * self.weight).relu()

    lockstep.export(lying(reordered), batches()[0], tmp_path / "model.pt2")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fill", [0, 10**9, -1])
def test_the_examples_values_need_no_meaning(tmp_path, fill):
    example = torch.full((5, 4), torch.nan if fill else 0.0), torch.full((5,), fill)
    lockstep.export(Net(), example, tmp_path / "model.pt2")
    with pytest.raises(lockstep.ExportError, match="not the model"):
        lockstep.export(lying(lambda self, x, lie: x.flip(1) if lie else x), example, tmp_path / "model.pt2")


def test_a_model_that_takes_no_batch_is_not_refused(tmp_path):
    model = Small(lambda m, x: F.embedding(x - 10**6, m.w[:, None]).sum())
    with pytest.warns(UserWarning, match="self-check was skipped.*IndexError"):
        lockstep.export(model, torch.arange(4), tmp_path / "model.pt2")


def test_the_verdict_is_remembered(capsys):
    def body(m, x):
        print("traced" if torch.compiler.is_exporting() else "run")
        return square(x * m.w + m.v)

    for self_check, runs in (False, False), (True, True), (True, False):
        lockstep.compile(Small(body), rows()[0], self_check=self_check)
        assert ("run" in capsys.readouterr().out) == runs


def test_without_it_no_cache_is_taken_on_trust():
    model = Small(lambda m, x: square(x * m.w + m.v + vars(m).setdefault("table", torch.ones(3))))
    with pytest.raises(lockstep.ExportError, match=r"changes 'table'.*call the model once before"):
        lockstep.compile(model, rows()[0], self_check=False)
    loss = model(x := rows()[0]).item()
    assert_close(lockstep.compile(model, x, self_check=False).step(x), loss)


def test_it_leaves_the_random_numbers_alone():
    model, data = Net(nn.Dropout()), batches()
    before = torch.get_rng_state()
    lockstep.compile(model, data[0]).step(data[0])
    assert torch.equal(torch.get_rng_state(), before)
