"""The package under each launcher."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.mpi.jobs import ONE_MACHINE, TORCHRUN, descendants, mpiexec, wait_until

SCRIPT = Path(__file__).with_name("job.py")
IMPORTS = os.pathsep.join([str(SCRIPT.parents[2]), str(SCRIPT.parents[2] / "python")])
PATIENCE = 180  # seconds, after which a job counts as hung


@contextlib.contextmanager
def started(command, **settings):
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        process = subprocess.Popen(
            command,
            env=os.environ | {"TMPDIR": scratch, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": IMPORTS} | settings,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        try:
            yield process
        finally:
            if process.poll() is None:
                for pid in [*descendants(process.pid), process.pid]:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
            process.wait()


def outcome(process):
    output = process.communicate(timeout=PATIENCE)[0]
    return process.returncode, output


def launch(launcher, *words):
    command = {
        "mpirun": lambda: [*ONE_MACHINE, "-n", "2", sys.executable],
        "mpiexec": lambda: [*mpiexec(), "-n", "2", sys.executable],
        "torchrun": lambda: TORCHRUN,
    }[launcher]()
    with started([*command, *words]) as process:
        return outcome(process)


@contextlib.contextmanager
def by_hand(*words, processes=2, absent=()):
    """Sets only the four variables. Nothing ends these processes but themselves."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    settings = {"WORLD_SIZE": str(processes), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(started([sys.executable, *words], RANK=str(rank), **settings))
            for rank in range(processes)
            if rank not in absent
        ]


def assert_done(folder, status, output):
    assert status == 0, output
    assert len(list(folder.glob("done *"))) == 2


@pytest.mark.parametrize("launcher", ["mpirun", "mpiexec", "torchrun"])
def test_two_processes_train_as_one_device(tmp_path, launcher):
    assert_done(tmp_path, *launch(launcher, SCRIPT, tmp_path, "train"))


def test_a_live_model_in_two_processes(tmp_path):
    assert_done(tmp_path, *launch("torchrun", SCRIPT, tmp_path, "live"))


def test_a_mesh_across_two_processes(tmp_path):
    assert_done(tmp_path, *launch("torchrun", SCRIPT, tmp_path, "mesh"))


def test_a_script_with_a_group_under_torchrun(tmp_path):
    assert_done(tmp_path, *launch("torchrun", SCRIPT, tmp_path, "sample", "before"))


@pytest.mark.parametrize("group", ["before", "after"])
def test_a_script_with_a_group_shares_the_first_process_s_store(tmp_path, group):
    with by_hand(SCRIPT, tmp_path, "sample", group) as processes:
        for status, output in [outcome(process) for process in processes]:
            assert_done(tmp_path, status, output)


def test_torchrun_restarts_a_job(tmp_path):
    assert_done(tmp_path, *launch("torchrun", "--max-restarts=1", SCRIPT, tmp_path, "restart"))


@pytest.mark.parametrize(
    ("launcher", "scenario", "message"),
    [
        ("mpirun", "raise 1", "process 1: ValueError: a fault"),
        ("mpirun", "rate 1", "rates [0.5]"),
        ("mpirun", "leave 1", "exit"),
        ("mpiexec", "raise 1", "ValueError: a fault"),
        ("torchrun", "rate 1", "rates [0.5]"),
    ],
)
def test_processes_that_part_ways_all_stop(tmp_path, launcher, scenario, message):
    status, output = launch(launcher, SCRIPT, tmp_path, scenario)
    assert status != 0 and message in output, output


@pytest.mark.parametrize(
    ("fault", "culprit", "message"),
    [
        ("raise", 1, "Error: process 1: ValueError: a fault"),
        ("leave", 0, "Error: process 0: the script exited"),
        ("die", 0, "Error: lost the connection with process 0"),
    ],
)
def test_the_others_stop_without_a_launcher_s_help(tmp_path, fault, culprit, message):
    with by_hand(SCRIPT, tmp_path, f"{fault} {culprit}") as processes:
        status, output = outcome(processes[1 - culprit])
        assert status == 1 and message in output, output
        assert outcome(processes[culprit])[0] == {"raise": 1, "leave": 0, "die": -signal.SIGKILL}[fault]


def test_a_process_leaves_while_another_waits_in_the_script_s_group(tmp_path):
    with by_hand(SCRIPT, tmp_path, "leave 1", "before") as processes:
        assert [outcome(process)[0] for process in processes] == [1, 0]


def test_ctrl_c_on_torchrun(tmp_path):
    with started([*TORCHRUN, SCRIPT, tmp_path, "forever"]) as torchrun:
        wait_until(lambda: torchrun.poll() is not None or len(list(tmp_path.glob("running *"))) == 2)
        torchrun.send_signal(signal.SIGINT)
        status, output = outcome(torchrun)
    assert status != 0 and "KeyboardInterrupt" in output, output
    assert "forcefully" not in output and "terminate called" not in output, output


def test_a_process_stalls():
    """They meet before they join, so that only the exchange is subject to the short timeout."""
    script = """if True:
        import os, signal, torch.distributed, lockstep._job
        torch.distributed.init_process_group("gloo")
        job = lockstep._job.join(3)
        torch.distributed.barrier()
        if job.process == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        job.leave(3, None)  # an exchange that needs no model
    """
    with by_hand("-c", script) as processes:
        status, output = outcome(processes[1])
    assert status == 1 and "Error: process 0 did not answer for 3 s" in output, output


def test_three_processes_hear_of_one_failure(tmp_path):
    with by_hand(SCRIPT, tmp_path, "raise 2", processes=3) as processes:
        for status, output in [outcome(process) for process in processes[:2]]:
            assert status == 1 and "Error: process 2: ValueError: a fault" in output, output


def test_joining_leaves_the_standard_output_alone(tmp_path):
    script = """if True:
        import os, sys, lockstep._job
        os.dup2(os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
        print(lockstep._job.join(60).processes, end="", flush=True)
    """
    with by_hand("-c", script, tmp_path / "said") as processes:
        assert [outcome(process)[0] for process in processes] == [0, 0]
    assert (tmp_path / "said").read_text() == "22"


def test_a_process_never_joins():
    with by_hand("-c", "import lockstep._job; lockstep._job.join(1)", absent=[1]) as (first,):
        status, output = outcome(first)
    assert status == 1 and "Error: cannot join the job at 127.0.0.1:" in output, output


def test_processes_with_nowhere_to_meet_are_refused():
    with started(
        [sys.executable, "-c", "import lockstep._job; lockstep._job.join(1)"], RANK="1", WORLD_SIZE="2"
    ) as one:
        status, output = outcome(one)
    assert status == 1 and "started 2 processes" in output and "MASTER_ADDR" in output, output
