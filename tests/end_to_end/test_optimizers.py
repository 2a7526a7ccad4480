"""The update rules against torch.optim, and the ways to state a recipe."""

import pytest
import torch
from torch import nn

from tests.end_to_end.reports import bits
from tests.end_to_end.wrappers import program
from tests.harness import flags, layout, lockstep, refusal


@pytest.mark.parametrize(
    "recipe",
    [
        {"momentum": 0.8, "weight_decay": 0.1},
        {"momentum": 0.9, "clip_norm": 0.2},
        {"clip_norm": 1000},
        {"optimizer": "adam", "lr": 0.01, "weight_decay": 0.1},
        {"optimizer": "adamw", "lr": 0.01, "weight_decay": 0.3},
        {"optimizer": "adamw", "lr": 0.01, "beta1": 0.5, "beta2": 0.7, "eps": 0.01, "clip_norm": 0.2},
    ],
    ids=lambda recipe: " ".join(map(str, flags(recipe))),
)
def test_update_is_pytorchs(convnet, pictures, recipe):
    convnet.check_training(pictures * 2, splits=((1,), (0, 1, 3)), **recipe)


@pytest.mark.parametrize("split", [(1,), (1, 1)])
def test_clipping_sees_the_whole_gradient(export, split):
    model = program(lambda self, x: (x * self.weight).sum(), weight=nn.Parameter(torch.zeros(2)))
    batch = {"x": torch.tensor([[3.0, 0.0], [0.0, 4.0]])}
    exported = export(model, batch)
    results = exported.run(exported.compile(lr=1, clip_norm=1), [batch], **layout(split))
    torch.testing.assert_close(results.weights["weight"], torch.tensor([-0.6, -0.8]))


def test_recipe_file_equals_flags_and_yields_to_them(convnet, pictures, tmp_path):
    config = tmp_path / "recipe.toml"
    config.write_text('optimizer = "adamw"\nlr = 0.02\nweight-decay = 0.1\nclip_norm = 1\nbatch-axis = {x = 0}\n')
    data = convnet.write(pictures)

    def trained(**recipe):
        return bits(convnet.run(convnet.compile(**recipe), data))

    common = {"optimizer": "adamw", "weight_decay": 0.1, "clip_norm": 1}
    assert (
        trained(config=config)
        == trained(lr=0.02, **common)
        != trained(config=config, lr=0.5)
        == trained(lr=0.5, **common)
    )


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"optimizer": "lion"}, "must be one of sgd, adam, adamw"),
        ({"lr": "fast"}, "lr is 'fast', but must be a number"),
        ({"lr": "nan"}, "lr is 'nan', but must be a number"),
        ({"weight_decay": -1}, "must be a number of at least 0"),
        ({"optimizer": "adam", "beta2": 1}, "must be a number below 1"),
        ({"clip_norm": 0}, "must be a number above 0"),
        ({"optimizer": "adam", "momentum": 0.9}, "momentum belongs to sgd"),
        ({"beta1": 0.5}, "the optimizer is sgd"),
        ({"batch_axis": "x"}, "INPUT=AXIS or INPUT=none"),
        ({"batch_axis": "image=0"}, "'image'"),
        ({"batch_axis": "y=1"}, "'y'"),
        ({"config": "absent.toml"}, "absent.toml"),
    ],
)
def test_bad_flag_is_refused(convnet, tmp_path, recipe, message):
    assert message in refusal("compile", convnet.archive, "-o", tmp_path / "model.plan", *flags(recipe))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr = 0.1\nmomentun = 0.9", "there is no recipe key 'momentun'; the nearest is 'momentum'"),
        ("lr = 0.1\nmomentum = -2", "momentum is '-2', but must be"),
        ("lr = 0.1\nmomentum = [1]", "the value must be"),
        ("clip-norm = 1\nclip_norm = 2", "clip-norm is given twice"),
        ("lr = 0.1\nmomentum", ""),
    ],
)
def test_bad_recipe_file_is_refused_at_its_line(convnet, tmp_path, text, message):
    config, plan = tmp_path / "recipe.toml", tmp_path / "model.plan"
    config.write_text(text)
    assert f"recipe.toml:2: {message}" in refusal("compile", convnet.archive, "-o", plan, "--config", config)
    assert not plan.exists()


def test_weight_decay_defaults_to_the_optimizers_and_a_chosen_one_stays(export):
    model = program(lambda self, x: (x * self.weight).sum(), weight=nn.Parameter(torch.ones(2)))
    batches = [{"x": torch.zeros(2, 2)}]
    exported = export(model, batches[0])

    def recompiled(plan, **recipe):
        lockstep("compile", plan, "-o", new := exported.new_path("plan"), *flags(recipe))
        return new

    def decay(plan):
        return round(1 - exported.run(plan, batches).weights["weight"][0].item(), 5)

    sgd, adamw = exported.compile(lr=1), exported.compile(lr=1, optimizer="adamw")
    assert (decay(sgd), decay(adamw)) == (0, 0.01)
    assert (decay(recompiled(sgd, optimizer="adamw")), decay(recompiled(adamw, optimizer="sgd"))) == (0.01, 0)
    assert decay(recompiled(recompiled(sgd, optimizer="adamw", weight_decay=0), zero=1)) == 0
    assert decay(recompiled(recompiled(adamw, weight_decay=0.5), optimizer="sgd")) == 0.5
