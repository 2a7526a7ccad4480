"""What the importer's table holds, and where the files that describe it are."""

import subprocess
from pathlib import Path

from tests.harness import LOCKSTEP_OPT

# Under Bazel this file is a link into the checkout.
SOURCES = Path(__file__).parents[2]


def supported_targets() -> list[str]:
    """The keys of the importer's table, such as "aten.add.Tensor"."""
    return subprocess.run([LOCKSTEP_OPT, "--list-ops"], capture_output=True, text=True, check=True).stdout.split()
