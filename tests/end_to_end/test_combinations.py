"""Recomputation, sharding, micro-batches and mixed precision work together."""

import itertools

import pytest
import torch
import transformers as hf
from torch import nn

from tests.end_to_end.stack import assert_as_near_as_autocast, autocast, text
from tests.end_to_end.wrappers import Classifier, labelled
from tests.harness import assert_trained_alike, layout, train

ADAMW = {"optimizer": "adamw", "lr": 0.003, "eps": 1e-3, "weight_decay": 0.1}
CHOICES = [
    [{"zero": stage} for stage in range(4)],
    [{}, {"precision": "bf16"}, {"precision": "f16", "loss_scale": 256.0}],
    [{}, {"recompute": "blocks.*"}],
    [{}, {"micro_batch": 2}],
    [{}, {"clip_norm": 0.5}],
    [{"lr": 0.05, "momentum": 0.9}, ADAMW],
]


def pairwise(choices):
    """Few recipes, among which any two choices meet."""

    def pairs(picks):
        return set(itertools.combinations(enumerate(picks), 2))

    every = list(itertools.product(*(range(len(choice)) for choice in choices)))
    left = set().union(*map(pairs, every))
    while left:
        best = max(every, key=lambda picks: len(pairs(picks) & left))
        left -= pairs(best)
        yield {key: value for choice, pick in zip(choices, best, strict=True) for key, value in choice[pick].items()}


def check(exported, batches, splits, recipe):
    plan, data = exported.compile(**recipe), exported.write(batches)
    exact, start = train(exported.model, batches, **recipe), exported.model.state_dict()
    mixed = "precision" in recipe and autocast(exported.model, batches, **recipe)
    for split in splits:
        results = exported.run(plan, data, **layout(split))
        if mixed:
            assert_as_near_as_autocast(results, exact, mixed, start, split)
        else:
            assert_trained_alike(results, exact, start, split)
        for name, tensor in results.weights.items():
            assert not name.endswith(("frozen", "unused")) or torch.equal(tensor, start[name])


@pytest.mark.parametrize("recipe", pairwise(CHOICES), ids=lambda recipe: "-".join(map(str, recipe.values())))
def test_every_pair_of_options(stack, recipe):
    check(stack, text(), [(1,), (1, 0, 2)], recipe)


def test_pvt_with_recomputation_sharding_clipping_and_a_loss_scale_on_four_ranks(export):
    stages = {"depths": [1, 1], "hidden_sizes": [8, 16], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2]}
    windows = {"sr_ratios": [2, 1], "patch_sizes": [7, 3], "strides": [4, 2]}
    config = hf.PvtV2Config(num_encoder_blocks=2, num_labels=5, initializer_range=0.2, **stages, **windows)
    model = Classifier(hf.PvtV2ForImageClassification(config))
    model.unused = nn.Parameter(torch.randn(7))
    batches = [labelled(rows, 3, 16, 16, classes=5) for rows in (6, 3, 5)]
    recipe = {**ADAMW, "clip_norm": 1.0, "recompute": "*.blocks.*", "zero": 2, "precision": "f16", "loss_scale": 256.0}
    check(export(model, batches[0]), batches, [(1, 1, 1, 1)], recipe)
