"""With an optimiser object, the model's own tensors are the trained ones."""

import copy
import gc
import io
import weakref
from functools import partial

import pytest
import torch
from torch import nn, optim

import lockstep
from tests.python.models import LAYOUTS, Script, assert_close, batches, classify, mlp

SGD = partial(optim.SGD, lr=0.1, momentum=0.5)


def data():
    return batches(5, 8, 3, 6)


def assign(model, _):
    model[0].weight.data = model[0].weight.data * 0.9


def transpose_in_memory(model, _):
    model[0].weight.data = model[0].weight.data.T.contiguous().T * 0.9


def through_numpy(model, _):
    model[2].bias.detach().numpy()[-1] = 0.5


WRITES = {
    "data": lambda model, _: [p.data.clamp_(-0.2, 0.2) for p in model.parameters()],
    "load_state_dict": lambda model, _: model.load_state_dict({k: x * 0.9 for k, x in model.state_dict().items()}),
    "init": lambda model, _: nn.init.constant_(model[2].bias, 0.1),
    "assign": assign,
    "another layout": transpose_in_memory,
    "numpy": through_numpy,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("write", WRITES)
def test_a_write_reaches_every_device(write, layout):
    Script(data()[0], optimizer=SGD, **LAYOUTS[layout]).train(data(), WRITES[write])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_that_the_user_keeps_stay_live(layout):
    script = Script(data()[0], optimizer=SGD, **LAYOUTS[layout])
    kept = {id(model): model[0].weight.data[1] for model in script.models}
    script.train(data(), lambda model, _: kept[id(model)].mul_(0.5))
    script.trainer.step(batch := data()[0]), script.eager_step(batch)
    assert_close(*kept.values())


def test_the_plan_works_on_the_models_memory():
    model = mlp()
    before = [p.data_ptr() for p in model.parameters()]
    trainer = lockstep.compile(model, data()[0], optimizer=SGD(model.parameters()), loss=classify)
    raw = model[0].weight.detach().numpy()
    first = raw.copy()
    trainer.step(data()[0])
    assert [p.data_ptr() for p in model.parameters()] == before and (raw != first).all()
    assert all(type(p) is nn.Parameter for p in model.parameters())


def test_a_constructor_never_gets_old_values():
    script = Script(batch := data()[0], optimizer=SGD, **LAYOUTS["zero3"])
    script.trainer.step(batch), script.eager_step(batch)
    assert torch.asarray(script.model[0].weight, copy=True).isnan().all()
    script.trainer.sync()
    assert_close(nn.Parameter(script.model[0].weight), script.models[1][0].weight)
    script.train(data())


@pytest.mark.parametrize("layout", ["uneven", "zero3"])
@pytest.mark.parametrize("read", ["deepcopy", "pickle", "average", "call"])
def test_a_read_is_never_stale(read, layout):
    script = Script(batch := data()[0], optimizer=SGD, **LAYOUTS[layout])
    script.trainer.step(batch), script.eager_step(batch)
    model = script.model
    if read == "pickle":
        torch.save(model, file := io.BytesIO())
        model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    elif read != "call":
        model = copy.deepcopy(model) if read == "deepcopy" else optim.swa_utils.AveragedModel(model)
    with torch.inference_mode():
        assert_close(model(batch[0]), script.models[1](batch[0]))
    assert all(type(p) is nn.Parameter for p in model.parameters())


@pytest.mark.parametrize("layout", ["uneven", "zero3"])
def test_the_model_outlives_its_trainer(layout):
    script = Script(batch := data()[0], optimizer=SGD, **LAYOUTS[layout])
    script.trainer.step(batch), script.eager_step(batch)
    client = weakref.ref(script.trainer._store.client)
    del script.trainer
    gc.collect(), gc.collect()
    assert client() is None
    script.assert_same_weights()


@pytest.mark.parametrize("layouts", [("one", "one"), ("one", "zero3"), ("uneven", "zero3")])
def test_two_trainers_take_turns_on_one_model(layouts):
    first = Script(data()[0], optimizer=lambda m: SGD(m[0].parameters()), **LAYOUTS[layouts[0]])
    second = copy.copy(first)
    second.optimizers = [SGD(model[2].parameters()) for model in first.models]
    second.trainer = lockstep.compile(
        first.model, data()[0], optimizer=second.optimizers[0], loss=classify, **LAYOUTS[layouts[1]]
    )
    for batch in data():
        for script in first, second:
            assert_close(script.trainer.step(batch), script.eager_step(batch))
    first.assert_same_weights()


def test_a_model_may_change_its_types_and_shapes():
    script = Script(data()[0], optimizer=partial(optim.SGD, lr=0.1)).train(data())
    for model in script.models:
        for p in model[2].parameters():
            p.data = torch.cat([p.data, p.data[:1]])
        model.double()
    script.start = {}
    script.train([(x.double(), y) for x, y in data()])


def test_buffers_and_channels_last():
    def model():
        return nn.Sequential(
            nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4, momentum=None), nn.Flatten(), nn.Linear(16, 3)
        ).to(memory_format=torch.channels_last)

    images = [(torch.randn(len(y), 2, 4, 4), y) for _, y in data()]
    script = Script(images[0], model, SGD, **LAYOUTS["uneven"]).train(images)
    assert script.model[0].weight.is_contiguous(memory_format=torch.channels_last) and len(script.plans) == 1


def test_a_failed_step_changes_neither_model_nor_optimizer():
    script = Script(data()[0], **LAYOUTS["zero3"])
    x, y = data()[0]
    for _ in range(2):
        with pytest.raises(lockstep.Error, match="label"):
            script.trainer.step((x, y + 7))
        script.assert_same_optimizers()
        script.train([(x, y)])


@pytest.mark.parametrize("layout", ["one", "zero3"])
def test_a_checkpoint_may_leave_out_frozen_weights(layout, tmp_path):
    def adapted():
        return nn.Sequential(nn.Linear(4, 2000).requires_grad_(False), nn.AvgPool1d(500), nn.Linear(4, 3))

    def size(path):
        return sum(part.stat().st_size for part in path.iterdir())

    script = Script(data()[0], adapted, SGD, **LAYOUTS[layout]).train(data())
    script.trainer.save(tmp_path / "all"), script.trainer.save(tmp_path / "small", frozen=False)
    assert size(tmp_path / "all") - size(tmp_path / "small") > 0.95 * 4 * 2000 * 5
    resumed = Script(data()[0], adapted, SGD)
    resumed.trainer.load(tmp_path / "small")
    resumed.models[1], resumed.optimizers[1] = script.models[1], script.optimizers[1]
    resumed.train(data())
    resumed.model[0].bias.data[-1] += 1
    with pytest.raises(lockstep.Error, match=r"leaves out the frozen '0\.bias'"):
        resumed.trainer.load(tmp_path / "small")
