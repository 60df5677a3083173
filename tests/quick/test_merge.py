import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.stored import a_break, outcomes, store
from tests.support.workspace import Workspace
from zeromatrix.model.csv_text import from_csv, to_csv
from zeromatrix.model.records import Break
from zeromatrix.store.merge import as_stored, merge
from zeromatrix.verdict import baseline
from zeromatrix.verdict.check import against_baseline
from zeromatrix.verdict.facts import Facts, Pair

CELL = "cpu-zero2(one)"
CONTRACT = [
    "accelerator",
    "stack",
    "stage",
    "workload",
    "status",
    "phase",
    "error",
    "torch",
    "deepspeed",
    "ipex",
    "breaks",
    "dynamo_breaks",
    "graphs",
    "recompiles",
    "skipped_frames",
    "settled",
    "weight_error",
    "seconds",
    "run",
    "started",
    "definition",
    "device",
    "ranks",
    "backend",
    "dtype",
    "steps",
]
MINE = {"mlp": {"module": "mine.py", "files": "data/*.txt"}}


@pytest.fixture(autouse=True)
def project(work):
    work.write("mine.py", "from parts import layer")
    work.write("parts/layer.py", "from . import inner")
    for name in ("parts/inner.py", "unrelated.py", "data/words.txt"):
        work.write(name, "")
    work.matrix({"one": ["torch==1"]}, stages=[2, 3], workloads=MINE)


def test_the_columns_of_the_contract(work):
    store(work, CELL, breaks=[a_break(3)])
    work.run("report")
    passed, idle = work.csv()
    assert list(passed)[: len(CONTRACT)] == CONTRACT
    assert (passed["breaks"], passed["settled"], idle["status"], idle["breaks"]) == ("1", "true", "skipped", "")
    released = "accelerator,stack,stage,workload,kind,owner,file,function,line,count,reason"
    assert ",".join(work.csv("breaks.csv")[0]) == f"{released},hint,dynamo_id,library,called_from"


def test_an_empty_matrix_is_not_green(work):
    assert "Nothing has run" in work.run("report", expect=3).out


@pytest.mark.parametrize(
    ("file", "stale"),
    [
        ("mine.py", True),
        ("parts/layer.py", True),
        ("parts/inner.py", True),
        ("data/words.txt", True),
        ("unrelated.py", False),
        ("matrix.yaml", False),
    ],
)
def test_an_edit_puts_the_rows_that_depend_on_it_out_of_date(work, file, stale):
    store(work, CELL)
    before = (work.folder / file).read_text()
    work.write(file, f"{before}\n# edited\n")
    row = merge(work.project).rows[0]
    assert (row.status, "out of date" in row.error, row.breaks) == (
        ("error", True, None) if stale else ("passed", False, 0)
    )
    work.write(file, before)
    assert merge(work.project).rows[0].status == "passed"


@pytest.mark.parametrize(
    "change",
    [
        {"install": ["torch==2"]},
        {"python": "3.12"},
        {"env": {"A": "1"}},
        {"ranks": 2},
        {"steps": 9},
        {"tolerance": 0.5},
    ],
)
def test_a_changed_stack_is_out_of_date(work, change):
    store(work, CELL)
    work.matrix({"one": {"install": ["torch==1"], **change}}, workloads=MINE)
    assert "out of date" in work.run("report", expect=3).out


def test_a_definition_holds_no_path_and_no_password(work, tmp_path):
    stacks = {"one": [{"index": "vendor", "packages": "torch"}, "./parts"]}
    work.matrix(stacks, workloads=MINE, indexes={"vendor": "https://a:first@example.invalid/"})
    store(work, CELL)
    elsewhere = Workspace(shutil.copytree(work.folder, tmp_path / "elsewhere"))
    elsewhere.matrix(stacks, workloads=MINE, indexes={"vendor": "https://b:second@example.invalid/"})
    assert merge(elsewhere.project).rows[0].status == "passed"


@given(
    st.lists(
        st.tuples(st.integers(0, 59), st.sampled_from([2, 3]), st.sampled_from(["passed", "failed", "error"])),
        min_size=1,
        max_size=5,
        unique_by=lambda run: run[0],
    )
)
def test_the_newest_stored_start_wins_in_any_order_of_arrival(work, planned):
    shutil.rmtree(work.results, ignore_errors=True)
    for second, stage, status in planned:
        row = store(work, f"cpu-zero{stage}(one)", status, started=f"2026-01-01T00:00:{second:02}.000000Z")
        os.utime(work.results / "runs" / row.run, (100 - second, 100 - second))
    newest = {2: "skipped", 3: "skipped"} | {stage: status for _, stage, status in sorted(planned)}
    assert {row.stage: row.status for row in merge(work.project).rows if row.stage} == newest


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r")))
def test_text_survives_a_stored_table(text):
    found = a_break(1, reason=text)
    assert from_csv(Break, to_csv(list(Break.model_fields), [vars(found)])) == [found]


def newer_format(folder):
    manifest = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps({**manifest, "format": manifest["format"] + 1}))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: os.truncate(folder / "rows.csv", 300), "rows.csv is truncated"),
        (lambda folder: os.truncate(folder / "breaks.csv", 0), "breaks.csv is truncated"),
        (lambda folder: (folder / "items.csv").unlink(), "items.csv: No such file"),
        (lambda folder: os.truncate(folder / "run.json", 9), "run.json is missing or truncated"),
        (newer_format, "upgrade zeromatrix"),
    ],
)
def test_an_unreadable_run_is_named_and_never_lets_an_older_pass_stand_for_it(work, damage, cause):
    store(work, CELL, started="2026-01-01T00:00:00.000000Z")
    work.run("accept")
    lost = store(work, CELL, "failed", started="2026-01-02T00:00:00.000000Z")
    damage(work.results / "runs" / lost.run)
    before = work.stored_bytes()

    for command in (
        ["report"],
        ["check"],
        ["compare", "one", "one", "--stage=2"],
        ["compare", "./results", "./results"],
        ["accept"],
    ):
        done = work.run(*command, expect=3)
        assert lost.run in done.text and cause in done.text
    assert work.stored_bytes() == before
    store(work, CELL)
    work.run("check")


def test_known_failures(work):
    def status(stage, error):
        work.matrix(
            {"one": ["torch==1"]},
            stages=[2, 3],
            workloads=MINE,
            known_failures=[{"stage": stage, "error": error, "reason": "bug 1"}],
        )
        return merge(work.project).rows[0]

    store(work, CELL, "failed", phase="train", error="KeyError: 'x'")
    assert (status(2, "Other").status, status(3, "KeyError").status) == ("failed", "failed")
    assert (status(2, "KeyError").status, status(2, "KeyError").note) == ("xfailed", "known failure: bug 1")
    work.run("report")
    store(work, CELL, "error", error="KeyError on a full disk")
    assert status(2, "KeyError").status == "error"
    store(work, CELL)
    assert "passes, but is listed as a known failure (bug 1)" in work.run("report").out


def test_four_known_failures_are_green_and_a_fifth_is_red(work):
    known = [{"test": f"bad{number}", "error": "boom", "reason": "known"} for number in range(4)]
    work.matrix({"one": ["torch"]}, unit={"paths": "x"}, known_failures=known)
    passes = {f"good{number}": "passed" for number in range(581)}
    for failures, code, words in ((4, 0, "581 passed, 4 xfailed"), (5, 1, "bad4: boom")):
        store(
            work, "cpu-unit(one)", items=outcomes(**passes, **{f"bad{number}": "failed" for number in range(failures)})
        )
        assert words in work.run("report", expect=code).out
    assert len(work.csv("tests.csv")) == 586


def test_a_suite_that_skips_everything_has_not_passed(work):
    work.matrix({"one": ["torch"]}, unit={"paths": "x"})
    assert store(work, "cpu-unit(one)", items=outcomes(a="skipped")).status == "error"


def test_pruning_keeps_the_runs_that_the_matrix_shows(work):
    current = store(work, CELL)
    stale = [store(work, CELL, definition="other") for _ in range(3)]
    work.run("clean", "--keep-runs", "1")
    assert {run.name for run in work.runs()} == {current.run, stale[-1].run}


def test_results_of_format_1_open_whole():
    """The sample is what the first release wrote. Never regenerate it."""
    sample = Path(__file__).parents[1] / "format1"
    merged = as_stored(sample)
    assert merged.unreadable == []
    cell = next(result for key, result in merged.results.items() if key.session == "cpu-zero3(torch2.13)")
    assert (cell.row.status, cell.row.breaks, cell.row.dynamo_breaks, cell.row.settled) == ("passed", 5, 19, True)
    assert len({(found.file, found.line) for found in cell.breaks if found.kind != "recompile"}) == 5
    assert merged.environment(cell.row)["packages"]["deepspeed"] == "0.20.3"
    ops = next(result for key, result in merged.results.items() if key.workload == "ops")
    assert [(item.name, item.status) for item in ops.items] == [("cpu_adam", "built")]
    accepted = baseline.read(sample / "baseline.csv")
    pairs = [Pair(key, accepted[key], Facts.of(result)) for key, result in merged.results.items()]
    assert (len(accepted), list(against_baseline(pairs).findings)) == (2, [])
