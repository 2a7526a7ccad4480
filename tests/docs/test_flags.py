"""Every flag that the docs name is in `--help`. This covers synopses, prose, and the commands that need a GPU."""

import functools
import re

from tests.docs.pages import PAGES
from tests.harness import lockstep

SUBCOMMANDS = "compile", "run", "inspect", "devices"
# Prose names these on their own, but they belong to other programs.
FOREIGN = {"--bind-to", "--mpi", "--rehearse"}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text))


@functools.cache
def flags_of(subcommand):
    return flags_in(lockstep(subcommand, "--help").stdout)


def test_each_command_has_the_flags_that_it_is_shown_with():
    shown = []
    for page in PAGES.values():
        for line in [line for block in page.blocks for line in block.commands()] + page.spans:
            if found := re.search(r"(?:^|[ /])lockstep ([a-z]+)(.*)", line) or re.match(r"(compile|run)( --.*)", line):
                shown.append((page, *found.groups()))
    assert len(shown) > 30
    assert {subcommand for _, subcommand, _ in shown} == set(SUBCOMMANDS)
    assert [(page, flag) for page, name, rest in shown for flag in flags_in(rest) - flags_of(name)] == []


def test_a_flag_on_its_own_belongs_to_some_command():
    known = FOREIGN.union(*map(flags_of, SUBCOMMANDS))
    named = [(page, span) for page in PAGES.values() for span in page.spans if span.startswith("--")]
    assert len(named) > 50
    assert [(page, flag) for page, span in named for flag in flags_in(span) - known] == []
