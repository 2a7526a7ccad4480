"""Peak memory is known before running, and does not grow with the steps."""

import re

import pytest
import torch
from torch import nn

from tests.end_to_end.reports import bits, forecast, inspect, memory_used, size_of, table
from tests.end_to_end.stack import VOCABULARY
from tests.end_to_end.wrappers import labelled, program, sentences
from tests.harness import assert_same_updates, flags, layout, lockstep


def run(exported, plan, data, **options):
    return lockstep("run", plan, "--data", data, "--out", exported.new_path("out"), *flags(options))


@pytest.mark.parametrize(("rows", "split"), [(1, (1,)), (300, (1,)), (37, (0, 1, 3))])
def test_predicted_peak_is_the_measured_peak(convnet, convnet_plan, rows, split):
    predicted = table(inspect(convnet_plan, batch_size=rows, **layout(split)), "Peak memory")
    data = convnet.write([labelled(rows, 2, 5, 6, classes=3)])
    measured = memory_used(run(convnet, convnet_plan, data, steps=3, **layout(split)))
    assert [(row["peak"], row["reserved"]) for row in predicted] == measured


def test_memory_is_flat_over_10000_steps_of_changing_shapes(export):
    model = program(
        lambda self, x: (x + self.position[: x.shape[1]]).tanh().square().mean(),
        position=nn.Parameter(torch.randn(40, 64)),
    )
    shapes = [(4, 9), *((1 + index % 7, 1 + index * 11 % 39) for index in range(39))]
    batches = [{"x": torch.randn(rows, length, 64)} for rows, length in shapes]
    exported = export(model, batches[0], {"x": (0, 1)})
    plan, data = exported.compile(optimizer="adam"), exported.write(batches)
    one_epoch, many = (
        memory_used(run(exported, plan, data, steps=steps, shuffle=True, **layout((1, 2))))
        for steps in (len(batches), 10_000)
    )
    assert many == one_epoch


@pytest.mark.parametrize(
    "recipe",
    [
        {"zero": 3, "recompute": "blocks.*"},
        {"zero": 2, "micro_batch": 2, "clip_norm": 1},
        {"zero": 1, "precision": "f16"},
    ],
    ids=str,
)
def test_prediction_holds_for_plans_that_save_memory(stack, recipe):
    plan, split = stack.compile(optimizer="adamw", **recipe), layout((1, 2, 2))
    predicted = table(inspect(plan, batch_size=13, size="tokens_dim1=20", **split), "Peak memory")
    measured = memory_used(run(stack, plan, stack.write([sentences(13, 20, VOCABULARY)]), steps=3, **split))
    assert [(row["peak"], row["reserved"]) for row in predicted] == measured
    kinds = forecast(plan, batch_size=13, size="tokens_dim1=20", **split)
    assert kinds.pop("peak") == sum(kinds.values())


def test_size_from_the_data_is_taken_at_its_bound(export):
    model = program(lambda self, x: self.f(x[x[:, 0] > 0]).tanh().sum(), f=nn.Linear(3, 500))
    some, every = {"x": torch.randn(200, 3)}, {"x": torch.rand(200, 3) + 1}
    exported = export(model, some)
    plan = exported.compile()
    less, most = (size_of(memory_used(run(exported, plan, exported.write([x]), steps=2))[0][0]) for x in (some, every))
    assert less < most == size_of(table(inspect(plan, batch_size=200), "Peak memory")[0]["peak"])


def test_compile_finds_the_recomputation_that_fits(stack):
    sizes, batches = {"batch_size": 16, "size": "tokens_dim1=128"}, [sentences(16, 128, VOCABULARY)]
    plain, least = (forecast(stack.compile(**recipe), **sizes)["peak"] for recipe in ({}, {"recompute": "blocks.*"}))
    limit = int((plain + least) / 2)
    fitted = stack.run(stack.compile(lr=1, memory_limit=limit, **sizes), batches, memory_limit=limit)
    unlimited = stack.run(stack.compile(lr=1), batches)
    assert fitted.losses == pytest.approx(unlimited.losses)
    # Recomputation happens in the backward pass, so only the weights can show a fault in it.
    assert_same_updates(fitted.weights, unlimited.weights, stack.model.state_dict())
    assert "no recomputation fits" in stack.refused_compile(memory_limit=int(least / 4), **sizes)


def test_batch_that_cannot_fit_is_refused_before_its_step(stack, tmp_path):
    plan = stack.compile()
    limit = int(forecast(plan, batch_size=10, size="tokens_dim1=64")["peak"] * 1.02)
    small, large = sentences(2, 64, VOCABULARY), sentences(40, 64, VOCABULARY)
    message = stack.refused_run(plan, [small, large], tmp_path / "out", memory_limit=limit)
    assert "step 2" in message
    assert (tmp_path / "out/stopped.safetensors").exists()
    rows, enough = map(int, re.search(r"(\d+) rows would fit.* --memory-limit (\d+)", message).groups())
    stack.run(plan, [small, sentences(rows, 64, VOCABULARY)], memory_limit=limit)
    assert bits(stack.run(plan, [small, large], memory_limit=enough)) == bits(stack.run(plan, [small, large]))


def test_memory_levels_off_when_training_and_evaluation_take_turns(stack):
    plan, scorer = stack.compile(optimizer="adam"), stack.compile(eval=True)
    shapes = torch.randint(2, 40, (23, 2)).tolist()
    batches = [sentences(rows, length, VOCABULARY) for rows, length in shapes]
    limit = 2**20 * (forecast(plan, batch_size=40, size="tokens_dim1=40")["peak"] // 2**20 + 1)
    options = {"eval_plan": scorer, "eval_data": stack.write(batches[20:]), "eval_every": 3, "memory_limit": limit}
    data = stack.write(batches[:20])
    early, late = (memory_used(run(stack, plan, data, epochs=epochs, **options)) for epochs in (2, 6))
    assert early == late
    assert size_of(late[0][1]) <= limit
