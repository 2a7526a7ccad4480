"""Reads the code, links and headings of the Markdown pages."""

import collections
import dataclasses
import re
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).absolute().parents[2]


@dataclasses.dataclass(frozen=True)
class Block:
    language: str
    text: str
    place: str

    def commands(self):
        """The `lockstep` command lines. One continues after a backslash, and a synopsis on a line that opens with [."""
        lines = re.sub(r"\\\n|\n(?= +\[)", " ", self.text).splitlines()
        return [line for line in lines if re.match(r"(mpirun .* |\S*/)?lockstep(-opt)? ", line)]


class Page:
    def __init__(self, path):
        self.path, self.name = path, str(path.relative_to(ROOT))
        tokens = MarkdownIt().enable("table").parse(path.read_text())
        inline = [child for token in tokens for child in token.children or ()]
        self.blocks = [
            Block(token.info, token.content, f"{self.name}:{token.map[0] + 1}")
            for token in tokens
            if token.type in ("fence", "code_block")
        ]
        self.spans = [token.content for token in inline if token.type == "code_inline"]
        self.links = [token.attrs[key] for token in inline for key in ("href", "src") if key in token.attrs]
        self.headings = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]

    def __repr__(self):
        return self.name

    def anchors(self):
        """As GitHub makes them. A repeated heading gets a number."""
        slugs = collections.Counter(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in self.headings)
        return {f"{slug}-{copy}" if copy else slug for slug, copies in slugs.items() for copy in range(copies)}


PAGES = {page.name: page for page in map(Page, sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]))}
TUTORIAL = PAGES["docs/tutorial.md"]
