"""Parameter groups, schedules, evaluation during training, and losses that are not finite."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

from tests.harness import Results, assert_trained_alike, layout, train

SCHEDULES = [
    ({"warmup_steps": 3}, lambda t: min(1, (t + 1) / 3)),
    ({"schedule": "linear", "schedule_steps": 6, "schedule_factor": 0.25}, lambda t: 1 - 0.75 * min(1, t / 6)),
    ({"schedule": "step", "schedule_steps": 3}, lambda t: 0.1 ** (t // 3)),
    (
        {"schedule": "cosine", "warmup_steps": 2, "schedule_steps": 8},
        lambda t: (t + 1) / 2 if t < 2 else (1 + math.cos(math.pi * (t - 2) / 6)) / 2,
    ),
]


@pytest.mark.parametrize(("recipe", "share"), SCHEDULES, ids=["warm-up", "linear", "step", "cosine"])
def test_schedule_ticks_once_an_update(convnet, pictures, recipe, share):
    expected = train(
        convnet.model, pictures * 2, lr=0.05, make_schedule=lambda it: torch.optim.lr_scheduler.LambdaLR(it, share)
    )
    results = convnet.run(convnet.compile(lr=0.05, **recipe), pictures, epochs=2, **layout((1, 1)))
    assert_trained_alike(results, expected, convnet.model.state_dict())


def test_nesterov(convnet, pictures):
    convnet.check_training(pictures, momentum=0.9, nesterov=True, weight_decay=0.1)


def test_groups_from_flags_and_from_a_file(convnet, pictures, tmp_path):
    def grouped(model):
        model.net[1].requires_grad_(False)
        first, last = model.net[0], model.net[4]
        groups = [
            {"params": [first.weight], "lr": 0.01},
            {"params": [last.weight]},
            {"params": [last.bias], "weight_decay": 0},
        ]
        return torch.optim.SGD(groups, lr=0.1, weight_decay=0.5)

    expected = train(convnet.model, pictures, clip_norm=0.5, make_optimizer=grouped)
    recipe = tmp_path / "recipe.toml"
    recipe.write_text("""
        group = [{match = "*.bias", weight-decay = 0}, {match = "net.0", lr = 0.01}, {match = "net.1", frozen = true}]
    """)
    for groups in (
        {"group": ["*.bias:weight-decay=0", "net.0:lr=0.01", "net.1:frozen"]},
        {"config": recipe, "zero": 2},
    ):
        plan = convnet.compile(lr=0.1, weight_decay=0.5, clip_norm=0.5, **groups)
        assert_trained_alike(convnet.run(plan, pictures, **layout((1, 2))), expected, convnet.model.state_dict())


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"group": "backbone:frozen"}, "'backbone'"),
        ({"group": "net.0:lrr=1"}, "lr=X"),
        ({"schedule": "cosine"}, "schedule-steps"),
        ({"nesterov": True}, "momentum"),
        ({"zero": 4}, "zero"),
        ({"loss_scale": 8}, "f16"),
    ],
    ids=str,
)
def test_senseless_recipe_is_refused(convnet, recipe, message):
    assert message in convnet.refused_compile(**recipe)


def test_mistyped_key_suggests_the_nearest(convnet, tmp_path):
    (tmp_path / "recipe.toml").write_text("warmup-step = 3\n")
    assert "'warmup-steps'" in convnet.refused_compile(config=tmp_path / "recipe.toml")


@pytest.mark.parametrize("zero", [0, 3])
def test_evaluation_sees_the_weights_as_they_train(convnet, pictures, zero):
    plan, scorer = convnet.compile(lr=0.05, zero=zero), convnet.compile(eval=True, zero=zero)
    data, held_out = convnet.write(pictures), convnet.write(pictures[:2])
    watched = convnet.run(plan, data, steps=5, eval_plan=scorer, eval_data=held_out, eval_every=2, **layout((1, 2)))
    evaluations = [json.loads(line) for line in (watched.folder / "eval.jsonl").read_text().splitlines()]
    assert [row["step"] for row in evaluations] == [2, 4, 5]
    for row in evaluations:
        alone = convnet.run(plan, data, steps=row["step"], **layout((1, 2)))
        assert alone.losses == watched.losses[: row["step"]]
        scores = convnet.run(scorer, held_out, weights=alone.folder / "model.safetensors")
        assert row["loss"] == pytest.approx(json.loads((scores.folder / "summary.json").read_text())["loss"], rel=1e-5)


@pytest.mark.parametrize("zero", [0, 3])
def test_non_finite_loss_stops_the_run_before_the_update(convnet, pictures, tmp_path, zero):
    plan, out = convnet.compile(lr=0.05, optimizer="adam", zero=zero), tmp_path / "out"
    healthy = convnet.run(plan, pictures[:3], **layout((1, 1)))
    pictures[3]["x"][6, 0, 0, 0] = math.inf
    message = convnet.refused_run(plan, pictures, out, **layout((1, 1)))
    assert "step 4" in message
    assert "NaN or infinite" in message
    assert Results(out).losses == healthy.losses
    torch.testing.assert_close(load_file(out / "stopped.safetensors"), healthy.weights, rtol=0, atol=0)
