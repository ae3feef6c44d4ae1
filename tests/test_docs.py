"""The docs' links lead somewhere, and the API reference matches the source."""

import collections
import functools
import importlib
import itertools
import json
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

from docs import make_reference

ROOT = Path(__file__).parents[1]
PAGES = sorted(
    [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md"), *ROOT.glob("experiments/**/*.md")]
)
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def parse(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown"]
        text = "\n\n".join("".join(cell["source"]) for cell in cells)
    return MarkdownIt("commonmark").enable("table").parse(text)


@functools.cache
def anchors(page):
    """As GitHub makes them: lower case, no punctuation, hyphens for spaces, and a number on each repeat."""
    found, repeats = set(), collections.Counter()
    for opening, inline in itertools.pairwise(parse(page)):
        if opening.type == "heading_open":
            title = "".join(child.content for child in inline.children)
            slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            found.add(f"{slug}-{repeats[slug]}" if repeats[slug] else slug)
            repeats[slug] += 1
    return found


def broken_links(page):
    spans = [span for block in parse(page) for span in block.children or ()]
    for link in filter(None, (span.attrGet("href") or span.attrGet("src") for span in spans)):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = (page.parent / unquote(url.path)).resolve() if url.path else page
        if not target.exists() or (url.fragment and unquote(url.fragment) not in anchors(target)):
            yield link


def test_every_relative_link_and_anchor_resolves():
    broken = [f"{page.relative_to(ROOT)}: {link}" for page in PAGES + NOTEBOOKS for link in broken_links(page)]
    assert not broken, "\n".join(broken)


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `b_c`, d\n\n[1](#a-b_c-d) [2](page.md#a) ![3](gone.png) `[4](code.md)` [5](https://example.com/x)\n\n"
        "| Table |\n| --- |\n| [6](cell.md) |\n"
    )
    assert list(broken_links(page)) == ["page.md#a", "gone.png", "cell.md"]


def test_every_public_name_has_a_docstring():
    assert list(make_reference.undocumented()) == []


def test_the_reference_is_up_to_date():
    is_current = make_reference.PAGE.read_text(encoding="utf-8") == make_reference.page()
    assert is_current, "Run `python3 run.py docs`."


def test_the_reference_has_every_name_that_python_exports():
    page = make_reference.page()
    for package, definitions in make_reference.public_api().items():
        assert [definition.name for definition in definitions] == importlib.import_module(package).__all__
        assert [one.name for one in definitions if f"\n### {one.name}\n" not in page] == []


def test_the_index_lists_every_page_notebook_and_experiment():
    index = (ROOT / "docs" / "README.md").read_text(encoding="utf-8")
    listed = {(ROOT / "docs" / link).resolve() for link in re.findall(r"\]\(([^)#]+)", index)}
    wanted = {*ROOT.glob("docs/*.md"), *NOTEBOOKS, *ROOT.glob("experiments/*/README.md")} - {
        ROOT / "docs" / "README.md"
    }
    assert {path.resolve() for path in wanted} <= listed
