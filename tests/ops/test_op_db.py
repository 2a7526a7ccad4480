"""A seeded slice of PyTorch's op database; op_db.py runs the whole."""

import random

from tests.ops import op_db


def test_a_slice_of_the_database(tmp_path):
    ops = random.Random(0).sample(op_db.op_db, 100)
    outcomes = list(op_db.run(ops, count=1, seed=0, folder=tmp_path))
    assert [outcome for outcome in outcomes if outcome.status == "failed"] == []
    # An op that stopped being supported would otherwise go unnoticed.
    assert sum(outcome.status == "passed" for outcome in outcomes) >= 50
