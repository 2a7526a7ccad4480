"""Hatchling's hook: builds the native parts, and puts them in the wheel."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# One wheel serves every Python; see third_party/python.bzl.
_MODULES = [f"//python/native:_runtime.{abi}.so" for abi in ("abi3", "cpython-310", "cpython-311")]


class NativeParts(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="lockstep-wheel-")
        folder = Path(self._scratch.name)
        bundling = runpy.run_path(str(Path(self.root, "tools/release/bundle.py")))
        bundling["bundle"](["//tools:lockstep", "//tools:lockstep-compiler", *_MODULES], folder)
        build_data["force_include"][str(folder)] = "lockstep/_bundle"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-manylinux_2_{bundling['oldest_glibc'](folder)}_x86_64"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
