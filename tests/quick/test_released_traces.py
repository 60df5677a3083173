"""What commit bc80367 stored and said of it, in tests/format3. Never regenerate those files."""

import shutil

import pytest

from tests.support.stored import assert_opens_whole
from tests.support.workspace import ROOT, Workspace


@pytest.fixture
def released(tmp_path):
    return Workspace(shutil.copytree(ROOT / "tests/format3", tmp_path / "sample"))


def test_the_rows_give_the_same_tables_and_need_no_new_run(released):
    assert_opens_whole(released, ["matrix.csv", "checks.csv", "steps.csv", "parity.csv"])


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("check cpu-zero2(plain) cpu-zero2(same) cpu-parity(plain)", 0),
        ("check", 1),
        ("compare plain same --stage=2", 0),
        ("compare plain same", 3),
        ("compare plain forgetful", 1),
        ("compare plain crash", 1),
        ("compare crash plain --stage=2", 3),
        ("compare plain rate --stage=2 --allow=settings", 0),
        ("compare ./results ./results", 1),
    ],
)
def test_the_verdicts_stay(released, command, code):
    released.run(*command.split(), expect=code)


@pytest.mark.parametrize(
    ("new", "kind", "name"), [("rate", "settings", "lr"), ("labels", "loss", ""), ("layer", "forward", "bend")]
)
def test_the_stored_traces_place_each_difference_with_no_new_run(released, new, kind, name):
    before = released.runs()
    difference = released.run("compare", "plain", new, "--json", expect=1).json["findings"][0]["first_difference"]
    assert (difference["kind"], difference["name"]) == (kind, name)
    assert released.runs() == before
