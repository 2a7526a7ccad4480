import os
import shlex
import subprocess
import sys
import tempfile

import pytest

from tests.docs.pages import ROOT
from tests.harness import LOCKSTEP, LOCKSTEP_OPT
from tests.mpi.jobs import ONE_MACHINE

# The docs give --bind-to themselves, and Open MPI refuses it twice.
MPIRUN = [word for word in ONE_MACHINE if word not in ("--bind-to", "none")]


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def shell(tmp_path):
    """Runs a script in `tmp_path`, where the programs have the names that the docs use."""
    programs = {"lockstep": [LOCKSTEP], "python": [sys.executable], "mpirun": MPIRUN}
    folder = tmp_path / "bazel-bin/tools"
    folder.mkdir(parents=True)
    for name, words in {**programs, "lockstep-opt": [LOCKSTEP_OPT]}.items():
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
        (folder / name).chmod(0o755)

    # Open MPI's own files go here; pytest's folders have too long a name for some of them.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        settings = {"PATH": f"{folder}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT / "python"), "TMPDIR": scratch}
        yield lambda script: subprocess.run(
            ["bash", "-ec", script],
            cwd=tmp_path,
            env=os.environ | settings,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=120,
        )
