import copy

import pytest
import torch
import transformers
from torch import nn

import lockstep
from tests.python.models import Lambda, Net, assert_close, batches


def test_a_sound_model_agrees():
    model = Net(nn.Sequential(nn.BatchNorm1d(6), nn.ReLU(inplace=True), nn.Dropout()))
    before = copy.deepcopy(model.state_dict())
    found = lockstep.verify(model, batches(), devices="cpu:0,cpu:1", optimizer="adamw", zero=2, recompute="middle")
    assert found and found.steps == 3 and 0 < found.error < 1e-3 and "agrees" in str(found)
    assert_close(model.state_dict(), before)


def test_a_transformer_with_dropout_and_checkpoints_agrees():
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=16, n_layer=1, n_head=2, n_positions=16, use_cache=False, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    model.gradient_checkpointing_enable()
    data = [dict.fromkeys(["input_ids", "labels"], torch.randint(50, shape)) for shape in [(3, 7), (2, 4)]]
    found = lockstep.verify(model, data, dynamic={"input_ids": 1, "labels": 1})
    assert found, str(found)


def lying(change):
    """A module that is exported as something else, between two honest ones."""
    liar = Lambda(lambda self, x: change(self, x, torch.compiler.is_exporting()), weight=nn.Parameter(torch.ones(6)))
    liar.register_buffer("seen", torch.zeros(()))
    return Net(nn.Sequential(nn.Tanh(), liar, nn.Linear(6, 6)))


@pytest.mark.parametrize(
    ("change", "what"),
    [
        (lambda self, x, lie: x.flip(1) if lie else x, "output"),
        (lambda self, x, lie: x.detach() * 0.5 + x * 0.5 if lie else x, "input's gradient"),
        (lambda self, x, lie: x * (self.weight.detach() if lie else self.weight), "gradient of 'weight'"),
        (lambda self, x, lie: (self.seen.add_(1 + lie), x)[1], "buffer 'seen'"),
    ],
)
def test_the_first_module_that_differs_is_named(change, what):
    found = lockstep.verify(lying(change), batches(), devices="cpu:0,cpu:1")
    assert not found and (found.steps, found.module, found.what) == (1, "middle.1", what)
    assert "module 'middle.1'" in str(found)


def test_a_difference_between_layouts_is_found():
    found = lockstep.verify(Net(nn.BatchNorm1d(6)), batches(8), devices="cpu:0,cpu:1", local_statistics=True)
    assert (found.module, found.what) == ("middle", "output")


def test_other_noise_is_refused():
    with pytest.raises(lockstep.Error, match=r"random numbers .* 'middle'"):
        lockstep.verify(Net(Lambda(lambda self, x: x + torch.randn_like(x))), batches())
