from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.index import source_tree
from tests.support.lab import StoredLadder, result
from tests.support.stored import a_break, outcomes
from tests.support.traces import Run
from tests.support.workspace import commit
from zeromatrix.actions.bisect import Candidate, candidates, search
from zeromatrix.base.errors import UsageError
from zeromatrix.experiments.runs import Runs
from zeromatrix.experiments.spec import RunSpec, StoredSide
from zeromatrix.model.records import Key, Result, Row
from zeromatrix.store.merge import Merged

KEY, SUITE = Key("cpu", "one", 2, "mlp"), Key("cpu", "one", None, "unit")
RESULTS = {
    ".": result(),
    "b": result(lines=[a_break(3)]),
    "W": result(failing=["gradients"]),
    "i": Result(Row.of(KEY, "failed", phase="import", error="NameError: x")),
    "j": Result(Row.of(KEY, "failed", phase="import", error="AttributeError: y")),
    "?": Result(Row.of(KEY, "error", error="the index is down")),
    "p": Result(Row.of(SUITE, "failed"), items=outcomes(a="passed", old="failed")),
    "s": Result(Row.of(SUITE, "failed"), items=outcomes(a="skipped", old="failed")),
    "F": Result(Row.of(SUITE, "failed"), items=outcomes(a="failed", old="failed")),
    "=": Run().result(),
    "G": Run(gradient=lambda name, step, values: values * 2).result(),
    # Another difference, which hides whether it has that of G.
    "h": Run(start=lambda name, step, values: values * 2, gradient=lambda name, step, values: values * 2).result(),
}


def bisect(history, scan=False):
    ladder = StoredLadder(lambda version: RunSpec(StoredSide(RESULTS[version.requirement], Merged(Path()))), Runs())
    versions = [Candidate(str(at), letter) for at, letter in enumerate(history)]
    return search(versions, ladder, scan=scan), ladder.asked


@pytest.mark.parametrize(
    ("history", "last_good", "first_bad", "suspects"),
    [
        (".iWW", "0", "2", ["1"]),
        ("..?b", "1", "3", ["2"]),
        (".bW", "1", "2", []),
        (".jii", "0", "2", ["1"]),
        ("==hG", "1", "3", ["2"]),
        ("ppsF", "1", "3", ["2"]),
    ],
)
def test_it_looks_for_bads_own_symptom(history, last_good, first_bad, suspects):
    found, _ = bisect(history)
    assert (found.last_good, found.first_bad, found.suspects) == (last_good, first_bad, suspects)


@pytest.mark.parametrize(
    ("history", "problem"), [("W.W", "0 is not good"), (".W.", "2 is not bad"), (".W?", "the index is down")]
)
def test_both_ends_are_confirmed(history, problem):
    found, _ = bisect(history)
    assert found.first_bad is None and problem in found.problem


def test_a_scan_runs_every_version():
    found, _ = bisect(".iW..W", scan=True)
    assert [rung.judgement for rung in found.ladder] == ["good", "not judged", "bad", "good", "good", "bad"]
    assert (found.last_good, found.first_bad) == ("0", "2")


@given(st.text(".i?", max_size=20), st.text("Wi?", max_size=20))
def test_it_finds_the_first_bad(before, after):
    history = f".{before}{after}W"
    found, _ = bisect(history)
    assert (int(found.first_bad), int(found.last_good)) == (history.index("W"), history.rindex("."))


def test_it_halves():
    assert len(bisect("." * 40 + "W" * 24)[1]) <= 8


def test_versions_come_from_the_index(work, index):
    for version in ("0.9", "0.17.4", "0.17.10", "0.17.5", "0.18.0rc1", "0.18.2", "0.19"):
        index.add("deepspeed", version)
    work.matrix({"one": ["deepspeed[extra]==0.9"]})
    project = work.project
    found = candidates(project, project.sessions[0], "DeepSpeed", "0.17.4", "0.18.2", None)
    assert [each.requirement for each in found] == [
        f"deepspeed[extra]=={version}" for version in ("0.17.4", "0.17.5", "0.17.10", "0.18.2")
    ]
    with pytest.raises(UsageError, match=r"no release 0\.17\.7"):
        candidates(project, project.sessions[0], "deepspeed", "0.17.7", "0.18.2", None)


def test_commits_come_from_the_stacks_checkout(work):
    repository = source_tree(work.folder / "fork", "deepspeed", "1")
    commits = [commit(repository, str(number)) for number in range(4)]
    work.matrix({"one": ["./fork"]})
    project = work.project
    assert [each.label for each in candidates(project, project.sessions[0], "deepspeed", "HEAD~2", "main", None)] == [
        each[:10] for each in commits[1:]
    ]
    with pytest.raises(UsageError, match="not an ancestor"):
        candidates(project, project.sessions[0], "deepspeed", "main", "HEAD~2", None)
