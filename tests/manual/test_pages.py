"""The manual's links lead somewhere, and the messages that it quotes exist."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each).lower().replace(" ", "-") for each in headings}


def links(page):
    """Each local link's file, and its anchor or an empty text."""
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    for file, anchor in links(page):
        assert file.exists() and (not anchor or anchor in anchors(file)), (file.name, anchor)


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    assert set((ROOT / "docs").rglob("*.md")) - {index} <= {file for file, _ in links(index)}


def test_the_quoted_messages_exist():
    sources = (path for top in ("hf_quant", "kernels") for path in (ROOT / top).rglob("*.py"))
    nodes = (node for path in sources for node in ast.walk(ast.parse(path.read_text("utf-8"))))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    tables = prose(ROOT / "docs" / "guides" / "errors.md").partition("\n## ")[2]
    quotes = re.findall(r"^\| `([^`]+)` \|", tables, re.MULTILINE)
    assert quotes and [quote for quote in quotes if quote not in texts] == []
