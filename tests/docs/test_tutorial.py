"""Follows the tutorial from top to bottom, in one folder.

A Python block is saved under the name in its first line, and a shell block is run. Any other block quotes the output of
the shell block before it: its lines must appear there in order, and `...` stands for any part of a line.
"""

import json
import re

import pytest

from tests.docs.pages import TUTORIAL
from tests.harness import Results


def first_missing(quote, output):
    """The first line of the quote that the output lacks, if there is one. Spacing does not count."""
    unread = (" ".join(line.split()) for line in output.splitlines())
    for line in filter(str.strip, quote.splitlines()):
        pattern = ".*".join(map(re.escape, " ".join(line.split()).split("...")))
        if not any(re.fullmatch(pattern, candidate) for candidate in unread):
            return line
    return None


def test_a_wrong_quote_is_noticed():
    output = "  %1 = ls.exp %0 : f32[n]\n  %2 = ls.neg %1 : f32[n]\n"
    assert first_missing("... ls.exp ... f32[n]\n...  ls.neg ...", output) is None
    assert first_missing("... ls.exp ... f32[m]", output) == "... ls.exp ... f32[m]"
    assert first_missing("... ls.neg ...\n... ls.exp ...", output) == "... ls.exp ..."


def test_the_tutorial(shell, tmp_path):
    assert {block.language for block in TUTORIAL.blocks} == {"python", "sh", "mlir", "text"}
    output = ""
    for block in TUTORIAL.blocks:
        if block.language == "python":
            (tmp_path / block.text.splitlines()[0].removeprefix("# ")).write_text(block.text)
        elif block.language == "sh":
            done = shell(block.text)
            output = done.stdout
            assert done.returncode == 0, f"{block.place}:\n{output}"
        else:
            assert first_missing(block.text, output) is None, f"{block.place}:\n{output}"

    # What the prose says of the results.
    resumed, alone = Results(tmp_path / "results"), Results(tmp_path / "alone")
    assert [row["step"] for row in resumed.metrics] == [row["step"] for row in alone.metrics]
    assert resumed.losses == pytest.approx(alone.losses, abs=1e-4)
    assert json.loads((tmp_path / "scores/summary.json").read_text())["accuracy"] > 0.95
