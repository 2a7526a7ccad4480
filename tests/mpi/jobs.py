"""Runs `lockstep run` under mpirun or mpiexec, on this machine."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from tests.harness import LOCKSTEP, Results, flags


def environment(name):
    """The folder of one of tools/environments."""
    given = os.environ.get(f"LOCKSTEP_{name.upper()}_ENV")
    return Path(given or subprocess.check_output(["tools/environment", name], text=True).strip())


CPP_ENV = environment("cpp")
MPIRUN = [CPP_ENV / "bin/mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "pml", "ob1"]
ONE_MACHINE = [*MPIRUN, "--mca", "btl", "self,sm"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]  # any free port
PATIENCE = 60  # seconds, after which a job counts as hung


def mpiexec():
    """MPICH's launcher."""
    return [environment("mpich") / "bin/mpiexec", "-hosts", "127.0.0.1", "-genv", "UCX_TLS", "self,sm"]


def descendants(pid):
    """Parents come before their children."""
    found = []
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in map(int, children.read_text().split()):
                found += [child, *descendants(child)]
    return found


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


class Job:
    """Use it in a `with`. `changes` gives some processes, by number, other options, another plan or a host."""

    def __init__(self, processes, plan, out, changes=None, launcher=ONE_MACHINE, **options):
        self.out = out
        command = list(launcher)
        for process in range(processes):
            own = {"plan": plan, "out": out, **options, **(changes or {}).get(process, {})}
            host = ["--host", own.pop("host")] if "host" in own else []
            command += [*([":"] if process else []), "-n", 1, *host, LOCKSTEP, "run", own.pop("plan"), *flags(own)]
        # Open MPI's own files go here; pytest's folders have too long a name for some of them.
        self.scratch = tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
        self.log = out.with_suffix(".log")
        with self.log.open("w") as log:
            self.mpirun = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, "TMPDIR": self.scratch.name},
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.mpirun.poll() is None:
            for pid in self.pids().values():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self.mpirun.terminate()
            try:
                self.mpirun.wait(5)
            except subprocess.TimeoutExpired:
                self.mpirun.kill()
        self.scratch.cleanup()

    def pids(self):
        """Of the job's processes, by number."""
        found = {}
        for pid in descendants(self.mpirun.pid):
            with contextlib.suppress(OSError):
                for entry in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                    if entry.startswith((b"OMPI_COMM_WORLD_RANK=", b"PMI_RANK=")):
                        found.setdefault(int(entry.partition(b"=")[2]), pid)
        return found

    def signal_when_running(self, process, number):
        """Signals a process, or with None mpirun itself. Returns the pids of all the processes."""
        metrics = self.out / "metrics.jsonl"
        wait_until(lambda: self.mpirun.poll() is not None or (metrics.exists() and metrics.stat().st_size > 0))
        assert self.mpirun.poll() is None, self.log.read_text()
        pids = self.pids()
        os.kill(self.mpirun.pid if process is None else pids[process], number)
        return list(pids.values())

    def results(self):
        assert self.mpirun.wait(PATIENCE) == 0, self.log.read_text()
        return Results(self.out)

    def failure(self):
        """All that the failed job printed."""
        assert self.mpirun.wait(PATIENCE) != 0, self.log.read_text()
        return self.log.read_text()

    def error(self):
        """The one error of a failed job, and whatever follows it."""
        text = self.failure()
        assert text.count("error: ") == 1, text
        return text.partition("error: ")[2]


def run(exported, processes, plan, data, **options):
    with Job(processes, plan, exported.new_path("out"), data=data, **options) as job:
        return job.results()


def error_of(exported, processes, plan, data, **options):
    with Job(processes, plan, exported.new_path("out"), data=data, **options) as job:
        return job.error()


def write_own(exported, batches_by_process):
    """Returns the value for --data."""
    folder = exported.new_path("shards")
    for process, batches in enumerate(batches_by_process):
        exported.write(batches, folder / str(process))
    return folder / "{rank}"


def steps_of(batches_by_process):
    """For each step of an epoch, the batches of the processes that still have data."""
    return [[batch for batch in step if batch] for step in itertools.zip_longest(*batches_by_process)]


def joined(batches):
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
