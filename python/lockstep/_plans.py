"""Compiles archives to plans, and keeps those by content.

A plan here holds no weights, so a model that has trained, or started from another seed, finds the same one.
"""

import atexit
import contextlib
import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
import warnings
import zipfile
from pathlib import Path

import torch

from lockstep import _export, _files
from lockstep._errors import Error

_KEPT = 100


@functools.cache
def _compiler_identity(command: Path) -> bytes:
    """A plan also depends on what the processor can do."""
    features = re.search(rb"^flags.*", Path("/proc/cpuinfo").read_bytes(), re.MULTILINE)
    return hashlib.sha256(command.read_bytes()).digest() + (features[0] if features else b"")


def _key(archive: Path, recipe: str) -> str:
    digest = hashlib.sha256(_compiler_identity(_files.command()) + recipe.encode())
    with zipfile.ZipFile(archive) as contents:
        for entry in sorted(contents.namelist()):
            name = entry.partition("/")[2]
            if name.startswith(("models/", "data/constants/")) or name.endswith("_weights_config.json"):
                digest.update(hashlib.sha256(name.encode() + contents.read(entry)).digest())
    return digest.hexdigest()[:32]


def _folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("LOCKSTEP_CACHE") or Path(caches, "lockstep")).absolute() / "plans"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Plans hold machine code, so another user's folder will not do.
        if folder.stat().st_uid == os.getuid() and os.access(folder, os.W_OK):
            return folder
    folder = Path(tempfile.mkdtemp(prefix="lockstep-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _lockstep(*words: str | Path, cwd: Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [_files.command(), *words], cwd=cwd, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
    )


def _drop_oldest(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Another process may be at it too.
        for plan in sorted(folder.glob("*.plan"), key=os.path.getmtime)[:-_KEPT]:
            plan.unlink()
            plan.with_suffix(".log").unlink()


def plan_for(program: torch.export.ExportedProgram, recipe: str) -> Path:
    with tempfile.TemporaryDirectory(prefix="lockstep-") as name:
        scratch = Path(name)
        _export.write(program, scratch / "model.pt2")
        plan = _folder() / f"{_key(scratch / 'model.pt2', recipe)}.plan"
        log = plan.with_suffix(".log")
        if log.exists() and _lockstep("inspect", plan, cwd=scratch).returncode == 0:
            plan.touch()
            said = log.read_text(encoding="utf-8")
        else:
            (scratch / "recipe").write_text(recipe, encoding="utf-8")
            done = _lockstep("compile", "model.pt2", "-o", plan, "--config", "recipe", "--no-weights", cwd=scratch)
            # Neither file is the user's.
            said = re.sub(
                r"^(model\.pt2: )?(error|warning): (recipe:\d+: |cannot import model\.pt2: )?",
                "",
                done.stderr.strip(),
                flags=re.MULTILINE,
            )
            if done.returncode != 0:
                raise Error(said or f"the compiler ended with status {done.returncode}")
            log.write_text(said, encoding="utf-8")
            _drop_oldest(plan.parent)
    if said:
        warnings.warn(said, stacklevel=2)
    return plan
