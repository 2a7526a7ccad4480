"""Writes docs/ops.md from the importer's table.

tools/bazel build //tools:lockstep-opt && tools/python -m tests.ops.write_docs
"""

import textwrap
from itertools import groupby

from tests.ops.table import SOURCES, supported_targets

PAGE = SOURCES / "docs/ops.md"
MARKER = "<!-- The rest is written by tests/ops/write_docs.py. -->\n"


def listing() -> str:
    targets = supported_targets()
    aten = [tuple(target.split(".")[1:]) for target in targets if target.startswith("aten.")]
    names = []
    for name, group in groupby(sorted(aten, key=lambda op: (op[0].strip("_").lower(), op)), key=lambda op: op[0]):
        overloads = [overload for _, overload in group]
        names.append(f"`{name}`" if overloads == ["default"] else f"`{name}` ({', '.join(overloads)})")
    lines = [f"\n## The {len(aten)} ATen overloads\n", "An op without a list of overloads has only `default`.\n"]
    for _, group in groupby(names, key=lambda name: name.strip("`_")[0].lower()):
        lines.append(textwrap.fill(", ".join(group), 100, initial_indent="- ", subsequent_indent="  "))
    others = ", ".join(f"`{target}`" for target in targets if not target.startswith("aten."))
    return "\n".join([*lines, "\n## Other functions\n", textwrap.fill(others, 100), ""])


def current_page() -> str:
    return PAGE.read_text().partition(MARKER)[0] + MARKER + listing()


if __name__ == "__main__":
    PAGE.write_text(current_page())
