"""How whole arrays are cut into batches."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.end_to_end.reports import bits
from tests.end_to_end.wrappers import labelled, program
from tests.harness import Exported, layout

ROWS = 11
WRITERS = {
    "data.safetensors": save_file,
    "data.npz": lambda tensors, path: np.savez(path, **tensors),
    "compressed.npz": lambda tensors, path: np.savez_compressed(path, **tensors),
    "doubles.npz": lambda tensors, path: np.savez(path, x=tensors["x"].double(), y=tensors["y"].int()),
}


@pytest.mark.parametrize("name", WRITERS)
def test_whole_arrays_train_as_their_batches_do(convnet, convnet_plan, tmp_path, name):
    data = labelled(ROWS, 2, 5, 6, classes=3)
    WRITERS[name](data, tmp_path / name)
    batches = [{key: rows[first : first + 4] for key, rows in data.items()} for first in range(0, ROWS, 4)]
    results = convnet.run(convnet_plan, tmp_path / name, batch_size=4, epochs=2)
    assert bits(results) == bits(convnet.run(convnet_plan, batches * 2))
    assert [(row["step"], row["epoch"], row["rows"]) for row in results.metrics[2:4]] == [(3, 1, 3), (4, 2, 4)]


@pytest.fixture(scope="module")
def batches_taken(tmp_path_factory):
    """Gives the set of rows in each step's batch. Each row is a power of two, so their sum tells which they were."""

    def forward(self, x, twin):
        return {"loss": (self.gain * (x - twin).square()).sum(), "members": x.sum()}

    data = {"x": 2.0 ** torch.arange(ROWS), "twin": 2.0 ** torch.arange(ROWS)}
    exported = Exported(tmp_path_factory.mktemp("rows"), program(forward, gain=nn.Parameter(torch.ones(()))), data)
    plan, path = exported.compile(), exported.folder / "data.safetensors"
    save_file(data, path)

    def read(**options):
        results = exported.run(plan, path, batch_size=4, **options)
        assert not any(results.losses), "the inputs were not taken in the same order"
        return [{row for row in range(ROWS) if int(step["members"]) >> row & 1} for step in results.metrics]

    return read


def test_steps_go_round_the_data_in_order(batches_taken):
    assert batches_taken(steps=4) == [{0, 1, 2, 3}, {4, 5, 6, 7}, {8, 9, 10}, {0, 1, 2, 3}]


def test_shuffling_takes_each_row_once_an_epoch_in_a_new_order(batches_taken):
    taken = batches_taken(epochs=2, shuffle=True)
    first, second = taken[:3], taken[3:]
    for epoch in first, second:
        assert sorted(row for batch in epoch for row in batch) == list(range(ROWS))
    assert batches_taken() != first != second


def test_shuffling_follows_the_seed_and_not_the_devices(batches_taken):
    taken = batches_taken(shuffle=True, seed=3)
    assert taken == batches_taken(shuffle=True, seed=3, **layout((1, 0, 2)))
    assert taken != batches_taken(shuffle=True, seed=4)
