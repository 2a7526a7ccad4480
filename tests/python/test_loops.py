"""What training loops do beside a plain step: accumulate, log, carry outputs and average."""

import copy
import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn, optim
from torch.nn import functional as F

import lockstep
from tests import harness
from tests.python.models import LAYOUTS, Net, Script, assert_close, batches, classify, normalised

ADAM = partial(optim.Adam, lr=0.01, eps=1e-4)


def sequences():
    made = [(torch.randn(n, length, 4), torch.randint(3, (n, length))) for n, length in [(3, 5), (1, 9), (4, 2)]]
    return [(x, torch.where(torch.rand(y.shape) < 0.3, -100, y)) for x, y in made]


def token_mean(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def padded(parts):
    longest = max(x.shape[1] for x, _ in parts)
    return (
        torch.cat([F.pad(x, (0, 0, 0, longest - x.shape[1])) for x, _ in parts]),
        torch.cat([F.pad(y, (0, longest - y.shape[1]), value=-100) for _, y in parts]),
    )


@pytest.mark.parametrize("options", [*LAYOUTS.values(), {"devices": "cpu:0,cpu:1", "zero": 2, "micro_batch": 1}])
def test_several_batches_train_as_their_union(options):
    parts = sequences()
    script = Script(parts[0], optimizer=ADAM, loss=token_mean, **options)
    for some in parts, parts[:1], parts[1:]:
        assert_close(script.trainer.step(*some), script.eager_step(padded(some)))
    with pytest.raises(lockstep.Error, match="label"):
        script.trainer.step(parts[0], (parts[1][0], parts[1][1].abs() + 3))
    assert_close(script.trainer.step(*parts), script.eager_step(padded(parts)))
    script.assert_same_weights()
    assert script.trainer.steps == 4


def test_a_plain_mean_weighs_each_element_alike():
    parts = [x for x, _ in sequences()]
    script = Script(parts[0], optimizer=ADAM, loss=lambda m, x: m(x).square().mean().sqrt() + m[0].weight.abs().sum())
    assert_close(script.trainer.step(*parts), script.eager_step(torch.cat([x.flatten(0, 1) for x in parts])))
    script.assert_same_weights()


def test_dropout_is_the_unions():
    parts, model = batches(3, 5), Net(nn.Dropout())
    whole = tuple(torch.cat(tensors) for tensors in zip(*parts, strict=True))
    assert_close(*(lockstep.compile(model, whole, seed=1).step(*some) for some in (parts, [whole])))


def test_batch_norm_sees_all_the_rows():
    def model():
        return nn.Sequential(*[layer for _ in range(2) for layer in (nn.Linear(4, 4), nn.Tanh(), nn.BatchNorm1d(4))])

    parts = batches(3, 1, 5)
    script = Script(parts[0], model, ADAM)
    with pytest.warns(UserWarning, match="concatenates its batches"):
        loss = script.trainer.step(*parts)
    assert_close(loss, script.eager_step([torch.cat(x) for x in zip(*parts, strict=True)]))
    script.assert_same_weights()


def test_rows_of_other_lengths_that_must_meet_are_refused():
    parts = [x for x, _ in sequences()]
    script = Script(parts[0], loss=lambda m, x: ((h := m(x).mean(1)) @ h.T).logsumexp(1).mean())
    with pytest.raises(lockstep.Error, match=r"(?s)test_loops.py:\d+: .*needs all their rows at once"):
        script.trainer.step(*parts)


@pytest.mark.parametrize("layout", ["one", "zero3"])
def test_the_norm_is_that_before_clipping(layout):
    script = Script(batch := batches()[0], optimizer=ADAM, clip_norm=0.01, **LAYOUTS[layout])
    loss = script.trainer.step(batch)
    classify(script.models[1], batch).backward()
    norm = nn.utils.clip_grad_norm_(script.models[1].parameters(), 0.01)
    assert_close(script.trainer.metrics, {"loss": loss, "grad_norm": norm.item(), "lr": 0.01})


@pytest.mark.parametrize("layout", ["one", "uneven"])
def test_a_step_returns_its_hidden_state(layout):
    def loss(model, batch):
        out, hidden = model(batch["x"], batch["hidden"])
        return {"out": out, "hidden": hidden, "loss": out.square().mean()}

    batch = {"x": torch.randn(4, 5, 3), "hidden": torch.zeros(1, 4, 2)}
    script = Script(batch, lambda: nn.GRU(3, 2, batch_first=True), ADAM, loss, outputs=["hidden"], **LAYOUTS[layout])
    for _ in range(3):
        wanted = loss(script.models[1], batch)["hidden"].detach()
        script.train([batch])
        assert script.trainer.outputs.keys() == {"hidden", "loss"}
        batch = {"x": torch.randn(4, 5, 3), "hidden": script.trainer.outputs["hidden"]}
        assert_close(batch["hidden"], wanted)
    with pytest.raises(lockstep.Error, match=r"outputs names logits, but .* has the entries out, hidden, loss"):
        Script(batch, lambda: nn.GRU(3, 2, batch_first=True), ADAM, loss, outputs="logits")


@pytest.mark.parametrize("layout", ["one", "zero3"])
def test_the_average_covers_buffers_and_layers_that_freeze(layout, tmp_path):
    data = batches(5, 8, 3, 4)
    script = Script(data[0], normalised, ADAM, lambda m, batch: m(*batch), ema=0.8, **LAYOUTS[layout])
    average = copy.deepcopy(script.models[1]).eval()
    assert_close(script.trainer.state_dict(ema=True), script.start)
    for number, batch in enumerate(data):
        for model in script.models:
            model.first.requires_grad_(number == 1), model.last.requires_grad_(number != 2)
        script.train([batch])
        for kept, now in zip(average.state_dict().values(), script.models[1].state_dict().values(), strict=True):
            kept.lerp_(now, 0.2) if kept.is_floating_point() else kept.copy_(now)
        assert_close(script.trainer.evaluate(batch, ema=True), average(*batch))
    script.trainer.save(tmp_path / "saved")
    resumed = Script(data[0], normalised, ADAM, lambda m, batch: m(*batch), ema=0.8)
    resumed.trainer.load(tmp_path / "saved")
    assert_close(resumed.trainer.state_dict(ema=True), dict(average.state_dict()))


def test_the_command_logs_and_averages(tmp_path):
    model, ((x, y),) = Net(), batches(6)
    lockstep.export(model, (x, y), tmp_path / "model.pt2")
    save_file({"x": x, "y": y}, tmp_path / "data.safetensors")
    harness.lockstep(
        "compile",
        tmp_path / "model.pt2",
        "-o",
        tmp_path / "plan",
        "--lr",
        0.1,
        "--warmup-steps",
        2,
        "--ema",
        0.8,
        "--zero",
        1,
    )
    run = (
        "run",
        tmp_path / "plan",
        "--data",
        tmp_path / "data.safetensors",
        "--batch-size",
        6,
        "--out",
        tmp_path / "out",
        "--devices",
        "cpu:0,cpu:1",
    )
    harness.lockstep(*run), harness.lockstep(*run, "--resume", "--epochs", 2)
    average, optimizer = copy.deepcopy(model.state_dict()), optim.SGD(model.parameters())
    for line, rate in zip((tmp_path / "out/metrics.jsonl").read_text().splitlines(), [0.05, 0.1], strict=True):
        optimizer.zero_grad()
        model(x, y)["loss"].backward()
        norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])
        assert_close([json.loads(line)[key] for key in ("lr", "grad_norm")], [rate, norm.item()])
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        average = {name: average[name].lerp(now, 0.2) for name, now in model.state_dict().items()}
    assert_close(load_file(tmp_path / "out/ema.safetensors"), average)
