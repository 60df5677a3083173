import json
import re
from xml.etree import ElementTree

import pytest
from junitparser import JUnitXml
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

from tests.support.rows import a_check
from tests.support.stored import a_break, store
from tests.support.workspace import tool
from zeromatrix.pages import html
from zeromatrix.store.merge import merge

NASTY = "=1+1 <script>alert(1)</script> a|b `c` ::error::d ##[error]e [bold]f [g](h)"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
FILE = "=a|<b>,c.py"


@pytest.fixture
def reported(work):
    work.matrix({"one": ["torch"]}, stages=[1, 2, 3])
    for day, version in enumerate(["0.17", "0.17", "0.18"], 1):
        breaks = [
            a_break(12, reason=NASTY, file=FILE, source=f"print('{NASTY}')"),
            a_break(7, "deepspeed", "runtime/x.py", count=6),
        ]
        store(work, "cpu-zero3(one)", breaks=breaks, deepspeed=version, started=f"2026-01-0{day}T00:00:00.000000Z")
    store(work, "cpu-zero2(one)", "failed", phase="train", error=NASTY, log=f"::error::from the log\n</pre>{NASTY}")
    github = {
        "CI": "true",
        "GITHUB_ACTIONS": "true",
        "GITHUB_WORKSPACE": str(work.folder),
        "GITHUB_STEP_SUMMARY": str(work.folder / "summary"),
    }
    work.log = work.run("report", expect=1, env=github).out
    return work


def commands(log):
    """The workflow commands that GitHub's runner would act on."""
    found, stopped = [], None
    for line in map(str.strip, log.splitlines()):
        if stopped:
            stopped = None if line == f"::{stopped}::" else stopped
        elif line.startswith("::stop-commands::"):
            stopped = line.rpartition(":")[2]
        elif line.startswith("::") or "##[" in line:
            found.append(line)
    return found


def test_text_stays_text_in_the_log(reported):
    error, warning = commands(reported.log)
    assert error == f"::error title=cpu-zero2(one) mlp failed::{NASTY}"
    assert warning == f"::warning file==a|<b>%2Cc.py,line=12,title=Graph break::{NASTY}"
    assert f"cause: {NASTY}" in reported.log and "\x1b" not in reported.log


def test_a_folded_log_cannot_issue_commands(work, index):
    index.add("torch", "1.0", code="print('::error::planted\\n::endgroup::')\nraise ImportError('x')")
    work.matrix({"one": ["torch"]})
    log = work.run("run", expect=1, env={"GITHUB_ACTIONS": "true"}).out
    assert "::error::planted" in log
    assert [re.match(r"::\w+", line)[0] for line in commands(log)] == ["::group", "::endgroup", "::error"]


def test_text_stays_text_in_the_summary(reported):
    tokens = MarkdownIt("commonmark").enable("table").parse((reported.folder / "summary").read_text())
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inline for child in children} == {"text"}
    texts = ["".join(child.content for child in children) for children in inline]
    assert texts.count(NASTY) == 2 and {f"{FILE}:12", "ZeRO-3 graph breaks", "runtime/x.py:7", "6"} <= set(texts)


def test_the_summary_stays_within_githubs_limit(work):
    work.matrix({"one": ["torch"]})
    store(work, "cpu-zero2(one)", breaks=[a_break(line, reason="é" * 300) for line in range(3000)])
    work.run("report", env={"GITHUB_STEP_SUMMARY": str(work.folder / "summary")})
    summary = (work.folder / "summary").read_bytes()
    assert len(summary) <= 1 << 20 and b"3000 breaks" in summary and b"The rest is cut" in summary


def test_text_stays_text_in_a_spreadsheet(reported):
    assert reported.row(stage=2)["error"] == f"'{NASTY}"
    assert reported.row("breaks.csv", owner="user")["file"] == f"'{FILE}"
    tables = [path.read_text() for path in reported.results.rglob("*.csv")]
    assert not [text for text in tables if re.search(r'(^|,)"?=', text, re.MULTILINE)]


def test_badges_and_junit(reported):
    badges = {
        stage: json.loads((reported.results / f"badges/cpu-one-zero{stage}-mlp.json").read_text())
        for stage in (1, 2, 3)
    }
    assert [badge["message"] for badge in badges.values()] == ["not run", "failed", "2"]
    assert badges[3] == {"schemaVersion": 1, "label": "ZeRO-3 graph breaks", "message": "2", "color": "2e7d32"}
    assert (
        ElementTree.parse(reported.results / "badges/cpu-one-zero3-mlp.svg").getroot()[0].text
        == "ZeRO-3 graph breaks: 2"
    )
    (suite,) = JUnitXml.fromfile(str(reported.results / "junit.xml"))
    assert (suite.tests, suite.failures, next(iter(suite)).result[0].message) == (2, 1, NASTY)


@pytest.mark.parametrize(
    ("scheme", "width", "background"), [("light", 1200, "rgb(255, 255, 255)"), ("dark", 360, "rgb(13, 17, 23)")]
)
def test_a_browser_goes_from_the_matrix_to_a_breaks_source_line(reported, scheme, width, background):
    address = (reported.results / "index.html").as_uri()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=tool("chromium"), args=QUIET)
        page = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 700})
        complaints, requests = [], []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: complaints.append(what))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)

        assert [" ".join(text.split()) for text in page.locator(".matrix td").all_inner_texts()] == [
            "– not run",
            "✗ failed in train",
            "✓ passed 2 breaks",
        ]
        source = page.locator("pre.source").first
        assert not source.is_visible()
        page.get_by_role("link", name="passed 2 breaks").click()
        assert source.is_visible() and source.inner_text() == f"print('{NASTY}')"
        shown = page.locator("section:target")
        assert f"{FILE}:12" in shown.inner_text() and "deepspeed 0.17 → 0.18" in shown.inner_text()
        assert (shown.locator("circle").count(), shown.locator("line.version").count()) == (3, 1)

        page.get_by_role("link", name="failed in train").click()
        shown.get_by_text("Log", exact=True).click()
        assert f"</pre>{NASTY}" in shown.inner_text()
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == background
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert (page.locator("script").count(), complaints, requests) == (0, [], [address])
        browser.close()


def test_a_large_matrix_opens_with_its_counts_and_faults_and_is_filtered_without_scripts(work):
    work.matrix({f"s{number}": ["torch"] for number in range(12)}, workloads={"mlp": {}, "transformer": {}})
    for number in range(12):
        versions = {"torch": "2.8.0", "deepspeed": "0.18.2" if number < 3 else NASTY}
        store(work, f"cpu-zero2(s{number})", workload="mlp", **versions)
        store(
            work,
            f"cpu-zero2(s{number})",
            "failed" if number else "passed",
            workload="transformer",
            error="boom",
            **versions,
        )
    work.run("report", expect=1)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=tool("chromium"), args=QUIET)
        page = browser.new_context(java_script_enabled=False).new_page()
        page.goto((work.results / "index.html").as_uri())
        lines = page.locator(".matrix tbody tr:visible")
        assert page.locator(".counts span").all_inner_texts() == ["✗ 11 failed", "✓ 13 passed"]
        assert (page.locator(".faults li:visible").count(), lines.count()) == (10, 24)
        assert "torch 2.8.0, DeepSpeed 0.18.2" in lines.first.inner_text()
        page.get_by_label("failed").check()
        assert lines.count() == 11
        page.get_by_label("0.18.2").check()
        assert [text.split()[0] for text in lines.all_inner_texts()] == ["cpu/s1", "cpu/s2"]
        page.locator(".faults a").first.click()
        assert "boom" in page.locator("section:target").inner_text()
        browser.close()


def test_the_terminal_gives_each_breaking_line_once_and_the_users_first(work):
    work.matrix({"one": ["torch"]}, stages=[1, 2, 3])
    library = [a_break(7, "deepspeed", "x.py", count=9, reason=f"reason {number}") for number in range(9)]
    for stage in (1, 2, 3):
        store(work, f"cpu-zero{stage}(one)", breaks=[*library, *[a_break(12)] * (stage == 3)])
    assert re.findall(r"\d+x .*", work.run("report").out) == [
        "1x mine.py:12 (user) in cpu-zero3(one) mlp",
        "9x x.py:7 (deepspeed) in cpu-zero1(one) mlp and 2 more rows",
    ]


def test_the_terminal_gives_each_warning_once(work):
    work.matrix({"one": ["torch"]}, stages=[0, 1, 2, 3])
    for stage in range(4):
        store(work, f"cpu-zero{stage}(one)", remarks="same" if stage else "other")
    assert [line for line in work.run("report").out.splitlines() if line.startswith("warning")] == [
        "warning: cpu-zero0(one) mlp: other",
        "warning: cpu-zero1(one) mlp and 2 more rows: same",
    ]
    assert (work.results / "matrix.md").read_text().count("| same |") == 3


def test_past_the_limit_only_a_row_that_needs_a_look_has_details(work, monkeypatch):
    work.matrix({"one": ["torch"]}, stages=[1, 2, 3])
    for stage, status in ((1, "passed"), (2, "passed"), (3, "failed")):
        store(work, f"cpu-zero{stage}(one)", status)
    monkeypatch.setattr(html, "MOST_DETAILS", 1)
    page = html.render(merge(work.project))
    first, second, third = re.findall(r'<td><a class="cell \w+" href="(.*?)"', page)
    assert re.findall(r'<section id="(.*?)"', page) == [first[1:], third[1:]]
    assert (work.results / second).is_file()


def test_the_page_speaks_of_compiling_only_where_something_compiles(work):
    work.matrix({"one": ["torch"], "two": ["torch"]})
    plain = {"backend": "none", "graphs": None, "settled": None, "packages": {"transformers": "5.1", "six": "1"}}
    for stack in ("one", "two"):
        store(work, f"cpu-zero2({stack})", breaks=None, **plain)
    out, page = work.run("report").out, (work.results / "index.html").read_text()
    assert '<h1 id="matrix">mlp on 2 stacks: ZeRO-2</h1>' in page and "<small>transformers 5.1</small>" in page
    assert "compile" not in out + page + (work.results / "matrix.md").read_text()
    assert json.loads((work.results / "badges/cpu-one-zero2-mlp.json").read_text())["message"] == "not compiled"
    store(work, "cpu-zero2(two)")
    assert "passed, not compiled" in work.run("report").out
    assert "ZeRO-2, with torch.compile</h1>" in (work.results / "index.html").read_text()


def test_a_failed_check_goes_by_its_own_name(work):
    work.matrix({"one": ["torch"]})
    store(work, "cpu-zero2(one)", "failed", checks=[a_check("gradients", "failed")])
    out = work.run("report", expect=1).out
    assert "failed in the gradients check" in out and "in numerics" not in out
