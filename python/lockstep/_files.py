"""Where the package's native parts are: inside it once installed, and otherwise in the checkout's build."""

import functools
import importlib.util
import os
import sys
import sysconfig
import threading
from pathlib import Path
from typing import Any

from lockstep._errors import Error

_PACKAGE = Path(__file__).absolute().parent
_LOADING = threading.Lock()


def _find(installed: str, built: str) -> Path:
    checkout = _PACKAGE.parents[1]
    for path in _PACKAGE / "_bundle" / installed, checkout / "bazel-bin" / built, checkout / built:
        if path.is_file():
            return path
    raise Error("Lockstep is not built; install the package, or run `tools/bazel build //python` in its checkout")


def command() -> Path:
    # Tests name a wrapper.
    return Path(
        os.environ.get("LOCKSTEP_COMPILER") or _find("bin/lockstep-compiler", "tools/lockstep-compiler")
    ).absolute()


def extension() -> Path:
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise Error("Lockstep does not run on a free-threaded build of Python; use the ordinary build")
    name = f"_runtime.{'abi3' if sys.version_info >= (3, 12) else sys.implementation.cache_tag}.so"
    return _find(f"lib/{name}", f"python/native/{name}")


def runtime() -> Any:
    """The module lockstep._runtime. It is loaded on first use, since exporting needs no build."""
    with _LOADING:  # loading it twice ends the process
        return _load_runtime()


@functools.cache
def _load_runtime() -> Any:
    spec = importlib.util.spec_from_file_location("lockstep._runtime", extension())
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
