"""What release 0.1.0 computed and stored, in tests/format1. Never regenerate those files."""

import csv
import json
import shutil

import pytest

from tests.support.workspace import ROOT, Workspace
from zeromatrix.cells.definition import Definitions

SAMPLES = ROOT / "tests/format1"
WRONG = "torch2.13+deepspeed-0.17.6"


def copy_of(name, tmp_path):
    return Workspace(shutil.copytree(SAMPLES / name, tmp_path / name))


@pytest.mark.parametrize("name", ["shipped", "own"])
def test_released_definitions_stay_the_same(tmp_path, name):
    work = copy_of(name, tmp_path)
    project = work.project
    definitions = Definitions(project)
    tasks = [task for session in project.sessions for task in project.tasks(session, list(project.matrix.workloads))]
    assert {str(task.key): definitions.of(task) for task in tasks} == json.loads(
        (work.folder / "definitions.json").read_text()
    )


def test_released_rows_give_the_same_matrix(tmp_path):
    work = copy_of("shipped", tmp_path)
    before = work.stored_bytes()
    work.run("report")
    with (work.folder / "matrix.csv").open(newline="") as file:
        released = list(csv.DictReader(file))
    assert [list(row.items())[: len(released[0])] for row in work.csv()] == [list(row.items()) for row in released]
    assert work.stored_bytes() == before


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("check", 0),
        ("compare torch2.13 torch2.13", 3),
        ("compare torch2.13 cpu/ipex2.8", 1),
        ("compare cpu/ipex2.8 torch2.13 --stage=2", 3),
        ("compare torch2.13 torch2.3", 3),
        (f"compare torch2.13 {WRONG} --stage=2", 1),
        (f"compare {WRONG} torch2.13 --stage=2", 3),
        ("compare ./results ./results", 3),
    ],
)
def test_released_rows_keep_their_failures_and_have_no_trace_to_compare(tmp_path, command, code):
    copy_of("shipped", tmp_path).run(*command.split(), expect=code)


def test_released_rows_need_no_new_run(tmp_path):
    work = copy_of("shipped", tmp_path)
    before = work.runs()
    assert work.run("run", "--resume").out.count("passed in an earlier run") == 4
    assert work.runs() == before


@pytest.mark.parametrize(("command", "code"), [("check", 0), ("compare ./results ./results", 3)])
def test_the_checks_that_released_rows_lack_show_as_not_checked(tmp_path, command, code):
    found = copy_of("shipped", tmp_path).run(*command.split(), "--json", expect=code).json
    lacking = {each["check"] for each in found["not_checked"]}
    assert {"gradients", "resume"} <= lacking and "numerics" not in lacking
