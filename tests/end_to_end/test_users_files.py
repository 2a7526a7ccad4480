"""No command changes a file that Lockstep did not write, or loses a finished run."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from tests.harness import Results, flags, lockstep, refusal


def contents(folder):
    return {
        path: path.readlink() if path.is_symlink() else path.is_dir() or path.read_bytes() for path in folder.rglob("*")
    }


def assert_refused_untouched(folder, message, *words):
    before = contents(folder)
    assert message in refusal(*words)
    assert contents(folder) == before


@pytest.fixture
def run(convnet, convnet_plan, pictures, tmp_path):
    """The words of a run into this test's folder."""
    data = convnet.write(pictures)
    return lambda **options: ["run", convnet_plan, "--data", data, "--out", tmp_path, *flags(options)]


def test_a_finished_run_resumes_from_its_end(run, tmp_path):
    lockstep(*run(steps=6))
    weights = (tmp_path / "model.safetensors").read_bytes()
    lockstep(*run(steps=3, resume=True))
    assert len(Results(tmp_path).metrics) == 6
    assert (tmp_path / "model.safetensors").read_bytes() == weights
    assert "Resuming after step 6" in lockstep(*run(steps=7, resume=True)).stderr


@pytest.mark.parametrize(("lost", "message"), [("", "has no checkpoint"), ("step-00000006", "after step 6")])
def test_weights_that_no_checkpoint_has_are_kept(run, tmp_path, lost, message):
    lockstep(*run(steps=6, checkpoint_every=3))
    shutil.rmtree(tmp_path / "checkpoints" / lost)
    assert_refused_untouched(tmp_path, message, *run(steps=4, resume=True, weights=tmp_path / "model.safetensors"))


def test_a_run_killed_before_its_first_checkpoint_starts_afresh(run, tmp_path):
    lockstep(*run(steps=6))
    shutil.rmtree(tmp_path / "checkpoints")
    (tmp_path / "model.safetensors").unlink()
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 7, "lo')
    lockstep(*run(steps=2, resume=True))
    assert [row["step"] for row in Results(tmp_path).metrics] == [1, 2]


@pytest.mark.parametrize("resume", [{}, {"resume": True}])
@pytest.mark.parametrize(
    "name",
    [
        "metrics.jsonl",
        "eval.jsonl",
        "model.safetensors",
        "stopped.safetensors",
        "profile.txt",
        "trace.json",
        "tensorboard",
        "checkpoints",
        "checkpoints/step-00000001/notes.txt",
    ],
)
def test_a_run_in_a_folder_of_the_users(run, tmp_path, name, resume):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text('{"step": 1, "loss": 0.5}\n')
    assert_refused_untouched(tmp_path, name.removesuffix("/notes.txt"), *run(profile=True, **resume))


def test_a_link_is_not_written_through(run, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "metrics.jsonl").symlink_to("empty")
    assert_refused_untouched(tmp_path, "metrics.jsonl", *run(resume=True))


def test_weights_that_the_user_put_in_a_runs_folder(run, tmp_path):
    lockstep(*run(steps=2))
    halved = {name: tensor // 2 for name, tensor in Results(tmp_path).weights.items()}
    save_file(halved, tmp_path / "model.safetensors", {"format": "pt"})
    assert_refused_untouched(tmp_path, "model.safetensors", *run(steps=4, resume=True))


def test_the_users_files_among_the_checkpoints(run, tmp_path):
    notes = [tmp_path / name for name in ("checkpoints/best.pt", "tensorboard/notes")]
    for path in notes:
        path.parent.mkdir()
        path.write_text("mine")
    lockstep(*run(steps=1))
    notes.append(tmp_path / "checkpoints/step-00000001/notes")
    notes[-1].write_text("mine")
    lockstep(*run(steps=5, checkpoint_every=1, resume=True))
    assert [path.read_text() for path in notes] == ["mine"] * 3
    assert not (tmp_path / "checkpoints/step-00000002").exists()


@pytest.mark.parametrize("flag", ["-o", "--html", "--json"])
def test_outputs_replace_only_their_own_kind(convnet, convnet_plan, tmp_path, flag):
    words = ["compile", convnet.archive] if flag == "-o" else ["inspect", convnet_plan]
    mine, link, ours = tmp_path / "mine", tmp_path / "link", tmp_path / "ours"
    mine.write_text({"--html": "<!doctype html>\n", "--json": json.dumps({"format": 1})}.get(flag, "lr = 0.1\n"))
    link.symlink_to(mine)
    for path in mine, link:
        assert_refused_untouched(tmp_path, f"would overwrite {path}", *words, flag, path)

    link.unlink()
    link.symlink_to(ours.name)
    ours.touch()
    lockstep(*words, flag, ours)
    first = ours.stat()
    lockstep(*words, flag, link)
    assert link.is_symlink()
    assert ours.stat().st_size == first.st_size > 0
    assert ours.stat().st_ino != first.st_ino


def test_dumps_replace_only_unedited_dumps(convnet, tmp_path):
    def dump(source=convnet.archive, *more):
        return "compile", source, "-o", tmp_path / "plan", "--dump-ir", tmp_path, *more

    weights, notes = tmp_path / "weights.safetensors", tmp_path / "01-notes.mlir"
    save_file({"w": torch.ones(1)}, weights, {"format": "pt"})
    notes.write_text("mine")
    assert_refused_untouched(tmp_path, f"would overwrite {weights}", *dump())

    weights.unlink()
    lockstep(*dump(convnet.archive, "--target", "cuda"))
    (tmp_path / ".lockstep-dumps").unlink()  # as an earlier release leaves the folder
    lockstep(*dump())
    assert not list(tmp_path.glob("*gpu*")), "they would be read with other weights"
    assert notes.read_text() == "mine"
    first = tmp_path / "00-import.mlir"
    lockstep(*dump(first))
    first.write_text(first.read_text() + "// edited\n")
    assert_refused_untouched(tmp_path, f"would overwrite {first}", *dump())
