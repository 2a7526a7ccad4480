"""Runs collectives_test.cc under each launcher."""

import os
import subprocess
import tempfile

import pytest

from tests.mpi.jobs import ONE_MACHINE, PATIENCE, mpiexec

PROGRAM = os.environ.get("LOCKSTEP_COLLECTIVES_TEST", "bazel-bin/tests/mpi/collectives_test")


@pytest.mark.parametrize("library", ["open_mpi", "mpich"])
def test_collectives_and_lanes(library):
    launcher = ONE_MACHINE if library == "open_mpi" else mpiexec()
    # GoogleTest's files under Bazel are for one process.
    env = {
        key: value for key, value in os.environ.items() if key not in ("XML_OUTPUT_FILE", "TEST_PREMATURE_EXIT_FILE")
    }
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        command = [*map(str, launcher), "-n", "4", PROGRAM, "--gtest_color=no"]
        done = subprocess.run(command, env=env | {"TMPDIR": scratch}, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("[  PASSED  ] 1 test") == 4
