"""The parity suite in matrix.yaml, in the results and in verdicts."""

import json

import pytest

from tests.support.rows import a_check
from tests.support.stored import store
from zeromatrix.base.errors import UsageError
from zeromatrix.cells.project import Project
from zeromatrix.model.records import Item

SESSION, ROW = "cpu-parity(one)", "parity:mlp:zero2"
CHECKED = ("gradients", "update")
DIFFERENCE = {"kind": "loss", "name": "", "step": 1, "figure": 0.5, "limit": 0.01}


def axes(**statuses):
    return [
        Item(
            workload=ROW,
            name=axis,
            status=status,
            error=f"=<b>{axis}</b> {status}",
            difference=json.dumps(DIFFERENCE) * (status == "failed"),
        )
        for axis, status in statuses.items()
    ]


def stored(work, session=SESSION, **statuses):
    return store(work, session, items=axes(**statuses), checks=[a_check(name, workload=ROW) for name in CHECKED])


@pytest.fixture
def one(work):
    work.matrix({"one": ["torch"]}, parity=True)
    return work


def test_the_key_stands_at_any_level(work):
    stacks = {"off": {"parity": False}, "some": {"parity": ["Ranks", "stage"]}, "every": {}}
    workloads = {"mlp": {}, "transformer": {"parity": False}}
    stacks = {name: {"install": "torch", **keys} for name, keys in stacks.items()}
    work.matrix(stacks, parity=True, stages=[2, 3], workloads=workloads)
    tasks = [task for task in work.project.all_tasks() if task.kind == "parity"]
    assert {(task.key.session, task.name, len(task.axes)) for task in tasks} == {
        (f"cpu-parity({stack})", f"parity:mlp:zero{stage}", count)
        for stack, count in (("some", 2), ("every", 10))
        for stage in (2, 3)
    }
    assert not any(session.default for session in work.project.select(["cpu-parity"]))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"parity": "acumulation"}, "did you mean 'accumulation'"),
        ({"known_failures": {"axis": "rank", "reason": "r"}}, "did you mean 'ranks'"),
        ({"workloads": {"w": {"script": "a.py {micro_batch=0}"}}}, "a whole number above 0"),
    ],
)
def test_a_mistake_is_named(work, keys, said):
    work.write("a.py", "")
    work.matrix({"one": ["torch"]}, **keys)
    with pytest.raises(UsageError, match=said):
        Project.load(work.folder / "matrix.yaml")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--only", "stag"], "did you mean 'stage'"),
        (["train.py"], "put -- before the command"),
        (["two"], "is no stack"),
        (["--", "missing.py"], "no file 'missing.py'"),
    ],
)
def test_a_wrong_command_is_named_before_anything_runs(one, words, said):
    assert said in one.run("parity", *words, expect=2).err and not one.runs()


def test_a_failed_axis_is_in_the_table_the_page_and_the_report(one):
    stored(one, stage="passed", accumulation="failed", device="skipped")
    assert "accumulation</b> failed" in one.run("report", expect=1).text
    row = one.row("parity.csv", axis="accumulation")
    assert list(row) == ["accelerator", "stack", "stage", "workload", "axis", "status", "detail", "first_difference"]
    assert (row["stage"], row["workload"], json.loads(row["first_difference"])) == ("2", "mlp", DIFFERENCE)
    assert row["detail"].startswith("'=")
    page = (one.results / "index.html").read_text()
    assert "&lt;b&gt;accumulation" in page and "<b>accumulation" not in page


def test_a_known_failure_names_its_axis_and_hides_no_other(one):
    known = {"axis": "accumulation", "reason": "in-batch negatives"}
    one.matrix({"one": ["torch"]}, parity=True, known_failures=[known])
    stored(one, stage="passed", accumulation="failed")
    one.run("report")
    assert one.row("parity.csv", axis="accumulation")["status"] == "xfailed"
    stored(one, stage="failed", accumulation="failed")
    one.run("report", expect=1)


@pytest.mark.parametrize(("now", "code"), [("passed", 0), ("failed", 1), ("error", 3), ("skipped", 3)])
def test_check_holds_each_axis_to_the_baseline(one, now, code):
    stored(one, stage="passed", ranks="passed")
    one.run("accept", "cpu-parity")
    stored(one, stage="passed", ranks=now)
    one.run("check", "cpu-parity", expect=code)


def test_a_row_to_which_no_axis_applies_has_the_status_of_its_checks(one):
    stored(one, stage="skipped", ranks="skipped")
    one.run("report")
    store(one, SESSION, items=axes(stage="passed"), checks=[a_check(name, "skipped", workload=ROW) for name in CHECKED])
    one.run("report", expect=3)


def test_it_is_a_suite_of_the_workflow(one):
    one.matrix({"one": ["torch"]}, parity=True, ci={"suites": ["parity"]})
    assert SESSION in one.run("ci").out
