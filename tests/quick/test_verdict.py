import csv
import io
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.rows import a_check
from tests.support.stored import a_break, outcomes, store
from zeromatrix.base.errors import UsageError
from zeromatrix.model.records import Key, Result, Row, breaking_lines
from zeromatrix.verdict import baseline
from zeromatrix.verdict.check import against_baseline
from zeromatrix.verdict.facts import Facts, Pair

KEY = Key("cpu", "one", 2, "mlp")
OLD, NEW = "cpu-zero2(old)", "cpu-zero2(new)"
LIBRARY = {"owner": "deepspeed", "file": "runtime/engine.py"}


def facts(status="passed", lines=(), key=KEY, **fields):
    figures = {"breaks": len(breaking_lines(lines)), "settled": True, "weight_error": 0.0} if status == "passed" else {}
    settings = {"ranks": 1, "backend": "eager", "dtype": "bf16", "steps": 8}
    row = Row.of(key, status, **{**settings, **figures, **fields})
    return Facts.of(Result(row, lines, checks=[] if row.weight_error is None else [a_check("numerics")]))


def outcome(old, new):
    return against_baseline([Pair(KEY, old, new)]).outcome


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (facts(), facts(), "go"),
        (facts(), facts("failed"), "no-go"),
        (facts("failed"), facts("failed"), "no-go"),
        (None, facts("failed"), "no-go"),
        (facts(), facts("xfailed"), "no-go"),
        (facts("xfailed", weight_error=1.0), facts("xfailed", weight_error=1.0), "go"),
        (facts("failed", weight_error=1.0), facts(lines=[a_break(1)]), "go"),
        (facts(), facts(lines=[a_break(1, **LIBRARY)]), "no-go"),
        (facts(lines=[a_break(1, **LIBRARY)]), facts(lines=[a_break(1)]), "no-go"),
        (facts(lines=[a_break(1)]), facts(lines=[a_break(9, reason="reworded")]), "go"),
        (facts(lines=[a_break(1)]), facts(lines=[a_break(1, **LIBRARY)]), "go"),
        (facts(), facts(lines=[a_break(1, kind="recompile")], dynamo_breaks=99, graphs=9), "go"),
        (facts(), facts(settled=False), "no-go"),
        (facts(settled=False), facts(settled=False), "go"),
        (facts(), None, "could-not-tell"),
        (None, facts(), "could-not-tell"),
        (facts(), facts("skipped"), "could-not-tell"),
        (facts("error"), facts(), "could-not-tell"),
        (facts(), facts(weight_error=None), "could-not-tell"),
        *(
            (facts(), facts(**{name: value}), "could-not-tell")
            for name, value in {"ranks": 2, "backend": "x", "dtype": "fp32", "steps": 4}.items()
        ),
        (facts(), facts(lines=[a_break(1)], key=KEY._replace(accelerator="xpu"), ranks=2, settled=False), "go"),
        (facts(), facts("failed", key=KEY._replace(accelerator="xpu")), "no-go"),
    ],
)
def test_the_rules(old, new, expected):
    assert outcome(old, new) == expected


BREAKS = st.lists(
    st.builds(a_break, st.integers(1, 3), st.sampled_from(["user", "torch"]), st.sampled_from(["a.py", "=b.py"])),
    max_size=3,
)
FACTS = st.builds(
    facts, st.sampled_from(["passed", "failed", "xfailed", "error", "skipped"]), BREAKS, ranks=st.integers(1, 2)
)
PASSED = st.builds(facts, st.just("passed"), BREAKS, settled=st.booleans())


@given(st.none() | FACTS, st.none() | FACTS)
def test_go_needs_a_measurement_on_both_sides(old, new):
    if outcome(old, new) == "go":
        assert new.row.status in ("passed", "xfailed") and old.row.status not in ("error", "skipped")
    assert (outcome(old, new) == "no-go") >= (new is not None and new.row.status == "failed")


@given(PASSED, FACTS)
def test_a_baseline_judges_as_the_results_that_it_was_made_from(tmp_path, old, new):
    baseline.write(tmp_path / "baseline.csv", {KEY: old})
    accepted = baseline.read(tmp_path / "baseline.csv")[KEY]
    assert (outcome(accepted, old), outcome(accepted, new)) == ("go", outcome(old, new))


@pytest.fixture
def two(work):
    work.matrix({"old": ["torch==1"], "new": ["torch==2"]}, unit={"paths": "x"})
    return work


def test_compare_says_why(two):
    store(two, OLD, breaks=[a_break(3), a_break(7, **LIBRARY)], packages={"torch": "1", "same": "1"})
    assert "new has no result" in two.run("compare", "old", "new", expect=3).out
    two.run("compare", "old", "cpu/old")
    store(
        two,
        NEW,
        breaks=[a_break(3), a_break(4, reason="a new one")],
        packages={"torch": "2", "same": "1"},
    )
    done = two.run("compare", "old", "new", "--json", expect=1)
    assert (done.json["verdict"], done.json["packages"]) == ("no-go", [{"name": "torch", "old": "1", "new": "2"}])
    assert "appeared in forward (user): mine.py:4: a new one" in done.err and "mine.py:3" not in done.err
    assert "vanished in forward (deepspeed): runtime/engine.py:7" in done.err


def test_folders_compare_without_a_matrix_and_name_tests_and_ops(two):
    store(two, "cpu-unit(old)", items=outcomes(a="passed", b="failed", c="passed"))
    store(two, "cpu-ops(old)", items=outcomes("ops", adam="built"))
    shutil.move(two.results, two.folder / "before")
    store(two, "cpu-unit(old)", items=outcomes(a="failed", b="passed"))
    store(two, "cpu-ops(old)", items=outcomes("ops", adam="failed"))
    (two.folder / "matrix.yaml").unlink()
    out = two.run("compare", "before", "./results", expect=1).out
    for words in (
        "a went from passed to failed: boom",
        "b went from failed to passed",
        "c vanished",
        "adam went from built to failed",
    ):
        assert words in out


def test_an_ambiguous_or_unknown_name_is_bad_usage(two):
    (two.folder / "new/runs").mkdir(parents=True)
    assert "write cpu/new or ./new" in two.run("compare", "old", "new", expect=2).err
    assert "did you mean 'old'" in two.run("compare", "oldd", "old", expect=2).err


def test_trials_are_compared_but_never_accepted_or_checked(two):
    store(two, OLD)
    store(two, OLD, "failed", swaps=["deepspeed==0.18.2"], phase="numerics", error="off")
    two.run("compare", "old", "old+deepspeed-0.18.2", expect=1)
    two.run("compare", "old", "old+deepspeed-0.18.3", expect=3)
    assert "--with deepspeed==0.18.2" in two.run("report").out
    two.run("accept")
    two.run("check")
    assert "+" not in (two.results / "baseline.csv").read_text()
    two.matrix({"old": ["torch==3"]})
    store(two, OLD)
    assert "out of date" in two.run("compare", "old", "old+deepspeed-0.18.2", expect=3).out


def test_accept_and_check(two):
    path = two.results / "baseline.csv"
    store(two, OLD, breaks=[a_break(3)], seconds=1.0)
    store(two, NEW)
    assert "no baseline yet" in two.run("check", expect=3).out
    two.run("accept")
    first = path.read_bytes()

    shutil.rmtree(two.results / "runs")
    store(two, OLD, breaks=[a_break(5)], seconds=2.0)
    assert f"{NEW} mlp: this matrix has no result" in two.run("check", expect=3).out
    two.run("check", OLD)
    two.run("accept")
    assert path.read_bytes() == first

    store(two, OLD)
    out = two.run("check", OLD).out
    assert "breaks fell from 1 to 0" in out and f"zeromatrix accept '{OLD}'" in out
    for status, code in (("failed", 1), ("error", 3)):
        store(two, OLD, status)
        two.run("accept", expect=code)
        two.run("check", expect=code)
    assert path.read_bytes() == first

    two.matrix({"old": ["torch==1"]})
    store(two, OLD)
    assert f"Dropped {NEW}" in two.run("accept").out


def resaved(text, delimiter=",", change=lambda rows: rows):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows(change(list(csv.reader(io.StringIO(text)))))
    return out.getvalue()


@pytest.fixture
def accepted(tmp_path):
    path = tmp_path / "baseline.csv"
    baseline.write(path, {KEY: facts(lines=[a_break(1, file="Mödel, v2.py"), a_break(2, **LIBRARY)])})
    return path


@pytest.mark.parametrize(
    "save",
    [
        lambda text: resaved(text, ";").replace("true", "TRUE").encode("utf-8-sig"),
        lambda text: ("sep=;\r\n" + resaved(text, ";") + ";;;\r\n").encode(),
        lambda text: resaved(text, "\t").encode("utf-16"),
        lambda text: resaved(text, change=lambda rows: [[name.title() for name in rows[0]], *rows[:0:-1]]).encode(),
        lambda text: resaved(text, change=lambda rows: [[*row[::-1], ""] for row in rows]).encode(),
        lambda text: text.replace(",2,", ",2.0,").replace("passed", "Passed").encode(),
    ],
)
def test_a_baseline_saved_from_a_spreadsheet(accepted, save):
    clean = baseline.read(accepted)
    accepted.write_bytes(save(accepted.read_text()))
    assert baseline.read(accepted) == clean


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("\n2,", "\n3,", "upgrade zeromatrix"),
        ("settled", "setled", "needs one column 'settled'"),
        ("true", "WAHR", ":2: settled: 'wahr' is not valid"),
        ("passed,2,", "passed,,", ":2: breaks is empty"),
        ("passed", "failed", "can't be in a baseline"),
        ("nodes\n", "nodes\n<<<<<<< HEAD\n", ":2: an unresolved merge conflict"),
        ("accelerator", "", "no header line"),
    ],
)
def test_a_wrong_baseline_names_the_cause(accepted, old, new, cause):
    accepted.write_text(accepted.read_text().replace(old, new))
    with pytest.raises(UsageError, match=cause):
        baseline.read(accepted)


def test_of_two_stacks_with_one_name_the_one_that_has_run_is_meant(work):
    stacks = "{stacks: {old: {install: a}, new: {install: b}}}"
    work.write("matrix.yaml", f"stages: [2]\naccelerators: {{cpu: {stacks}, xpu: {stacks}}}")
    assert "write cpu/old or xpu/old" in work.run("compare", "old", "new", expect=2).err
    for stack in ("old", "new"):
        store(work, f"xpu-zero2({stack})")
    work.run("compare", "old", "new")


def test_a_baseline_keeps_the_nodes(work):
    work.matrix({"old": ["a"]}, ranks=2)
    store(work, OLD)
    work.run("accept")
    work.matrix({"old": ["a"]}, nodes=2)
    store(work, OLD)
    assert "the two differ in nodes: 1 and 2" in work.run("check", expect=3).out
    work.run("accept")
    work.run("check")
