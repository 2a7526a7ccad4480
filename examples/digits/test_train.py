import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from tests.harness import LOCKSTEP


def test_reads_97_percent_of_held_out_digits(tmp_path: Path) -> None:
    out = tmp_path / "a folder"
    for earlier in out / "trained" / "model.safetensors", out / "scores" / "summary.json":
        earlier.parent.mkdir(parents=True)
        earlier.write_text("from an earlier run")
    environment = {**os.environ, "LOCKSTEP": str(LOCKSTEP), "LOCKSTEP_PYTHON": sys.executable}
    script = Path(__file__).absolute().with_name("train")
    done = subprocess.run([script, out.name], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    train, held_out = np.load(out / "train.npz"), np.load(out / "held_out.npz")
    assert {image.tobytes() for image in train["image"]}.isdisjoint(image.tobytes() for image in held_out["image"])
    accuracy = (load_file(out / "scores" / "outputs.safetensors")["guess"] == held_out["label"]).mean()
    assert accuracy >= 0.97
    assert abs(json.loads((out / "scores" / "summary.json").read_text())["accuracy"] - accuracy) < 1e-6
    assert abs(float(done.stdout.rsplit("accuracy: ", 1)[1]) - accuracy) < 1e-5
    assert done.stdout.count("$ lockstep ") == 4


def test_the_python_version_does_too() -> None:
    done = subprocess.run([sys.executable, Path(__file__).with_name("in_python.py")], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.rsplit("accuracy: ", 1)[1]) >= 0.97
