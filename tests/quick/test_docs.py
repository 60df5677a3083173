"""The manual's links lead somewhere, and its commands exist."""

import re
import shlex
from urllib.parse import unquote, urlsplit

import pytest
from typer.main import get_command

from tests.support.manual import PAGES, blocks, quoted_output, tokens
from tests.support.workspace import ROOT
from zeromatrix.cli import app

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def anchors(page):
    """As GitHub makes them."""
    found = tokens(page)
    titles = [found[at + 1].content for at, each in enumerate(found) if each.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    inline = (child for each in tokens(page) for child in each.children or ())
    addresses = (urlsplit(address) for each in inline if (address := each.attrs.get("href") or each.attrs.get("src")))
    return [
        ((page.parent / unquote(each.path)).resolve() if each.path else page, each.fragment)
        for each in addresses
        if not each.scheme
    ]


def is_there(path, anchor):
    return path.exists() and (not anchor or anchor in anchors(path))


@every_page
def test_links_lead_somewhere(page):
    assert [link for link in links(page) if not is_there(*link)] == []


def test_the_readme_links_to_every_page():
    assert set(ROOT.glob("docs/*.md")) - {path for path, _ in links(ROOT / "README.md")} == set()


def test_the_pages_that_the_source_names_exist():
    folders = ("zeromatrix", "probe", "bench", "releases")
    files = [
        ROOT / "matrix.yaml",
        ROOT / "noxfile.py",
        *(each for name in folders for each in ROOT.glob(f"{name}/**/*.py")),
    ]
    named = {each for file in files for each in re.findall(r"\b(docs/[\w-]+\.md)(?:#([\w-]+))?", file.read_text())}
    assert named and [(path, anchor) for path, anchor in named if not is_there(ROOT / path, anchor)] == []


@every_page
def test_commands_and_their_options_exist(page):
    commands = get_command(app).commands
    code = "\n".join(block.content for block in blocks(page, "sh", "console")).replace("\\\n", " ")
    for line in re.findall(r"(?m)(?:^|^\$ |&& )zeromatrix ([^&\n]*)", code):
        name, *words = shlex.split(line.partition(" -- ")[0], comments=True)
        known = {option for each in commands[name].params for option in each.opts}
        assert {word for word in words if word.startswith("-")} <= known, line


def test_the_readme_quotes_only_commands_that_the_tutorial_runs():
    code = "".join(block.content for block in blocks(ROOT / "docs/tutorial.md", "sh"))
    assert set(quoted_output(ROOT / "README.md")) <= {line.removesuffix("  # exits 1") for line in code.splitlines()}
