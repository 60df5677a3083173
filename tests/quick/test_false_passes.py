"""Ways in which an older pass could stand in for a newer failure, or a loss could read as go."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.index import source_tree
from tests.support.rows import a_check
from tests.support.stored import a_break, store
from tests.support.workspace import ROOT, Workspace, commit
from zeromatrix.actions import run
from zeromatrix.model.records import Input
from zeromatrix.protocol.checks import CHECKS
from zeromatrix.store import runs
from zeromatrix.store.merge import merge
from zeromatrix.verdict.check import accept, check

CELL = "cpu-zero2(one)"


@pytest.fixture(autouse=True)
def project(work, index):
    index.add("torch", "1.0", code="raise ImportError('tiny')")
    work.matrix({"one": ["torch"]})


def row(work):
    return merge(work.project).rows[0]


def verdict(work):
    found = check(work.project)
    return found.outcome, [f"{finding.level}: {finding.text}" for finding in found.findings]


def left_to_resume(work):
    project = work.project
    return [task.name for task in run.plan(project, project.select([CELL]), run.Options(resume=True))[0].tasks]


NOTHING = {"graphs": 1, "model_graphs": 0, "compile_error": "RuntimeError: no kernels"}


def test_a_row_that_made_graphs_and_makes_none_is_no_go_and_every_display_says_so(work):
    store(work, CELL, breaks=[a_break(3)], settled=False)
    accept(work.project)
    store(work, CELL, **NOTHING)
    outcome, findings = verdict(work)
    assert outcome == "no-go" and not [text for text in findings if text.startswith("gain")]
    assert "no-go: nothing was compiled (RuntimeError: no kernels); before, it made graphs" in findings
    displays = [
        work.run("report").out,
        *((work.results / name).read_text() for name in ("matrix.md", "index.html", "junit.xml")),
    ]
    assert all("nothing was compiled" in text and "no kernels" in text for text in displays)
    assert "nothing was compiled" in (work.results / "badges/cpu-one-zero2-mlp.svg").read_text()
    accept(work.project)
    assert verdict(work)[0] == "go"


def test_compiling_nothing_is_no_gain_against_a_baseline_of_format_1(tmp_path):
    work = Workspace(shutil.copytree(ROOT / "tests/format1/shipped", tmp_path / "shipped"))
    store(work, "cpu-zero3(torch2.13)", started="2026-12-25T15:50:00.000000Z", **NOTHING)
    outcome, findings = verdict(work)
    assert outcome == "could-not-tell" and "change: breaks fell from 5 to 0" in findings
    assert not [text for text in findings if text.startswith("gain")]


def test_a_pass_dated_ahead_never_hides_a_later_failure(work, monkeypatch):
    ahead = store(work, CELL, started=runs.now(8 * 3600))
    accept(work.project)
    work.run("run", expect=1)
    assert work.row()["status"] == "error" and ahead.run in work.run("check", expect=3).out

    later = runs.now(9 * 3600)
    monkeypatch.setattr(runs, "now", lambda seconds_ahead=0: later)
    assert (row(work).status, row(work).error) == ("failed", "ImportError: tiny")


def test_a_clock_that_is_a_little_ahead_does_not_reorder_runs(work):
    store(work, CELL, started=runs.now(120))
    work.run("run", expect=1)
    assert work.row()["status"] == "failed"


def zero_filled(name):
    return lambda folder: (folder / name).write_bytes(bytes((folder / name).stat().st_size))


def flipped(folder):
    (folder / "rows.csv").write_bytes((folder / "rows.csv").read_bytes().replace(b"failed", b"passed"))


@pytest.mark.parametrize(
    "damage",
    [
        zero_filled("rows.csv"),
        zero_filled("checks.csv"),
        flipped,
        lambda folder: (folder / "run.json").unlink(),
        lambda folder: [file.unlink() for file in folder.iterdir()],
    ],
    ids=["zeros", "zeros in a part", "same size", "no manifest", "empty"],
)
def test_a_damaged_newest_run_is_an_error_and_runs_again(work, damage):
    store(work, CELL, started="2026-01-01T00:00:00.000000Z")
    lost = store(work, CELL, "failed", started="2026-01-02T00:00:00.000000Z")
    damage(work.results / "runs" / lost.run)
    assert row(work).status == "error" and lost.run in row(work).error
    assert left_to_resume(work) == ["mlp"]
    store(work, CELL)
    assert (row(work).status, left_to_resume(work)) == ("passed", [])


def test_zeros_in_a_run_of_format_1(tmp_path):
    work = Workspace(shutil.copytree(ROOT / "tests/format1/shipped", tmp_path / "shipped"))
    zero_filled("rows.csv")(work.runs()[0])
    assert "rows.csv is damaged" in row(work).error


def test_a_failure_that_a_full_disk_kept_from_being_stored(work, small_disk):
    work.results.symlink_to(small_disk.folder)
    store(work, CELL)
    accept(work.project)
    small_disk.fill()
    work.run("run", expect=1)
    small_disk.free()
    assert verdict(work)[0] == "could-not-tell" and "could not be stored: No space left" in row(work).error
    work.run("run", "--resume", expect=1)
    assert row(work).status == "failed" and not list(work.results.glob(".lost*"))


def test_a_raised_tolerance_is_said(work):
    store(work, CELL)
    accept(work.project)
    work.matrix({"one": ["torch"]}, tolerance=0.9)
    store(work, CELL, weight_error=0.87)
    assert verdict(work) == ("go", ["change: the tolerance rose from 0.05 to 0.9; the weight error is 0.87"])


def test_a_branch_that_moved_is_said(work, tmp_path):
    repository = source_tree(tmp_path / "lib", "lib", "1.0")
    work.matrix({"one": ["torch", f"lib @ git+{repository.as_uri()}@main"]})

    def measure(message):
        head = commit(repository, message)
        work.run("run", expect=1)
        (result,) = (result for result in merge(work.project).results.values() if result.row.run)
        assert list(result.inputs) == [Input(workload="mlp", kind="branch", name="lib@main", digest=head)]
        store(work, CELL, inputs=result.inputs)
        return head[:10]

    first = measure("first")
    accept(work.project)
    assert verdict(work) == ("go", [f"change: the branch lib@main was measured at {first}, and may have moved since"])
    second = measure("second")
    assert verdict(work) == ("go", [f"change: the git ref lib@main moved from {first} to {second}"])


def test_a_check_that_the_baseline_passed_must_run(work):
    store(work, CELL)
    accept(work.project)
    work.matrix({"one": ["torch"]}, checks={"numerics": False})
    store(work, CELL)
    done = work.run("check", "--json", expect=3)
    assert "ran without the numerics check: turned off" in done.err
    assert "not checked: whether it trains as plain torch does (numerics)" in done.err
    assert [each["check"] for each in done.json["not_checked"]] == ["numerics", "trajectory and cost"]


def test_a_changed_check_shows_as_not_checked_and_leaves_the_row_current(work):
    older = CHECKS["numerics"].version - 1
    store(work, CELL, checks=[a_check("numerics", version=older), a_check("update")])
    assert row(work).status == "passed" and "numerics" in row(work).not_checked
    store(work, CELL, checks=[a_check("numerics", "failed", version=older)])
    assert (row(work).status, row(work).phase) == ("failed", "numerics")


def test_results_of_format_2_open_whole(tmp_path):
    """Never regenerate the sample."""
    work = Workspace(shutil.copytree(Path(__file__).parents[1] / "format2", tmp_path / "sample"))
    work.run("report")
    work.run("check")
    for name, stored in json.loads((work.folder / "tables.json").read_text()).items():
        opened = [{column: line[column] for column in stored[0]} for line in work.csv(name)]
        assert [line for line in stored if line not in opened] == []
