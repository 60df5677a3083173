"""What commit cd1f58c stored and said of it, in tests/format2_upgrades. Never regenerate those files."""

import shutil

import pytest

from tests.support.stored import assert_opens_whole
from tests.support.workspace import ROOT, Workspace


@pytest.fixture
def released(tmp_path):
    return Workspace(shutil.copytree(ROOT / "tests/format2_upgrades", tmp_path / "sample"))


def test_the_rows_give_the_same_tables_and_need_no_new_run(released):
    assert_opens_whole(released, ["matrix.csv", "checks.csv", "steps.csv"])


@pytest.mark.parametrize(
    ("command", "code"),
    [("check cpu-zero2(plain) cpu-zero2(same)", 0), ("compare plain halved", 1), ("compare plain crash", 1)],
)
def test_their_baseline_and_their_failures_count(released, command, code):
    released.run(*command.split(), expect=code)


@pytest.mark.parametrize(
    ("old", "new"), [("plain", "same"), ("plain", "rate"), ("halved", "plain"), ("plain", "early")]
)
def test_they_have_no_trace_so_comparing_them_asks_for_a_new_run(released, old, new):
    findings = released.run("compare", old, new, "--json", expect=3).json["findings"]
    assert any(finding.get("cause") == "no trace" and "run it again" in finding["text"] for finding in findings)


def test_the_answer_says_what_was_not_compared(released):
    assert "a baseline keeps neither" in str(released.run("check", "cpu-zero2(plain)", "--json").json["not_checked"])
