"""The command under MPICH's mpiexec, which must find that library by itself."""

import os
import re
import signal
import subprocess

import pytest

from tests.harness import LOCKSTEP, layout
from tests.mpi.jobs import Job, environment, error_of, mpiexec, run, wait_until, write_own
from tests.mpi.test_failures import FOREVER, assert_gone, assert_kept
from tests.mpi.test_training import assert_same_bits


def test_processes_give_the_bits_of_threads(classifier):
    c = classifier
    plan = c.exported.compile(zero=3, **c.recipe)
    results = run(c.exported, 3, plan, c.data, launcher=mpiexec())
    assert_same_bits(results, c.exported.run(plan, c.data, **layout((1, 1, 1))))


def test_bad_data_in_one_process(classifier):
    c = classifier
    shards = [[c.rows(4) for _ in range(3)] for _ in range(3)]
    shards[2][1]["label"][1] = 5
    error = error_of(c.exported, 3, c.plan, write_own(c.exported, shards), launcher=mpiexec())
    assert re.match(r"process 2: step 2.*5 is out of range", error, re.DOTALL)


def test_a_process_is_killed(classifier):
    c = classifier
    with Job(2, c.plan, c.exported.new_path("out"), launcher=mpiexec(), data=c.data, steps=FOREVER) as job:
        pids = job.signal_when_running(1, signal.SIGKILL)
        job.failure()
        assert_gone(pids)


@pytest.mark.parametrize(("process", "number"), [(None, signal.SIGINT), (None, signal.SIGUSR1), (1, signal.SIGHUP)])
def test_a_signal_stops_all_at_one_step(classifier, process, number):
    c = classifier
    with Job(2, c.plan, c.exported.new_path("out"), launcher=mpiexec(), data=c.data, steps=FOREVER) as job:
        job.signal_when_running(process, number)
        assert f"stopped by {'Ctrl-C' if number == signal.SIGINT else number.name}" in job.error()
    wait_until((job.out / "stopped.safetensors").exists)
    assert_kept(c, job.out, 2)


@pytest.mark.parametrize(
    ("library", "message"),
    [("libmpi_abi.so.1", "has neither Open MPI's binary interface nor MPICH's"), ("absent", "MPICH cannot be loaded")],
)
def test_an_unusable_library_is_refused(classifier, tmp_path, library, message):
    command = [LOCKSTEP, "run", classifier.plan, "--data", classifier.data, "--out", tmp_path / "out"]
    settings = {"LOCKSTEP_MPI_LIBRARY": str(environment("mpich") / "lib" / library), "PMI_RANK": "0", "PMI_SIZE": "2"}
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 1 and message in done.stderr, done.stderr
