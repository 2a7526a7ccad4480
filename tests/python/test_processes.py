"""The package under mpirun."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.mpi.jobs import CPP_ENV, ONE_MACHINE


def job(folder, scenario):
    command = [*ONE_MACHINE, "-n", "2", sys.executable, Path(__file__).with_name("job.py"), folder, scenario]
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        environment = {**os.environ, "TMPDIR": scratch, "LOCKSTEP_MPI_LIBRARY": str(CPP_ENV / "lib/libmpi.so.40")}
        return subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=180, stdin=subprocess.DEVNULL
        )


def test_two_processes_train_as_one_device(tmp_path):
    done = job(tmp_path, "train")
    assert done.returncode == 0, done.stderr
    assert len(list(tmp_path.glob("done *"))) == 2


@pytest.mark.parametrize(
    ("scenario", "message"), [("raise", "process 1: ValueError: a fault"), ("rate", "rates [0.5]"), ("leave", "exit")]
)
def test_processes_that_part_ways_all_stop(tmp_path, scenario, message):
    done = job(tmp_path, scenario)
    assert done.returncode != 0 and message in done.stderr, done.stderr


def test_torchrun_is_refused():
    script = "import lockstep._job; lockstep._job.join(1)"
    environment = {**os.environ, "TORCHELASTIC_RUN_ID": "none", "RANK": "1", "WORLD_SIZE": "2"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "Error: torchrun started 2 processes" in done.stderr
