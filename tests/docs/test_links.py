"""Every relative link leads to a file, and every anchor to a heading."""

import os

from tests.docs.pages import PAGES, ROOT


def targets(page):
    """Each relative link, with its file and its anchor."""
    for link in page.links:
        if "://" not in link:
            file, _, anchor = link.partition("#")
            yield link, os.path.relpath(page.path.parent / file, ROOT) if file else page.name, anchor


def test_links_resolve():
    links = [(page, *target) for page in PAGES.values() for target in targets(page)]
    assert len(links) > 50
    broken = [
        f"{page}: {link}"
        for page, link, file, anchor in links
        if not (ROOT / file).exists() or (anchor and anchor not in PAGES[file].anchors())
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert PAGES.keys() - {file for _, file, _ in targets(PAGES["README.md"])} == {"README.md"}
