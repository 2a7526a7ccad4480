"""Compiles archives to plans, and keeps those by content.

A plan here holds no weights, so a model that has trained, or started from another seed, finds the same one.
"""

import functools
import hashlib
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from lockstep import _archive, _cache, _files
from lockstep._errors import Error


@functools.cache
def _compiler_identity(command: Path) -> bytes:
    """A plan also depends on what the processor can do."""
    features = re.search(rb"^flags.*", Path("/proc/cpuinfo").read_bytes(), re.MULTILINE)
    return hashlib.sha256(command.read_bytes()).digest() + (features[0] if features else b"")


def key_of(entries: Mapping[str, bytes], recipe: str) -> str:
    digest = hashlib.sha256(_compiler_identity(_files.command()) + recipe.encode())
    for name in sorted(entries):
        if name.startswith(("models/", "data/constants/", "extra/")) or name.endswith("_weights_config.json"):
            digest.update(hashlib.sha256(name.encode() + entries[name]).digest())
    return digest.hexdigest()[:32]


def _lockstep(*words: str | Path, cwd: Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [_files.command(), *words], cwd=cwd, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
    )


def plan_for(entries: Mapping[str, bytes], recipe: str, flags: Sequence[str] = ()) -> tuple[Path, str]:
    """From an archive's entries. Also gives the compiler's warnings."""
    with tempfile.TemporaryDirectory(prefix="lockstep-") as name:
        scratch = Path(name)
        plan = _cache.folder() / f"{key_of(entries, recipe + ' '.join(flags))}.plan"
        log = plan.with_suffix(".log")
        if (cached := log.exists()) and _lockstep("inspect", plan, cwd=scratch).returncode == 0:
            log.touch()
            said = log.read_text(encoding="utf-8")
        else:
            if cached:
                plan.unlink(missing_ok=True)  # It is damaged, and the command replaces only a plan.
            _archive.write_entries(entries, scratch / "model.pt2")
            (scratch / "recipe").write_text(recipe, encoding="utf-8")
            flags = "--config", "recipe", "--no-weights", "--anonymous-files", *flags
            done = _lockstep("compile", "model.pt2", "-o", plan, *flags, cwd=scratch)
            said = done.stderr.strip()
            if done.returncode != 0:
                raise Error(said or f"the compiler ended with status {done.returncode}")
            _cache.store(log, said)
    return plan, said
