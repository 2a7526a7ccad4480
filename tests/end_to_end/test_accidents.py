"""What happens to a run from outside costs no trained weights, and never changes what it trains on."""

import contextlib
import os
import re
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.end_to_end.wrappers import Classifier, labelled
from tests.harness import LOCKSTEP, Exported, Results, flags, lockstep, refusal

FOREVER = 10**9


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    exported = Exported(tmp_path_factory.mktemp("linear"), Classifier(nn.Linear(300, 3)), labelled(4, 300, classes=3))
    return exported, exported.compile(lr=0.01)


class Run:
    """A run on its own copies of the plan and the data, which a test may spoil."""

    def __init__(self, linear, folder, form):
        self.exported, self.folder, self.out, self.plan = linear[0], folder, folder / "out", folder / "plan"
        shutil.copyfile(linear[1], self.plan)
        self.batches, self.form = [labelled(8, 300, classes=3) for _ in range(4)], form
        self.options = {"batch_size": 8} if form == "arrays" else {}
        self.data = self.write("data")
        self.file = self.data if form == "arrays" else self.data / "00002.safetensors"
        self.clean = ["run", linear[1], "--data", self.write("clean"), *flags(self.options)]

    def write(self, name):
        path = self.folder / name
        if self.form == "folder":
            shutil.rmtree(path, ignore_errors=True)
            return self.exported.write(self.batches, path)
        save_file({key: torch.cat([batch[key] for batch in self.batches]) for key in self.batches[0]}, path)
        return path

    def words(self, **options):
        return ["run", self.plan, *flags({"data": self.data, "out": self.out, **self.options, **options})]

    @contextlib.contextmanager
    def going(self, before=None, **options):
        command = list(map(str, [LOCKSTEP, *self.words(**{"steps": FOREVER, **options})]))
        with subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, cwd=self.folder, preexec_fn=before
        ) as process:
            try:
                self.assert_goes_on(process)
                yield process
            finally:
                process.kill()

    def assert_goes_on(self, process):
        def size():
            return metrics.stat().st_size if metrics.exists() else 0

        metrics = self.out / "metrics.jsonl"
        goal = size() + 2000
        wait_until(lambda: process.poll() is not None or size() > goal)
        assert process.poll() is None, process.stderr.read()

    def assert_trained(self, path, steps):
        """The weights must be those of an undisturbed run."""
        out = self.exported.new_path("out")
        lockstep(*self.clean, "--steps", steps, "--out", out)
        assert Path(path).read_bytes() == (out / "model.safetensors").read_bytes()

    def stopped(self, process):
        """Checks the weights that its message points to, and returns that."""
        message = process.communicate(timeout=60)[1]
        assert process.returncode == 1, message
        steps, path = re.search(r"the weights after step (\d+) are in (\S+)", message).groups()
        self.assert_trained(path, steps)
        return message


@pytest.fixture
def run(linear, tmp_path):
    return Run(linear, tmp_path, "arrays")


@pytest.fixture(params=["arrays", "folder"])
def any_run(linear, tmp_path, request):
    return Run(linear, tmp_path, request.param)


@pytest.mark.parametrize("name", ["SIGHUP", "SIGQUIT", "SIGUSR2", "SIGXCPU", "SIGALRM"])
def test_signals(run, name):
    with run.going(lambda: signal.signal(signal.Signals[name], signal.SIG_DFL)) as process:
        process.send_signal(signal.Signals[name])
        assert f"stopped by {name}" in run.stopped(process)


def test_nohup_and_a_reader_that_leaves(run):
    with run.going(lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)) as process:
        process.send_signal(signal.SIGHUP)
        run.assert_goes_on(process)
        process.stderr.close()
        process.terminate()
        assert process.wait(60) == 1
    run.assert_trained(run.out / "stopped.safetensors", len(Results(run.out).metrics))


@pytest.mark.parametrize("streams", [(2,), (0, 1, 2)])
def test_closed_streams(run, streams):
    command = list(map(str, [LOCKSTEP, *run.words(steps=5)]))
    subprocess.run(command, preexec_fn=lambda: list(map(os.close, streams)), check=True)
    assert len(Results(run.out).metrics) == 5
    run.assert_trained(run.out / "model.safetensors", 5)


@pytest.mark.parametrize("change", ["emptied", "rewritten"])
def test_data_that_changes(any_run, change):
    with any_run.going() as process:
        with any_run.file.open("r+b") as file:
            if change == "emptied":
                file.truncate()
            else:
                file.seek(-400, os.SEEK_END)
                file.write(bytes(400))
        assert f"{any_run.file} changed" in any_run.stopped(process)


def test_accidents_that_change_nothing(any_run):
    with any_run.going() as process:
        os.truncate(any_run.plan, 0)
        any_run.file.touch()
        any_run.assert_goes_on(process)
        shutil.copyfile(any_run.file, any_run.folder / "copy")
        (any_run.folder / "copy").rename(any_run.file)
        any_run.assert_goes_on(process)
        process.terminate()
        assert "stopped by SIGTERM" in any_run.stopped(process)


def test_the_clock_saves_a_run_that_is_killed(run):
    with run.going(checkpoint_seconds=1):
        wait_until(lambda: list(run.out.glob("checkpoints/step-*")))
    steps = int(max(run.out.glob("checkpoints/step-*")).name.removeprefix("step-"))
    assert f"Resuming after step {steps}" in lockstep(*run.words(steps=steps + 2, resume=True)).stderr
    run.assert_trained(run.out / "model.safetensors", steps + 2)


def test_a_folder_that_goes_away(run):
    with run.going() as process:
        run.out.rename(run.folder / "moved")
        process.terminate()
        rescue, steps = re.search(r"--resume with --out (\S+) .* step (\d+)", run.stopped(process)).groups()
    assert Path(rescue).parent == run.folder
    lockstep(*run.words(out=rescue, steps=int(steps) + 2, resume=True))
    run.assert_trained(Path(rescue, "model.safetensors"), int(steps) + 2)


def test_a_last_write_that_fails(run):
    with run.going(steps=20_000) as process:
        process.send_signal(signal.SIGSTOP)
        for name in "model.safetensors", "checkpoints":
            (run.out / name).write_text("mine")
        process.send_signal(signal.SIGCONT)
        message = process.communicate(timeout=60)[1]
    assert process.returncode == 1
    assert (run.out / "model.safetensors").read_text() == (run.out / "checkpoints").read_text() == "mine"
    assert Path(re.search(r"checkpoint of step 20000: .* it is in (\S+) instead", message)[1]).is_dir()
    run.assert_trained(re.search(r"the trained weights are in (\S+) instead", message)[1], 20_000)


def test_metrics_that_fill_the_disk(run):
    with run.going() as process:
        limit = (run.out / "metrics.jsonl").stat().st_size + 20_000
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (limit, limit))
        assert "File too large" in run.stopped(process)


def test_other_data_is_refused_on_resume(any_run):
    lockstep(*any_run.words(steps=2))
    lockstep(*any_run.words(steps=3, resume=True, data=any_run.write("elsewhere")))
    any_run.batches[-1]["x"][-1, -1] += 1
    any_run.write("data")
    message = refusal(*any_run.words(steps=5, resume=True))
    assert "hold other values" in message
    assert "--new-data" in message
    any_run.batches.pop()
    any_run.write("data")
    assert re.search(r"it had (32 rows|4 files), and this has (24 rows|3 files)", refusal(*any_run.words(resume=True)))
    assert len(Results(any_run.out).metrics) == 3

    lockstep(*any_run.words(epochs=1, resume=True, new_data=True))
    assert [row["epoch"] for row in Results(any_run.out).metrics] == [1] * 6
    lockstep(*any_run.words(epochs=2, resume=True))


@pytest.mark.parametrize("options", [{}, {"checkpoint_every": 1}])
def test_bad_data_may_be_mended(any_run, options):
    first, last = any_run.batches[0]["x"], any_run.batches[-1]["y"]
    label, value, last[0] = last[0].item(), first[0, 0].item(), 3
    any_run.write("data")
    assert "step 4" in refusal(*any_run.words(steps=6, **options))
    first[0, 0], last[0] = value + 1, label
    any_run.write("data")
    assert "that the run had taken" in refusal(*any_run.words(steps=6, resume=True))
    first[0, 0] = value
    any_run.write("data")
    lockstep(*any_run.words(steps=6, resume=True))
    any_run.assert_trained(any_run.out / "model.safetensors", 6)


def test_an_evaluation_that_was_cut_short_is_made_up(run):
    options = {"eval_plan": run.exported.compile(eval=True), "eval_data": run.data, "resume": True}
    lockstep(*run.words(epochs=2, **options))
    log = run.out / "eval.jsonl"
    whole = log.read_text()
    log.write_text(whole.splitlines(keepends=True)[0])
    lockstep(*run.words(epochs=2, **options))
    assert log.read_text() == whole


def test_torchrun_is_refused_unless_it_starts_one_process(run, monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "none", "RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert "torchrun started 2 processes" in refusal(*run.words())
    monkeypatch.setenv("WORLD_SIZE", "1")
    lockstep(*run.words())
    assert load_file(run.out / "model.safetensors")


@pytest.mark.parametrize("command", ["compile", "inspect", "run"])
def test_too_little_memory_is_an_error(run, command):
    """Searches for the least `ulimit -v` that will do, so that the failures come at many places."""
    results = run.folder / "results"
    words = {
        "compile": ["compile", run.exported.archive, "-o", results / "plan"],
        "inspect": ["inspect", run.plan, "--html", results / "page"],
        "run": run.words(out=results / "out"),
    }[command]

    def attempt(kibibytes):
        shutil.rmtree(results, ignore_errors=True)
        results.mkdir()
        limited = ["bash", "-c", f'ulimit -v {kibibytes}; exec "$@"', "", LOCKSTEP, *map(str, words)]
        return subprocess.run(limited, capture_output=True, text=True, timeout=60, env={"OMP_NUM_THREADS": "2"})

    low, high = 2**16, 2**20
    assert attempt(high).returncode == 0
    while high - low > 256:
        done = attempt(middle := (low + high) // 2)
        low, high = (middle, high) if done.returncode else (low, middle)
        # With 127, the system could not even load the command.
        assert done.returncode in (0, 1, 127), done.stderr
        if done.returncode == 1:
            assert re.search("memory|thread|do not fit", done.stderr, re.IGNORECASE), done.stderr
            assert not [
                path for path in results.rglob("*") if path.name in ("plan", "page") or path.suffix == ".partial"
            ]
