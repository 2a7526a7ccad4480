"""The package under torchrun on simulated GPUs, with the double of NCCL between the processes."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import lockstep
from tests.harness import LOCKSTEP
from tests.mpi.jobs import TORCHRUN
from tests.python.models import Eager, assert_same_training, batches, normalised


def main(local_ranks):
    os.environ["LOCAL_RANK"] = local_ranks[int(os.environ["RANK"])]
    torch.manual_seed(0)
    model, data = normalised(), batches()
    trainer = lockstep.compile(model, data[0], lr=0.1, target="cuda")
    assert trainer.processes == 2
    assert_same_training(trainer, Eager(model, lr=0.1), data)


def run(tmp_path, *local_ranks):
    settings = {
        "LOCKSTEP_COMPILER": str(LOCKSTEP),
        "LOCKSTEP_SIMULATED_KERNELS": str(tmp_path),
        "LD_LIBRARY_PATH": str(Path("tests/cuda/doubles").absolute()),
        "PYTHONPATH": os.pathsep.join([str(Path.cwd()), str(Path("python").absolute())]),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        settings |= {"TMPDIR": short, "LOCKSTEP_CACHE": str(tmp_path / "cache")}
        command = [*TORCHRUN, __file__, *local_ranks]
        return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=180)


def test_two_processes_train_on_a_gpu_each(tmp_path):
    done = run(tmp_path, "0", "1")
    assert done.returncode == 0, done.stderr


def test_the_default_gpu_is_the_local_rank(tmp_path):
    done = run(tmp_path, "0", "7")
    assert done.returncode != 0 and "cannot use cuda:7" in done.stderr, done.stderr


if __name__ == "__main__":
    main(sys.argv[1:])
