"""What each process of test_processes.py runs: job.py FOLDER SCENARIO."""

import os
import sys
from pathlib import Path

import torch

import lockstep
from tests.python.models import Eager, assert_close, assert_same_training, batches, normalised

folder, scenario = Path(sys.argv[1]), sys.argv[2]
process = int(os.environ["OMPI_COMM_WORLD_RANK"])
torch.manual_seed(0)
reference, data = normalised(), batches(7, 4, 9)
# The first process's weights must count.
model = normalised() if process else reference
recipe = {"lr": 0.1, "momentum": 0.9}
trainer, eager = lockstep.compile(model, data[0], zero=3, split=[1, 2], **recipe), Eager(reference, **recipe)
assert (trainer.process, trainer.processes) == (process, 2)

if scenario == "train":
    assert_same_training(trainer, eager, data)
    assert_close(trainer.evaluate(data[0]), eager.model.eval()(*data[0]))
    trainer.save(folder / "saved")

    own = lockstep.compile(model, data[0], own_batches=True, **recipe)
    own.load(folder / "saved")
    rows = slice(3, None) if process else slice(3)
    eager.model.train()
    assert_close([own.step((x[rows], y[rows])) for x, y in data], [eager.step(batch) for batch in data])
    assert_close(own.evaluate(data[0][0][rows]), eager.model.eval()(data[0][0])[rows])
    (folder / f"done {process}").touch()
    sys.exit()

if process == 1:
    if scenario == "raise":
        raise ValueError("a fault of the script's")
    if scenario == "rate":
        trainer.lr = 0.5
    if scenario == "leave":
        sys.exit()
trainer.step(data[0])
