"""A step that breaks what a graph assumed gets another graph over the same state."""

import collections
import dataclasses
import weakref
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn, optim
from torch.nn import functional as F

import lockstep
from tests import harness
from tests.python.models import (
    LAYOUTS,
    Eager,
    Net,
    Script,
    Small,
    assert_close,
    assert_same_training,
    batches,
    classify,
    mlp,
    rows,
    square,
)

ADAM = partial(optim.AdamW, lr=0.01, eps=1e-4, weight_decay=0.3)


def small(body, data, plans, layout="uneven", between=lambda model, optimizer: None, **makers):
    script = Script(data[0], lambda: Small(body, **makers), ADAM, lambda model, x: model(x), **LAYOUTS[layout])
    script.train(data, between).assert_same_optimizers()
    assert len(script.plans) == plans
    return script


def test_a_new_length_frees_its_axis():
    small(
        lambda m, x: square(x * m.w + m.v),
        [torch.randn(n, length, 3) for n, length in [(4, 5), (3, 5), (2, 1), (5, 9), (1, 2)]],
        plans=2,
    )


@pytest.mark.parametrize(
    ("body", "plans"),
    [
        (lambda m, x: (x * m.w + m.v).square().sum() / len(x), 1),
        (lambda m, x: square(x[: int(x.shape[0] * 0.5) + 1] * m.w + m.v) / float(x.shape[0]), 1),
        (lambda m, x: sum(square(x[row] * m.w + m.v) for row in range(x.shape[0])), 3),
        (lambda m, x: square((x * m.w + m.v).repeat(1, int((x[:, 0] > 0).sum()) + 1)), 1),
    ],
    ids=["len", "int and float", "loop", "a size from the data"],
)
def test_sizes_that_python_takes(body, plans):
    small(body, rows(4, 5, 3, 4), plans)
    assert not {"len", "int", "float"} & globals().keys()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("test", [lambda x: x.sum() > 0, lambda x: x.sum().item() > 0], ids=["tensor", "item"])
def test_a_branch_on_a_value_leaves_the_other_sides_parameter_alone(test, layout):
    data = [x.abs() * sign for x, sign in zip(rows(4, 5, 3, 4, 2, 6), [1, 1, -1, 1, -1, -1], strict=True)]

    def body(m, x):
        m.b.add_(1)
        return square(x * m.w if test(x) else x.sin() * m.v)

    script = Script(data[0], lambda: Small(body), ADAM, lambda model, x: model(x), **LAYOUTS[layout])
    script.train(data).assert_same_optimizers()
    assert script.trainer.steps == 6


def test_a_recipes_adam_counts_each_parameters_own_updates(tmp_path):
    recipe = {"optimizer": "adamw", "lr": 0.01, "eps": 1e-4, "weight_decay": 0.3}
    model, data = Net(), batches(5, 8)
    eager = Eager(model, **recipe)
    model.first.requires_grad_(False)
    trainer = lockstep.compile(model, data[0], **recipe)
    for number, trains in enumerate([False, True, False, False, True]):
        for each in model, eager.model:
            each.first.requires_grad_(trains)
        if number == 3:
            trainer.save(tmp_path / "saved")
            trainer = lockstep.compile(model, data[0], **recipe)
            with pytest.warns(UserWarning, match="no use for"):
                trainer.load(tmp_path / "saved")
        assert_same_training(trainer, eager, data)


def test_layer_drop_draws_once_for_each_step():
    def body(m, x):
        return sum(weight.sum() for weight in (m.w, m.v) if torch.rand([]) >= 0.5) + m.last.sum()

    model = Small(body, last=lambda m: nn.Parameter(torch.zeros(())))
    trainer = lockstep.compile(model, rows()[0], optimizer=optim.SGD(model.parameters(), lr=1), **LAYOUTS["uneven"])
    taken = collections.Counter()
    for _ in range(200):
        before = model.w[0].item(), model.v[0].item()
        trainer.step(rows()[0])
        taken[model.w[0].item() != before[0], model.v[0].item() != before[1]] += 1
    assert len(taken) == 4 and min(taken.values()) > 30 and model.last.item() == -200


def test_the_models_own_check_of_its_batch_raises():
    def body(m, x):
        return -torch.distributions.Normal(m.w, x + m.v.abs() * 0).log_prob(x).mean()

    script = small(body, [x.abs() + 1 for x in rows()], plans=1)
    with pytest.raises(
        lockstep.Error, match=r"(?s)branch on a tensor's value at .*test_guards.py.*Expected parameter scale"
    ):
        script.trainer.step(-torch.ones(2, 3))
    script.train([torch.ones(2, 3)])


def test_the_command_names_the_line_of_a_branch(tmp_path):
    model = Small(lambda m, x: square(x * m.w if x.sum() > 0 else x * m.v))
    lockstep.export(model, torch.ones(2, 3), tmp_path / "model.pt2")
    harness.lockstep("compile", tmp_path / "model.pt2", "-o", tmp_path / "plan")
    save_file({"x": torch.tensor([[1.0] * 3, [-1.0] * 3])}, tmp_path / "data.safetensors")
    said = harness.refusal(
        "run", tmp_path / "plan", "--data", tmp_path / "data.safetensors", "--batch-size", 1, "--out", tmp_path / "out"
    )
    assert "models.py:" in said and "another side of a branch on a tensor's value" in said and "after step 1" in said


@pytest.mark.parametrize(
    ("use", "plans"),
    [
        (lambda m, x: x / m.knob, 2),
        (lambda m, x: x * min(1.0, m.knob) if m.knob > 0.25 else x, 4),
        (lambda m, x: F.layer_norm(x, (3,), eps=m.knob), 6),
    ],
    ids=["arithmetic", "branch", "where an op needs a constant"],
)
def test_a_number_that_changes_becomes_an_input(use, plans):
    def anneal(model, _):
        model.knob *= 0.5

    small(lambda m, x: square(use(m, x * m.w) + m.v), rows(*[4] * 6), plans, between=anneal, knob=lambda m: 2.0)


def test_a_changing_rate_of_dropout():
    model = nn.Sequential(nn.Linear(4, 1), nn.Dropout(0.1))
    trainer = lockstep.compile(
        model,
        x := torch.ones(4000, 4),
        loss=lambda m, x: {"loss": (y := m(x)).mean(), "dropped": (y == 0).float().mean()},
        lr=0,
    )
    plans = set()
    for model[1].p in 0.2, 0.5, 0.8:
        assert trainer.step(x) == pytest.approx(model[0](x[0]).item(), rel=0.15)
        assert trainer.metrics["dropped"] == pytest.approx(model[1].p, abs=0.03)
        plans.add(trainer.plan)
    assert len(plans) == 1


@pytest.mark.parametrize("live", [False, True], ids=["recipe", "live"])
def test_counters_that_forward_advances(live, tmp_path):
    def body(m, x):
        m.calls += 1
        m.stats["heat"] *= 0.8
        return square(x * m.w * m.stats["heat"] + m.v / m.calls) * (2 if m.calls % 3 == 0 else 1)

    def made():
        model = Small(body, calls=lambda m: 0, stats=lambda m: {"heat": 1})
        options = {"optimizer": optim.SGD(model.parameters(), lr=0.1)} if live else {"lr": 0.1}
        return model, lockstep.compile(model, rows()[0], **options)

    model, trainer = made()
    eager = Eager(model, lr=0.1)
    for number, x in enumerate(rows(*[4] * 6)):
        if number == 4:
            trainer.save(tmp_path / "saved")
            model, trainer = made()
            trainer.load(tmp_path / "saved")
        assert_close(trainer.step(x), eager.step((x,)))
    assert (model.calls, model.stats) == ((6, eager.model.stats) if live else (0, {"heat": 1}))


def test_a_tensor_that_is_replaced_at_each_step_is_traced_twice_at_most(monkeypatch):
    def renew(model, _):
        model.mask = model.mask.flip(0) * 1.1

    traces, export = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *args, **kwargs: traces.append(0) or export(*args, **kwargs))
    small(
        lambda m, x: square(x * m.w * m.mask + m.v), rows(*[4] * 6), 2, between=renew, mask=lambda m: torch.arange(3.0)
    )
    assert len(traces) == 2


def test_a_trainer_that_keeps_compiling_says_why():
    model = Small(lambda m, x: square(x * m.w + m.v) * len(m.name), name=lambda m: "")
    trainer = lockstep.compile(model, x := rows()[0], self_check=False)
    with pytest.warns(UserWarning, match="has 8 graphs, the last because 'name' was 'aaaaaa' and is now 'aaaaaaa'"):
        for _ in range(7):
            model.name += "a"
            trainer.step(x)


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: torch.Tensor
    y: torch.Tensor
    files: list[str]


class Store:
    def __init__(self, parent, **fields):
        self._parent, self._mapping = weakref.ref(parent), fields


class GraphBatch:
    """Made as a graph library's is."""

    def __init__(self, **fields):
        self.__dict__["_store"] = Store(self, **fields)

    def __getattr__(self, name):
        return (
            self._store._parent().__dict__["_store"]._mapping[name]
            if name in ("x", "y", "files")
            else object.__getattribute__(self, name)
        )


@pytest.mark.parametrize("form", [Record, GraphBatch, lambda **fields: transformers.BatchEncoding(fields)])
def test_the_loss_gets_the_batch_as_it_is(form):
    data = [form(x=x, y=y, files=[f"{value}.png" for value in x[:, 0].tolist()]) for x, y in batches(5, 8, 3, 4)]

    def loss(model, batch):
        assert type(batch) is type(data[0])
        return classify(model, (batch.x, batch.y))

    assert len(Script(data[0], loss=loss, **LAYOUTS["uneven"]).train(data).trainer._graphs._graphs) == 2


def test_a_text_that_the_loss_reads_selects_a_plan():
    data = [(x, y, task) for (x, y), task in zip(batches(5, 8, 3, 4), ["sum", "mean", "sum", "mean"], strict=True)]
    script = Script(data[0], loss=lambda m, batch: F.cross_entropy(m(batch[0]), batch[1], reduction=batch[2])).train(
        data
    )
    assert len(script.plans) == 2


def test_inputs_that_share_no_batch_axis():
    def loss(model, batch):
        sent = model[0](batch["x"])
        nodes = sent.index_add(0, batch["edges"][1], sent[batch["edges"][0]]).tanh()
        pooled = nodes.new_zeros(int(batch["graph"].max()) + 1, 6).index_add(0, batch["graph"], nodes)
        return F.cross_entropy(model[2](pooled), batch["y"])

    data = [
        {
            "x": torch.randn(n, 4),
            "edges": torch.randint(n, (2, e)),
            "graph": (torch.arange(n) * g) // n,
            "y": torch.randint(3, (g,)),
        }
        for n, e, g in [(12, 30, 3), (7, 9, 4), (20, 41, 5), (9, 17, 2)]
    ]
    script = Script(data[0], loss=loss, **LAYOUTS["uneven"]).train(data)
    assert len(script.plans) == 2
    with pytest.raises(lockstep.Error, match="collate them into one batch"):
        script.trainer.step(*data[:2])


def test_hooks_on_tensors():
    def body(m, x):
        hidden = (x * m.w).tanh()
        early = square(hidden)
        hidden.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01) * m.b)
        return early + square(hidden * m.v)

    small(body, rows(), plans=1, hooked=lambda m: (m.v.register_hook(lambda gradient: gradient.flip(0)), m)[1])


def test_autocast_around_a_step():
    script = Script(
        batch := (torch.full((2, 4), 1001.0), None),
        lambda: nn.Linear(4, 1),
        partial(optim.SGD, lr=0),
        lambda m, batch: m(batch[0]).float().mean(),
    )
    with torch.autocast("cpu", torch.bfloat16):
        rounded = script.trainer.step(batch)
        assert rounded == pytest.approx(script.eager_step(batch), rel=2**-7)
    assert rounded == torch.tensor(rounded).bfloat16().item() != script.trainer.step(batch)


def test_spec_augment_names_its_setting(capfd):
    config = transformers.WhisperConfig(
        d_model=12, encoder_layers=1, decoder_layers=1, max_source_positions=10, num_mel_bins=8, apply_spec_augment=True
    )
    batch = {"input_features": torch.randn(2, 8, 20), "labels": torch.ones(2, 3, dtype=torch.long)}
    with pytest.raises(lockstep.ExportError, match=r"model\.config\.apply_spec_augment = False"):
        lockstep.compile(transformers.WhisperForConditionalGeneration(config), batch)
    assert "def forward" not in capfd.readouterr().err


@pytest.mark.filterwarnings("error::UserWarning")
def test_pytorchs_tracer_says_nothing(capfd):
    lstm = nn.LSTM(3, 2, batch_first=True)
    lockstep.compile(lstm, torch.ones(2, 4, 3), loss=lambda m, x: square(m(x)[0]))
    with pytest.raises(lockstep.ExportError, match=r"test_guards.py:\d+: ") as caught:
        lockstep.compile(
            mlp(), torch.ones(2, 4), loss=lambda m, x: square(F.layer_norm(m(x), (3,), eps=x.sum().item()))
        )
    assert "issue" not in str(caught.value) and capfd.readouterr().err == ""


def test_a_model_in_torch_compile_and_a_batch_of_arrays():
    data = [(x.numpy(), y.numpy()) for x, y in batches(5, 8, 3)]
    Script(
        data[0],
        lambda: torch.compile(mlp(), backend="eager"),
        loss=lambda model, batch: classify(model, [torch.from_numpy(x) for x in batch]),
    ).train(data)


def test_a_loss_that_keeps_running_counts():
    counts, data = {"rows": 0, "zeros": 0}, batches(5, 8, 3)

    def loss(model, batch):
        counts["rows"] += len(batch[1])
        counts["zeros"] += (batch[1] == 0).sum().item()
        return classify(model, batch)

    model = mlp()
    trainer = lockstep.compile(model, data[0], optimizer=ADAM(model.parameters()), loss=loss, **LAYOUTS["uneven"])
    for batch in data:
        trainer.step(batch)
    assert counts == {"rows": 16, "zeros": sum((y == 0).sum().item() for _, y in data)}
