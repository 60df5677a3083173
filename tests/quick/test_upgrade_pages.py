"""The answer of `upgrade` and `compare`, in the terminal, in Markdown and in a real browser."""

from dataclasses import replace

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

from tests.quick.test_pages import NASTY, QUIET
from tests.support.stored import a_break, store
from tests.support.trajectories import conditions, steps
from tests.support.workspace import tool
from zeromatrix.pages import upgrade_page
from zeromatrix.pages.output import Output
from zeromatrix.verdict.answer import Culprit, SearchResult
from zeromatrix.verdict.compare import compare

TITLES = ["Training: no-go", "Checkpoints: go", "Compile: no-go", "Cost: go", "Not checked", "Trajectories"]


@pytest.fixture
def compared(work):
    work.matrix({"old": ["a"], "new": ["b"]})
    store(work, "cpu-zero2(old)", trajectory=steps(), conditions=conditions(), packages={"deepspeed": "1", "six": "1"})
    store(
        work,
        "cpu-zero2(new)",
        breaks=[a_break(3, reason=NASTY)],
        trajectory=steps(used_norm=0.5),
        conditions=conditions(setting="1.0"),
        packages={"deepspeed": "2", "six": "2"},
    )
    work.out = work.run("compare", "old", "new", expect=1).out
    return work


def test_the_terminal_starts_with_the_verdict_and_its_reason_and_ends_with_the_packages(compared):
    lines = compared.out.splitlines()
    assert lines[0] == "Verdict: no-go from old to new"
    assert "the gradient norm after clipping is 1.05 against OLD's 2.1 at step 1, a steady factor of 0.5" in lines[1]
    assert "gradient_clipping from 0.0 to 1.0" in compared.out and lines[-1].split() == ["six", "|", "1", "|", "2"]


def test_the_markdown_has_the_same_order_and_keeps_text_as_text(compared):
    tokens = MarkdownIt().enable("table").parse((compared.results / "upgrade.md").read_text())
    titles = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    assert titles == ["Verdict: no-go from old to new", *TITLES, "Packages"]
    inline = [child for token in tokens for child in token.children or []]
    assert any(NASTY in child.content for child in inline if child.type == "text")
    assert not {"html_inline", "code_inline", "link_open"} & {child.type for child in inline}
    assert [token.content.count("  line [") for token in tokens if token.info == "mermaid"] == [2] * 5


@pytest.mark.parametrize("width", [360, 1200])
def test_the_pages_in_a_browser(compared, width):
    found = SearchResult(
        [Culprit("deepspeed", "1.2", "1.4", "", ["1.3"])], {"deepspeed": "1.2", "six": "2"}, f"# {NASTY}\n"
    )
    answer = compare("old", "new", lambda: compared.project)
    upgrade_page.write(compared.results, replace(answer, search=found))
    compared.run("accept")
    store(compared, "cpu-zero2(old)", breaks=[a_break(3)])
    compared.run("report")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=tool("chromium"), args=QUIET).new_page()
        page.set_viewport_size({"width": width, "height": 700})
        loaded, problems = [], []
        page.on("request", lambda request: loaded.append(request.url))
        page.on("console", lambda message: problems.append(message.text))
        page.goto((compared.results / "upgrade.html").as_uri())
        assert page.locator("h1").inner_text() == "✗ Verdict: no-go from old to new"
        assert page.locator("h2").all_inner_texts() == [*TITLES, "Culprit", "Packages that differ"]
        assert page.locator("header p").bounding_box()["y"] < 300
        assert NASTY in page.inner_text("body") and page.locator("script").count() == 0
        assert "deepspeed 1.4 is the first bad release" in page.inner_text("body")
        clipped = page.get_by_role("img", name="after clipping")
        old, new = (clipped.locator(f".{side} polyline").bounding_box() for side in ("old", "new"))
        assert new["y"] > old["y"] and old["width"] > 150
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert (len(loaded), problems) == (1, [])

        page.goto((compared.results / "index.html").as_uri())
        assert "Verdict: no-go against the baseline" in page.inner_text(".verdict")
        assert "breaks rose from 0 to 1" in page.inner_text(".verdict")


def test_pins_of_an_earlier_answer_do_not_stay(compared):
    pins = Output(compared.results).write("upgrade-requirements.txt", "deepspeed==0\n")
    compared.run("compare", "old", "old")
    assert not pins.exists() and "Verdict: go" in (compared.results / "upgrade.html").read_text()


def test_a_damaged_baseline_does_not_cost_the_page(compared):
    compared.write("results/baseline.csv", "nonsense\n")
    compared.run("report")
    assert "baseline.csv: no header line" in (compared.results / "index.html").read_text()
