"""The folder in which plans, and the verdicts of self-checks, are kept by content."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
from pathlib import Path

_KEPT = 100


@functools.cache
def package_identity() -> bytes:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).digest()


def folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = Path(os.environ.get("LOCKSTEP_CACHE") or Path(caches, "lockstep")).absolute() / "plans"
    with contextlib.suppress(OSError):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Plans hold machine code, so another user's folder will not do.
        if path.stat().st_uid == os.getuid() and os.access(path, os.W_OK):
            return path
    path = Path(tempfile.mkdtemp(prefix="lockstep-"))
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return path


def store(file: Path, text: str) -> None:
    """Writes a note, and drops the oldest of its kind, each with its plan."""
    with contextlib.suppress(OSError):  # The disk may be full, or another process at it too.
        file.write_text(text, encoding="utf-8")
        for old in sorted(file.parent.glob(f"*{file.suffix}"), key=os.path.getmtime)[:-_KEPT]:
            old.with_suffix(".plan").unlink(missing_ok=True)
            old.unlink()
