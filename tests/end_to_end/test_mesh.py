"""A model that is divided along the tensor and context axes, or into stages, trains as it does on one device."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from tests.end_to_end.reports import bits, line_of
from tests.end_to_end.stack import Stack, assert_as_near_as_autocast, autocast, text
from tests.end_to_end.wrappers import SEQUENCE_AXES, sentences
from tests.harness import Exported, assert_same_updates, assert_trained_alike, flags, lockstep, train

ADAMW = {"optimizer": "adamw", "lr": 0.003, "eps": 1e-4, "clip_norm": 0.5}


def on(mesh, split=(1,)):
    """The options of `run` for one replica of `mesh` a share."""
    ranks = len(split) * math.prod(int(axis.split("=")[1]) for axis in mesh.split(","))
    return {"devices": ",".join(f"cpu:{i}" for i in range(ranks)), "split": ",".join(map(str, split)), "mesh": mesh}


def check(exported, batches, runs, **recipe):
    """Compiles for the first run's mesh, and compares every run with PyTorch."""
    recipe = {"lr": 0.05, **recipe}
    plan, data = exported.compile(mesh=runs[0]["mesh"], **recipe), exported.write(batches)
    expected = train(exported.model, batches, **recipe)
    for options in runs:
        assert_trained_alike(exported.run(plan, data, **options), expected, exported.model.state_dict(), options)
    return plan


def report(plan, **options):
    return json.loads(lockstep("inspect", plan, *flags(options), "--json").stdout)


def fullest(plan, kind, **options):
    memory = report(plan, **options)["memory"]
    return max(device["by_kind"][memory["kinds"].index(kind)] for device in memory["devices"])


def test_one_plan_serves_any_tensor_size_with_uneven_and_empty_shares(stack):
    check(stack, text(), [on("tensor=2", (1, 3)), on("tensor=1"), on("tensor=3")], **ADAMW)


def test_causal_attention_is_divided_along_a_row(stack):
    check(stack, text(), [on("context=3"), on("context=2", (0, 1))], context_axis="tokens=1", **ADAMW)


@pytest.mark.parametrize("stages", [2, 5])
def test_stages_take_micro_batches_in_turn_and_share_a_tied_weight(stack, stages):
    check(stack, text(), [on(f"pipeline={stages}")], micro_batch=2, **ADAMW)


def test_all_axes_combine_with_zero_and_recomputation(stack):
    saving = {"zero": 3, "recompute": "blocks.*", "micro_batch": 1, "context_axis": "tokens=1"}
    runs = [on("tensor=2,context=2,pipeline=2"), on("tensor=2,context=1,pipeline=2", (2, 1))]
    check(stack, text(), runs, **saving, **ADAMW)


def test_mixed_precision_is_as_near_as_autocast(stack):
    batches, recipe = text(), {"lr": 0.05}
    plan = stack.compile(mesh="tensor=2,pipeline=2", micro_batch=2, precision="bf16", **recipe)
    results = stack.run(plan, batches, **on("tensor=2,pipeline=2"))
    exact, mixed = train(stack.model, batches, **recipe), autocast(stack.model, batches, "bf16", **recipe)
    assert_as_near_as_autocast(results, exact, mixed, stack.model.state_dict())


def test_a_checkpoint_resumes_on_another_mesh(stack):
    batches, out = text(), stack.new_path("out")
    data = stack.write(batches)
    first = stack.compile(mesh="tensor=3", zero=1, **ADAMW)
    stack.run(first, data, out, steps=2, **on("tensor=3", (1, 1)))
    second = stack.compile(mesh="pipeline=2", **ADAMW)
    results = stack.run(second, data, out, resume=True, **on("pipeline=2"))
    assert_trained_alike(results, train(stack.model, batches, **ADAMW), stack.model.state_dict())


def test_an_evaluation_plan_shares_the_divided_weights(stack):
    batches, mesh = text(), "tensor=2,pipeline=2"
    data, plan = stack.write(batches), stack.compile(mesh=mesh, micro_batch=2, lr=0.05)
    evaluation = {"eval_plan": stack.compile(eval=True, like=plan), "eval_data": data}
    alone = {"eval_plan": stack.compile(eval=True), "eval_data": data}
    got, want = stack.run(plan, data, **on(mesh), **evaluation), stack.run(stack.compile(lr=0.05), data, **alone)
    got, want = (json.loads((run.folder / "eval.jsonl").read_text())["loss"] for run in (got, want))
    assert got == pytest.approx(want, rel=1e-4)
    assert "--like" in stack.refused_run(plan, data, **on(mesh), **alone)


def test_a_bad_label_fails_every_stage_at_its_line_and_changes_nothing(stack):
    good, bad = text()[:2]
    bad["labels"][2, 0] = 23
    out, mesh = stack.new_path("out"), "tensor=2,pipeline=2"
    said = stack.refused_run(stack.compile(mesh=mesh, micro_batch=1, lr=0.05), [good, bad], out, **on(mesh))
    assert line_of(Stack.forward, "F.cross_entropy") in said and "23" in said
    expected = train(stack.model, [good], lr=0.05)[1]
    assert_same_updates(load_file(out / "stopped.safetensors"), expected, stack.model.state_dict())


def test_a_dump_of_several_stages_compiles_again(stack):
    dumps, mesh, again = stack.new_path("dumps"), "tensor=2,pipeline=2", stack.new_path("plan")
    plan = stack.compile(mesh=mesh, micro_batch=2, dump_ir=dumps)
    data = stack.write(text()[:1])
    for stage in "place-tensor", "cut-stages":
        lockstep("compile", next(dumps.glob(f"*-{stage}.mlir")), "-o", again)
        assert bits(stack.run(again, data, **on(mesh))) == bits(stack.run(plan, data, **on(mesh)))
    assert "receive" in lockstep("inspect", plan, "--html").stdout


class Grouped(nn.Module):
    """Six query heads share two key heads, and drop some of their weights."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(23, 12), nn.Linear(48, 23)
        self.query, self.key, self.value = nn.Linear(12, 48), nn.Linear(12, 16, bias=False), nn.Linear(12, 16)

    def forward(self, tokens, labels):
        x = F.dropout(self.embed(tokens), 0.1)
        q, k, v = (part(x).unflatten(-1, (-1, 8)).transpose(1, 2) for part in (self.query, self.key, self.value))
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=0.3, is_causal=True, enable_gqa=True)
        return F.cross_entropy(self.head(mixed.transpose(1, 2).flatten(2)).flatten(0, 1), labels.flatten())


def test_dropout_has_the_masks_of_one_device(export):
    batches = [sentences(rows, length, 23) for rows, length in ((3, 7), (2, 4))]
    exported = export(Grouped(), batches[0], SEQUENCE_AXES)
    data = exported.write(batches)
    alone = exported.run(exported.compile(lr=0.05), data)
    for mesh, more in ("tensor=3", {}), ("context=2", {"context_axis": "tokens=1"}):
        results = exported.run(exported.compile(lr=0.05, mesh=mesh, **more), data, **on(mesh))
        assert_trained_alike(results, (alone.losses, alone.weights), exported.model.state_dict(), mesh)


class Signal(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv1d(2, 6, 5, padding=2, bias=False), nn.BatchNorm1d(6)
        self.each, self.last = nn.Conv1d(6, 6, 3, dilation=2, padding=1, groups=6), nn.Conv1d(6, 3, 3, stride=2)

    def forward(self, x):
        y = self.each(self.norm(self.first(x)).tanh())
        return self.last(y[..., 1:] - y[..., :-1].sin()).square().mean()


def signals():
    return [{"x": torch.randn(rows, 2, length)} for rows, length in ((3, 21), (2, 7), (1, 12))]


def test_convolutions_exchange_their_edges_or_divide_their_channels(export):
    exported = export(Signal(), signals()[0], {"x": (0, 2)})
    plan = check(exported, signals(), [on("context=3"), on("context=5")], context_axis="x=2")
    assert "halo" in {row["kind"] for row in report(plan)["collectives"]}
    check(exported, signals(), [on("tensor=4"), on("tensor=7")])


def test_where_rows_must_meet_a_pipeline_takes_the_whole_batch(export):
    class Twice(Signal):
        def forward(self, x):
            y = self.norm(self.first(x))
            return self.last(F.batch_norm(self.each(y).sin(), None, None, training=True)).square().mean()

    plan = check(export(Twice(), signals()[0], {"x": (0, 2)}), signals(), [on("pipeline=2")], micro_batch=1)
    assert "each row depends on all the others" in lockstep("inspect", plan).stdout


def test_a_batch_of_fixed_size_is_left_to_the_data_axis(export):
    batch = sentences(4, 7, 23)
    exported = export(Grouped(), batch, {"tokens": (1,), "labels": (1,)})
    plan = exported.compile(mesh="tensor=2,context=2", context_axis="tokens=1", micro_batch=1)
    moved = report(plan, ranks=8, size="tokens_dim1=7")["collectives"]
    assert {row["kind"].split()[0] for row in moved if row["axis"] == "data"} == {"allreduce"}


def test_work_that_cannot_be_divided_is_named(export):
    class Narrow(nn.Linear):
        def forward(self, x):
            y = F.linear(x, self.weight)
            return y.sin().mean()

    plan = export(Narrow(1, 1), {"x": torch.randn(3, 1)}).compile(mesh="tensor=2")
    lines = lockstep("inspect", plan).stdout.splitlines()
    assert any("repeats this work" in line and line_of(Narrow.forward, "F.linear") in line for line in lines)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return Exported(tmp_path_factory.mktemp("wide"), Stack(128, 4), text()[0], SEQUENCE_AXES)


SIZES = {"batch_size": 8, "size": "tokens_dim1=256"}


def test_each_axis_divides_the_memory(wide):
    one = wide.compile()
    weights, activations = (fullest(one, kind, **SIZES) for kind in ("weights", "activations"))
    tensor = wide.compile(mesh="tensor=2")
    assert fullest(tensor, "weights", **SIZES) < 0.52 * weights
    assert fullest(tensor, "activations", **SIZES) < 0.6 * activations
    assert fullest(wide.compile(mesh="context=4", context_axis="tokens=1"), "activations", **SIZES) < 0.33 * activations
    staged = wide.compile(mesh="pipeline=4", micro_batch=1)
    assert fullest(staged, "weights", **SIZES) < 0.3 * weights
    # Each of the three cuts passes one activation on and one gradient back.
    sent = sum(row["bytes"] * row["times"] for row in report(staged, **SIZES)["collectives"])
    assert 6 <= sent / (8 * 256 * 128 * 4) < 6.1
    assert fullest(staged, "activations", **SIZES | {"batch_size": 64}) < 1.1 * fullest(staged, "activations", **SIZES)


def test_shard_overrides_the_choice(wide):
    chosen, whole = (wide.compile(mesh="tensor=2", **more) for more in ({}, {"shard": "*.feed=none"}))
    assert fullest(whole, "weights", **SIZES) > 1.5 * fullest(chosen, "weights", **SIZES)


def test_auto_divides_the_model_when_replicas_would_not_fit(wide):
    sizes, plan = {"batch_size": 1, "size": "tokens_dim1=64", "ranks": 4}, wide.new_path("plan")
    recipe = flags({"mesh": "auto", "optimizer": "adamw", "memory_limit": "8MiB", **sizes})
    said = lockstep("compile", wide.archive, "-o", plan, *recipe).stderr
    assert "--mesh auto chose" in said and said.splitlines()[0] in lockstep("inspect", plan).stdout
    assert max(device["reserved"] for device in report(plan, **sizes)["memory"]["devices"]) <= 8 * 2**20
    assert "no mesh of 4 devices fits" in wide.refused_compile(mesh="auto", memory_limit="64KiB", **sizes)


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ({"mesh": "tensors=2"}, "tensor=N, context=N and pipeline=N"),
        ({"mesh": "tensor=0"}, "a whole number from 1"),
        ({"mesh": "context=2"}, "needs context-axis"),
        ({"mesh": "context=2", "context_axis": "tokens=0"}, "holds its rows"),
        ({"mesh": "context=2", "context_axis": "words=1"}, "not an input"),
        ({"mesh": "tensor=2", "shard": "nothing=0"}, "matches no parameter"),
        ({"mesh": "tensor=2", "shard": "head.bias=1"}, "whose shape is [23]"),
        ({"mesh": "auto"}, "needs --ranks"),
        ({"mesh": "pipeline=2", "micro_batch": 1, "inexact_micro_batch": True}, "does not work on a mesh"),
    ],
)
def test_a_bad_mesh_is_refused_by_name(stack, recipe, cause):
    assert cause in stack.refused_compile(**recipe)
