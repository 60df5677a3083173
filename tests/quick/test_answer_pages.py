"""The answer of `upgrade`, `compare` and `parity`: its first screen and its evidence, in all three forms."""

import html
import math
import re
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

from tests.quick.test_pages import NASTY, QUIET
from tests.support import traces
from tests.support.lab import judged, result, verdict
from tests.support.rows import KEY
from tests.support.stored import a_break, store
from tests.support.traces import Run
from tests.support.trajectories import conditions, steps
from tests.support.workspace import tool
from zeromatrix.comparison.statements import Link, Position
from zeromatrix.experiments.attempt import AxisResult
from zeromatrix.experiments.parity_answer import ParityAnswer
from zeromatrix.model.records import Condition, Item, Result, Row
from zeromatrix.pages import terminal
from zeromatrix.pages.answers import as_html, as_markdown, as_text, files, parity, upgrade
from zeromatrix.pages.answers.layers import Layer, Layers
from zeromatrix.pages.output import Output
from zeromatrix.verdict.answer import Answer, Change, Culprit, SearchResult

ROUNDED = Run(noise=0.003, rounding="new")
PACKAGES = [*(Change(f"library{number}", "1", "2") for number in range(35)), Change("deepspeed", "1.0", "2.0")]
FOUND = SearchResult(
    [Culprit("deepspeed", "1.2", "1.4", "")],
    {each.name: each.new for each in PACKAGES} | {"deepspeed": "1.2"},
    f"# {NASTY}\n",
    state="done",
)


def scaled(factor, only="", since=1):
    return lambda name, step, values: values * factor if only in name and step >= since else values


def report_of(found, folder, search=None):
    return upgrade.report(Answer("old.txt", "new.txt", found, PACKAGES, search or SearchResult()), folder)


def briefs(report):
    return {each.label: " ".join([*each.texts, each.code]).strip() for each in report.briefs}


def in_the_terminal(report, capsys):
    as_text.show(terminal.Terminal(), report)
    return capsys.readouterr().out


def thousand_tensors(monkeypatch, **hooks):
    names = [f"model.layers.{layer}.part{part}.proj.weight" for layer in range(100) for part in range(10)]
    monkeypatch.setattr(traces, "SIZES", dict.fromkeys(names, 300))
    new = Run(noise=0.003, rounding="new", steps=range(1, 4), **hooks)
    return judged(new, Run(steps=range(1, 4)))[0]


def a_parity(status, comparison):
    first = next(iter(comparison.differences), None)
    said = f"With accumulation 4 it has {status}. {NASTY}"
    item = Item(workload="mlp", name="accumulation", status=status, error=said)
    skipped = Item(workload="mlp", name="ranks", status="skipped", error="one rank only")
    row = Row.of(KEY.parity, status)
    outcome = AxisResult(
        status, said, difference=first, comparison=comparison, sides=("your run", "the one-batch run"), at_fault="yours"
    )
    return ParityAnswer([Result(row, items=[item, skipped])], [], {}, {(row.key, item.name): outcome}, [("torch", "2")])


@pytest.fixture
def compared(work):
    work.matrix({"old": ["a"], "new": ["b"]})
    store(work, "cpu-zero2(old)", trajectory=Run().result().steps, packages={"deepspeed": "1", "a": "1"})
    halved = Run(optimizer_gradient=scaled(0.5)).result()
    store(
        work,
        "cpu-zero2(new)",
        breaks=[a_break(3, reason=NASTY)],
        trajectory=halved.steps,
        trace=halved.trace,
        conditions=conditions(setting="1.0"),
        packages={"deepspeed": "2", "a": "2"},
    )
    work.out = work.run("compare", "old", "new", expect=1).out
    return work


def test_the_terminal_starts_with_what_to_know_and_do(compared):
    headline, changed, difference, also, release, advice, *_ = compared.out.splitlines()
    assert headline == "Verdict: no-go from old to new"
    assert "deepspeed 1 → 2, a 1 → 2. Engine settings: gradient_clipping 0.0 → 1.0." in changed
    assert (
        "the gradient norm at the optimizer is 36.5 against OLD's 73.1 at step 1, a steady factor of 0.5" in difference
    )
    assert "breaks rose from 0 to 1" in also and "`zeromatrix upgrade`" in release and "Stay on OLD" in advice
    assert "used_norm" not in compared.out


def test_the_markdown_has_the_same_order_and_keeps_text_as_text(compared):
    text = (compared.results / "upgrade.md").read_text()
    order = ["Verdict: no-go", "What changed", "First difference", "Release at fault", "What to do", "| start |"]
    order += ["| loss, OLD |", "<summary>Not checked", "<summary>Packages"]
    assert sorted(order, key=text.index) == order
    tokens = MarkdownIt().enable("table").parse(text)
    inline = [child for token in tokens for child in token.children or []]
    assert any(NASTY in child.content for child in inline if child.type == "text")
    assert not {"html_inline", "code_inline", "link_open"} & {child.type for child in inline}
    assert [token.content.count("  line [") for token in tokens if token.info == "mermaid"] == [2] * 5


@pytest.mark.parametrize(
    ("changes", "chain"),
    [
        ({}, "✓✓✓✓✓✓✓✓"),
        ({"start": scaled(3, "embed", since=0)}, "✗✓✓✓····"),
        ({"settings": {"weight_decay": 0.0}}, "✓✓✗✓✓✓✓·"),
        ({"rate": scaled(0.5, since=20)}, "✓✓✓✗✓✓✓✓"),
        ({"loss": scaled(2), "gradient": scaled(2)}, "✓✓✓✓✓✗··"),
        ({"optimizer_gradient": scaled(2, "q.weight")}, "✓✓✓✓✓✓✗·"),
        ({"update": scaled(2, since=3)}, "✓✓✓✓✓✓✓✗"),
        ({"header": {"planned_steps": 50}}, "✓✓✓✓✓✓✓✓"),
    ],
)
def test_the_chain_breaks_at_the_first_difference(tmp_path, changes, chain):
    (evidence,) = report_of(judged(replace(ROUNDED, **changes))[0], tmp_path).evidence
    assert "".join(each.symbol for each in evidence.chain) == chain


def test_the_chain_calls_nothing_the_same_that_was_not_compared(tmp_path):
    for found in (judged(ROUNDED, gates={"trajectory": "off"}), judged(Run(noise=0.05), lacking=["old+nudged"])):
        (evidence,) = report_of(found[0], tmp_path).evidence
        assert [each.state for each in evidence.chain[4:]] == ["not compared"] * 4


def test_what_to_do_follows_from_the_finding(tmp_path):
    def advice(found, search=None):
        return briefs(report_of(found, tmp_path, search))["What to do"]

    decayed = judged(replace(ROUNDED, settings={"weight_decay": 0.0}))[0]
    assert "Stay on OLD" in advice(decayed) and "--allow settings:weight_decay" in advice(decayed)
    assert "NEW with deepspeed==1.2." in advice(decayed, FOUND)
    assert advice(decayed, FOUND).endswith(f"pip install -r {tmp_path}/upgrade-requirements.txt")
    assert "Go ahead" in advice(judged(ROUNDED)[0])
    assert "Don't take this for a go" in advice(verdict(result()._replace(trace=None)))
    # What a check has shown to be wrong is never offered as intended, unless OLD does it too.
    assert advice(verdict(Run(update=scaled(2), failing=["update"]))) == "Stay on OLD for now."
    both = advice(verdict(result(failing=["update"]), result(failing=["update"])))
    assert "OLD has a fault too" in both and "checks:" not in both


def test_a_check_goes_by_its_own_name_and_a_skipped_one_by_its_question(tmp_path, capsys):
    assert "newly fails the `gradients` check" in verdict(result(failing=["gradients"])).findings[0].text
    assert "whether a checkpoint restores everything (resume)" in in_the_terminal(
        report_of(verdict(result(skipped=["resume"])), tmp_path), capsys
    )


@pytest.mark.parametrize(("peak", "is_named"), [(954.0, True), (40_000.0, False), (20.0, False)])
def test_memory_that_is_mostly_the_reduce_bucket_says_so(tmp_path, capsys, peak, is_named):
    bucket = Condition(workload="mlp", kind="setting", name="zero_optimization.reduce_bucket_size", value="500000000")
    side = result(steps(memory_mb=peak), [*conditions(), bucket])
    out = in_the_terminal(report_of(verdict(side, side), tmp_path), capsys)
    assert ("about 950 MiB of the peak is DeepSpeed's reduce bucket" in out) == is_named


def test_the_schedule_is_shown_whole_on_both_sides(tmp_path, capsys):
    report = report_of(judged(replace(ROUNDED, rate=scaled(0.5, since=20)))[0], tmp_path)
    old, new = report.evidence[0].curves[-1].sides
    assert list(old) == list(new) == list(range(1, traces.PLANNED + 1)) and (old[40], new[40]) == (1e-3, 5e-4)
    assert re.search(r"learning rate schedule, NEW .*\| 0.0005\n", in_the_terminal(report, capsys))


@pytest.mark.parametrize("figure", [0.5, math.inf, math.nan])
def test_one_wrong_tensor_of_a_thousand_stays_in_sight(figure):
    every = [Layer(f"layers.{at}.weight", figure if at == 777 else 1e-3, 1e-3, 0.01) for at in range(1000)]
    layers = Layers(Position(1, Link.AUTOGRAD_GRAD), every)
    assert "1 of 1000 tensors over the limit" in layers.caption
    assert re.fullmatch("▁{49}[▇█]▁{14}", layers.bars(64))
    assert [row[:3] for row in layers.table[1]] == [["layers.*.weight", "1 of 1000", "* = 777"]]


def test_parity_has_the_same_answer(tmp_path, capsys):
    comparison = judged(replace(ROUNDED, loss=scaled(2), gradient=scaled(2)))[0].comparisons[KEY]
    report = parity.report(a_parity("failed", comparison), tmp_path)
    assert list(briefs(report)) == ["What ran", "What differs", "First difference", "At fault", "What to do"]
    assert "loss differs: in the one-batch run, at step 1" in briefs(report)["First difference"]
    assert report.outcomes == [("accumulation", "no-go"), ("ranks", "not checked")]
    pins = Output(tmp_path).write(files.PINS, "deepspeed==0\n")
    assert [path.name for path in files.write(tmp_path, report)] == ["parity.html", "parity.md"] and pins.exists()
    for form in (in_the_terminal(report, capsys), as_markdown.render(report), html.unescape(as_html.render(report))):
        assert "Gradient of each tensor" in form and not re.search(r"\b(OLD|NEW)\b", form)


def test_an_axis_without_a_result_is_no_go_ahead(tmp_path):
    comparison = judged(Run(noise=0.05), lacking=["old+nudged"])[0].comparisons[KEY]
    said = briefs(parity.report(a_parity("error", comparison), tmp_path))
    assert said["Why"].startswith("accumulation: With accumulation 4 it has error.")
    assert "Don't take this for a go" in said["What to do"]


def test_a_screen_that_the_first_lines_have_left_gets_them_again(tmp_path, capsys, monkeypatch):
    report = report_of(judged(ROUNDED)[0], tmp_path)
    monkeypatch.setattr(terminal, "in_ci", lambda: False)
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    for height, times in (("24", 2), ("200", 1)):
        monkeypatch.setenv("LINES", height)
        assert in_the_terminal(report, capsys).count("What to do") == times


def test_the_page_in_a_browser(tmp_path, monkeypatch):
    found = thousand_tensors(monkeypatch, optimizer_gradient=scaled(2, "layers.77.part3"))
    monkeypatch.chdir(tmp_path)
    files.write(tmp_path, report_of(found, tmp_path, FOUND))
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=tool("chromium"), args=QUIET).new_page()
        loaded, problems = [], []
        page.on("request", lambda request: loaded.append(request.url))
        page.on("console", lambda message: problems.append(message.text))
        page.goto((tmp_path / "upgrade.html").as_uri())
        assert page.locator("h1").inner_text() == "✗ Verdict: no-go from old.txt to new.txt"
        assert page.locator("dt").all_inner_texts() == [
            "What changed",
            "First difference",
            "Release at fault",
            "What to do",
        ]
        assert "deepspeed 1.4 is the first bad release" in page.inner_text("header")
        assert "library34" not in page.inner_text("body") and "library34" in page.text_content("#packages")
        assert NASTY in page.text_content("body") and page.locator("script").count() == 0
        for width in (360, 1200):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.locator("header").bounding_box()["height"] < 680
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            (bar,) = page.locator(".bar.beyond:visible").all()
            assert "layers.77.part3" in bar.get_attribute("title") and bar.bounding_box()["width"] >= 2
        assert (len(loaded), problems) == (1, [])


def test_the_matrix_page_has_the_verdict_against_the_baseline(compared):
    compared.run("accept")
    store(compared, "cpu-zero2(old)", breaks=[a_break(3)])
    compared.run("report")
    assert re.search(
        "Verdict: no-go against the baseline</b>\n<br>.*breaks rose from 0 to 1",
        (compared.results / "index.html").read_text(),
    )


def test_pins_of_an_earlier_answer_do_not_stay(compared):
    pins = Output(compared.results).write("upgrade-requirements.txt", "deepspeed==0\n")
    compared.run("compare", "old", "old")
    assert not pins.exists() and "Verdict: go" in (compared.results / "upgrade.html").read_text()


def test_a_damaged_baseline_does_not_cost_the_page(compared):
    compared.write("results/baseline.csv", "nonsense\n")
    compared.run("report")
    assert "baseline.csv: no header line" in (compared.results / "index.html").read_text()
