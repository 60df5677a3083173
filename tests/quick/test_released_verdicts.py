"""What commit cd1f58c stored and said of it, in tests/format2_upgrades. Never regenerate those files."""

import csv
import shutil

import pytest

from tests.support.workspace import ROOT, Workspace


@pytest.fixture
def released(tmp_path):
    return Workspace(shutil.copytree(ROOT / "tests/format2_upgrades", tmp_path / "sample"))


def test_the_rows_give_the_same_tables_and_need_no_new_run(released):
    before = released.stored_bytes()
    released.run("report", expect=1)
    for name in ("matrix.csv", "checks.csv", "steps.csv"):
        with (released.folder / name).open(newline="", encoding="utf-8") as file:
            stored = list(csv.DictReader(file))
        assert [{column: line[column] for column in stored[0]} for line in released.csv(name)] == stored
    assert released.run("run", "--resume", expect=1).out.count("in an earlier run") == 7
    assert released.stored_bytes() == before


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("check cpu-zero2(plain) cpu-zero2(same)", 0),
        ("compare plain same", 0),
        ("compare plain rate", 1),
        ("compare plain halved", 1),
        ("compare halved plain", 0),
        ("compare plain crash", 1),
    ],
)
def test_the_verdicts_that_were_right_stay(released, command, code):
    released.run(*command.split(), expect=code)


@pytest.mark.parametrize(
    ("old", "new", "code", "why"),
    [
        ("halved", "rate", 1, "learning rate is 0.02 against OLD's 0.002"),
        ("halved", "weights", 3, "different weights"),
        ("plain", "weights", 3, "different weights"),
        ("crash", "plain", 3, "crash didn't train"),
        ("plain", "early", 1, "ends after step 2"),
    ],
)
def test_the_verdicts_that_lacked_evidence_are_not_go(released, old, new, code, why):
    assert why in released.run("compare", old, new, expect=code).out


def test_the_answer_says_what_was_not_compared(released):
    assert "has no trace" in released.run("compare", "plain", "same").out
    assert "a baseline keeps neither" in str(released.run("check", "cpu-zero2(plain)", "--json").json["not_checked"])
