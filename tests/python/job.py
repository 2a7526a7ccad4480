"""What each process of test_processes.py runs: job.py FOLDER SCENARIO [GROUP].

GROUP is "before" or "after": when the script makes a process group of its own, if it does.
"""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import lockstep
from tests.python.models import Eager, Net, Script, assert_close, assert_same_training, batches, classify, normalised

folder, scenario, group = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
process = next(int(os.environ[name]) for name in ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK") if name in os.environ)
processes = int(os.environ.get("WORLD_SIZE", 2))
recipe = {"lr": 0.1, "momentum": 0.9}
torch.manual_seed(0)
reference, data = normalised(), batches(7, 4, 9)
# The first process's weights must count.
model = normalised() if process else reference


def train():
    eager = Eager(reference, **recipe)
    assert_same_training(trainer, eager, data)
    assert_close(trainer.evaluate(data[0]), eager.model.eval()(*data[0]))
    trainer.save(folder / "saved")

    own = lockstep.compile(model, data[0], own_batches=True, **recipe)
    own.load(folder / "saved")
    rows = slice(3, None) if process else slice(3)
    eager.model.train()
    assert_close([own.step((x[rows], y[rows])) for x, y in data], [eager.step(batch) for batch in data])
    assert_close(own.evaluate(data[0][0][rows]), eager.model.eval()(data[0][0])[rows])


def sample():
    """The usual script for DistributedDataParallel, with gradients that are too long for one of Gloo's frames."""
    torch.manual_seed(1)
    wide = Net(torch.nn.Sequential(torch.nn.Linear(6, 9000), torch.nn.Tanh(), torch.nn.Linear(9000, 6)))
    rows = TensorDataset(*batches(12)[0])
    own, eager = lockstep.compile(wide, data[0], own_batches=True, lr=0.01), Eager(wide, lr=0.01)
    loader = DataLoader(rows, batch_size=2, sampler=DistributedSampler(rows, shuffle=False), num_workers=1)
    for part, whole in zip(loader, DataLoader(rows, batch_size=4), strict=True):
        assert_close(own.step(part), eager.step(whole))
        total = torch.tensor(process + 1)
        dist.all_reduce(total)
        assert total == 3
    dist.destroy_process_group()
    assert_close(own.state_dict(), eager.model.state_dict())


def live():
    """The script's own optimiser, with a write to a weight, a branch on a value and accumulation."""

    def loss(model, batch):
        return classify(model, batch) * (2 if batch[0].sum() > 0 else 1)

    def shrink(model, _):
        model[0].weight.data.mul_(0.9)

    torch.manual_seed(1)
    signed = [(x.abs() * sign, y) for (x, y), sign in zip(batches(7, 4, 9), [1, -1, 1], strict=True)]
    Script(signed[0], loss=loss, split=[1, 2]).train(signed, shrink).assert_same_optimizers()

    script = Script(signed[0], optimizer=torch.optim.Adafactor, zero=3, own_batches=True)
    rows = slice(3, None) if process else slice(3)
    union = tuple(map(torch.cat, zip(*signed[:2], strict=True)))
    assert_close(script.trainer.step(*[(x[rows], y[rows]) for x, y in signed[:2]]), script.eager_step(union))
    with pytest.raises(lockstep.Error, match=r"call trainer\.sync\(\)"):
        script.model[0].weight.sum()
    script.trainer.sync()
    script.assert_same_weights()


def mesh():
    """One replica spans both processes, which pass the whole batch and then rows of their own."""
    rows = slice(3, None) if process else slice(3)
    for options in {"mesh": {"tensor": 2}}, {"mesh": {"pipeline": 2}, "own_batches": True, "micro_batch": 2}:
        script = Script(data[0], **options)
        for x, y in data:
            own = (x[rows], y[rows]) if "own_batches" in options else (x, y)
            assert_close(script.trainer.step(own), script.eager_step((x, y)))
        with pytest.raises(lockstep.Error, match=r"call trainer\.sync\(\)"):
            script.model[0].weight.sum()
        script.trainer.sync()
        script.assert_same_weights()
        script.assert_same_optimizers()


def part_ways():
    fault, culprit = scenario.split()
    if process == int(culprit):
        if fault == "raise":
            raise ValueError("a fault of the script's")
        if fault == "rate":
            trainer.lr = 0.5
        if fault == "leave":
            sys.exit()
        if fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
    if group:
        dist.barrier()
    trainer.step(data[0])


def run_until_stopped():
    while True:
        trainer.step(data[0])
        (folder / f"running {process}").touch()


def restart():
    trainer.step(data[0])
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        sys.exit(3)


if group == ["before"]:
    dist.init_process_group("gloo")
trainer = lockstep.compile(model, data[0], zero=3, split=range(1, processes + 1), **recipe)
assert (trainer.process, trainer.processes) == (process, processes)
assert dist.is_initialized() == (group == ["before"])
if group == ["after"]:
    dist.init_process_group("gloo")

{"train": train, "live": live, "mesh": mesh, "sample": sample, "forever": run_until_stopped, "restart": restart}.get(
    scenario, part_ways
)()
(folder / f"done {process}").touch()
