"""Reads what the commands print and write."""

import re
from inspect import getsourcelines
from pathlib import Path

from tests.harness import flags, lockstep


def table(report, title):
    """The rows under the heading that begins with `title`, as dicts by column."""
    (section,) = [part for part in report.split("\n\n") if part.startswith(title)]
    header, *rows = (re.split(r" {2,}", line.strip()) for line in section.splitlines()[1:])
    # A row leaves out the empty cells at its end. A line of one cell is a note.
    return [dict(zip(header, row, strict=False)) for row in rows if len(row) > 1]


def inspect(path, **options):
    return lockstep("inspect", path, *flags(options)).stdout


def collectives(plan):
    return table(inspect(plan), "Collectives")


def gathers(plan):
    return [row for row in collectives(plan) if "gather" in row["kind"]]


def assert_gathers_only_row_counts(plan):
    """To select by a mask, ranks exchange one int64 a row: how many of its elements were picked."""
    assert [row["size"] for row in gathers(plan)] == ["batch*8 B"]


def memory_used(done):
    """The peak and the reserved memory of each device, from a finished `lockstep run`."""
    found = re.findall(r"^\w+:\d+: peak memory (\S+ \w+), reserved (\S+ \w+)", done.stderr, re.MULTILINE)
    assert found, done.stderr
    return found


def line_of(function, text):
    """The place of `text` in a function's source, as FILE:LINE."""
    lines, first = getsourcelines(function)
    (offset,) = [offset for offset, line in enumerate(lines) if text in line]
    return f"{Path(function.__code__.co_filename).name}:{first + offset}"


def bits(results):
    """All that a training run computed, to be compared with ==."""
    return results.losses, (results.folder / "model.safetensors").read_bytes()


def size_of(text):
    """Such as "1.5 KiB", in bytes."""
    number, unit = text.split()
    return float(number) * 1024 ** ["B", "KiB", "MiB", "GiB"].index(unit)


def forecast(plan, **options):
    """The first device's peak and its parts, in bytes."""
    report = inspect(plan, **options)
    row = {**table(report, "Bytes at that peak")[0], "peak": table(report, "Peak memory")[0]["in bytes"]}
    return {column: int(cell.replace(",", "")) for column, cell in row.items() if column != "device"}
