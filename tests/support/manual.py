"""The manual's pages, parsed."""

import re

from markdown_it import MarkdownIt

from tests.support.workspace import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "results/README.md", *sorted(ROOT.glob("docs/*.md"))]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def blocks(page, *languages):
    return [each for each in tokens(page) if each.type == "fence" and each.info in languages]


def quoted_output(page):
    """Each `console` block's command, with the lines under it."""
    return {
        command.removeprefix("$ "): lines
        for command, *lines in (block.content.splitlines() for block in blocks(page, "console"))
    }


def is_quoted_from(lines, output):
    """The lines are in the output, in order. `...` stands for any text."""
    parts = (part.strip() for line in lines for part in line.split("..."))
    return bool(re.search(".*?".join(map(re.escape, filter(None, parts))), output, re.DOTALL))
