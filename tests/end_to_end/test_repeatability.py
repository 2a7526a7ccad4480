"""A run is a function of its plan, data, devices, split and seed."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.end_to_end.reports import bits
from tests.end_to_end.wrappers import labelled, program
from tests.harness import Exported, layout

ROWS, WIDTH, RATE = 8, 1001, 0.2


@pytest.mark.parametrize("split", [(1,), (1, 1), (3, 0, 1, 2)])
def test_runs_give_the_same_bits(convnet, convnet_plan, split):
    # Enough rows for kernels to be shared among threads.
    data = convnet.write([labelled(rows, 2, 5, 6, classes=3) for rows in (2000, 3, 777)])
    first, *others = (bits(convnet.run(convnet_plan, data, epochs=3, shuffle=True, **layout(split))) for _ in range(3))
    assert others == [first, first]


def test_compiling_twice_gives_the_same_plan(convnet, convnet_plan):
    assert convnet.compile(lr=0.05, momentum=0.9).read_bytes() == convnet_plan.read_bytes()


@pytest.fixture(scope="module")
def masks(tmp_path_factory):
    """Gives two dropouts' masks, scaled and summed over the steps, from weights whose gradient they are."""

    def forward(self, rows):
        return -(F.dropout(self.first[rows], RATE) + F.dropout(self.second[rows], RATE)).sum()

    model = program(forward, **{name: nn.Parameter(torch.zeros(ROWS, WIDTH)) for name in ("first", "second")})
    batch = {"rows": torch.arange(ROWS)}
    exported = Exported(tmp_path_factory.mktemp("dropout"), model, batch)
    plan, data = exported.compile(lr=1), exported.write([batch])

    def read(**options):
        weights = exported.run(plan, data, **options).weights
        return torch.stack([weights["first"], weights["second"]])

    return read


def assert_independent(one, other):
    agreement = ((one > 0) == (other > 0)).float().mean().item()
    chance = RATE**2 + (1 - RATE) ** 2
    assert agreement == pytest.approx(chance, abs=4 * (chance * (1 - chance) / one.numel()) ** 0.5)


@pytest.mark.parametrize("split", [(1, 1), (1, 1, 1, 1), (1, 0, 5, 2)])
def test_dropout_ignores_the_split(masks, split):
    assert torch.equal(masks(steps=2, **layout(split)), masks(steps=2))


def test_dropout_has_its_rate_and_scale(masks):
    mask = masks()
    assert mask.unique().tolist() == pytest.approx([0, 1 / (1 - RATE)])
    assert (mask == 0).float().mean().item() == pytest.approx(RATE, abs=4 * (RATE * (1 - RATE) / mask.numel()) ** 0.5)


def test_dropout_differs_by_step_seed_op_and_row(masks):
    mask = masks(seed=5)
    assert torch.equal(mask, masks(seed=5))
    second_step = masks(seed=5, steps=2) - mask
    assert_independent(mask, second_step)
    assert_independent(mask, masks(seed=6))
    assert_independent(second_step, masks(seed=6))
    assert_independent(mask[0], mask[1])
    assert_independent(mask[:, ::2], mask[:, 1::2])
