"""The documentation's Python blocks run, and its relative links resolve."""

import logging
import re
from pathlib import Path

import pytest
from helpers import ROOT

from subcat_torch.data.synthetic import write_textures

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("benchmarks/*.md")])
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
LINK_TARGET = re.compile(r"\]\((?![a-z]+:)([^)]+)\)")
HEADING = re.compile(r"^#+ (.+)$", re.MULTILINE)


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def list_python_blocks(page):
    """Return the blocks, padded with newlines so that tracebacks give the page's line numbers."""
    text = page.read_text("utf-8")
    return [
        "\n" * text.count("\n", 0, match.start(2)) + match[2]
        for match in CODE_BLOCK.finditer(text)
        if match[1] in ("python", "py")
    ]


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def list_anchors(page):
    """Return the anchors that GitHub derives from the page's headings."""
    headings = HEADING.findall(read_prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def list_links(page):
    """Return the path and the anchor of each relative link."""
    targets = (target.partition("#") for target in LINK_TARGET.findall(read_prose(page)))
    return [
        ((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in targets
    ]


@pytest.mark.parametrize("page", list(filter(list_python_blocks, PAGES)), ids=get_page_id)
def test_python_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(logging.root, "handlers", list(logging.root.handlers))
    # A smaller version of what `subcat demo textures` writes. No names are injected.
    write_textures(Path("textures"), per_class=8, side=48)
    namespace = {}
    for block in list_python_blocks(page):
        exec(compile(block, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_relative_links_resolve(page):
    broken_links = [
        f"{path}#{anchor}"
        for path, anchor in list_links(page)
        if not path.exists() or (anchor and anchor not in list_anchors(path))
    ]
    assert not broken_links


def test_readme_links_every_page():
    linked_paths = {path for path, _ in list_links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/**/*.md")) <= linked_paths
