"""The features suite in matrix.yaml, in the results and in verdicts."""

import pytest

from tests.support.features import a_case
from tests.support.stored import store
from zeromatrix.base.errors import UsageError
from zeromatrix.cells.project import Project
from zeromatrix.store.merge import merge
from zeromatrix.verdict.check import against_baseline
from zeromatrix.verdict.facts import Facts, Pair

OLD, NEW = "cpu-features(old)", "cpu-features(new)"
TIED, BF16 = "stage=2 model=tied", "dtype=bf16 optimizer=adamw"
BIG = "stage=2 accumulation=3 model=tied"
RIGHT = [a_case("stage=2"), a_case(BIG), a_case(TIED)]
FAULTY = [a_case("stage=2"), a_case(BIG, "failed", TIED, figure=0.5), a_case(TIED, "failed", TIED)]


@pytest.fixture
def two(work):
    work.matrix({"old": ["torch"], "new": ["torch"]}, stages=[], features=True)
    return work


def test_the_key_gives_a_session_on_the_stack_s_ranks(work):
    stacks = {"a": {"features": False}, "b": {"features": {"ranks": 2}}, "c": {}}
    stacks = {name: {"install": "torch", **keys} for name, keys in stacks.items()}
    work.matrix(stacks, features=True, ranks=4)
    tasks = {task.key.session: task.ranks for task in work.project.all_tasks() if task.kind == "features"}
    assert tasks == {"cpu-features(b)": 2, "cpu-features(c)": 4}
    assert not any(session.default for session in work.project.select(["cpu-features"]))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"features": "sometimes"}, "sometimes"),
        ({"features": {"only": {"modle": []}}}, "did you mean 'model'"),
        ({"features": {"only": {"model": "tide"}}}, "model has no value 'tide'"),
        ({"features": {"only": {"stage": []}}}, "no case is left"),
        ({"features": {"cases": "bf16"}}, "'bf16' is not FEATURE=VALUE"),
        ({"known_failures": {"reason": "r", "cause": "stage=1 stage=2"}}, "stage stands twice"),
        ({"known_failures": {"reason": "r", "cause": TIED, "stage": 2}}, "a cause names its own stage"),
    ],
)
def test_a_mistake_is_named(work, keys, said):
    work.matrix({"one": ["torch"]}, **keys)
    with pytest.raises(UsageError, match=said):
        Project.load(work.folder / "matrix.yaml")


def test_a_cause_leads_to_its_script(two):
    store(two, OLD, items=RIGHT)
    store(two, NEW, items=[*FAULTY, a_case("stage=0 dtype=fp16", "unsupported", error="<b>no</b> fp16")])
    assert two.run("report", expect=1).text.count(f"cause: {TIED}: the update is off") == 1
    assert two.row("features.csv", stack="new", case=BIG) == {
        "accelerator": "cpu",
        "stack": "new",
        "case": BIG,
        "status": "failed",
        "cause": TIED,
        "figure": "0.5",
        "error": "the update is off",
    }
    (script,) = two.results.glob("causes/*/*")
    assert script.read_text().startswith(f"print({TIED!r})\n# ")
    page = (two.results / "index.html").read_text()
    assert f'href="{script.relative_to(two.results)}"' in page
    assert "<b>no</b>" not in page
    store(two, NEW, items=RIGHT)
    two.run("report")
    assert not script.exists()


def test_one_known_cause_hides_no_other(work):
    def row(*known):
        work.matrix({"new": ["torch"]}, stages=[], features=True, known_failures=[*known])
        (task,) = work.project.all_tasks()[-1:]
        return merge(work.project).results[task.key].row

    row()
    store(work, NEW, items=[*FAULTY, a_case(f"stage=0 {BF16}", "failed", BF16), a_case("stage=1 model=frozen")])
    tied = {"reason": "r", "cause": "model=tied stage=2"}
    assert (row(tied).status, row(tied).error) == ("failed", f"{BF16}: the update is off")
    assert row(tied, {"reason": "r", "cause": "dtype=bf16"}).status == "failed"
    assert row(tied, {"reason": "r", "cause": BF16, "error": "KeyError"}).status == "failed"
    assert row({"reason": "r", "error": "off"}).status == "failed"
    both = row(tied, {"reason": "r", "cause": [BF16, "model=frozen", "dtype=fp16"]})
    assert (both.status, both.note) == ("xfailed", "model=frozen passes, but is listed as a known failure")


@pytest.mark.parametrize(
    ("old", "new", "code", "said"),
    [
        (RIGHT, FAULTY, 1, f"{TIED}: 2 cases went to failed"),
        (RIGHT, [*RIGHT[:2], a_case(TIED, "unsupported")], 1, "1 case went to unsupported"),
        (RIGHT, [*RIGHT[:2], a_case(TIED, "error")], 1, "1 case went to error"),
        (RIGHT[:2], [*RIGHT[:2], FAULTY[2]], 1, f"{TIED}: 1 case went to failed"),
        (RIGHT[:2], [*RIGHT[:2], a_case(TIED, "unsupported")], 0, ""),
        (RIGHT, RIGHT[:1], 0, ""),
        (FAULTY, RIGHT, 0, "2 cases went to passed"),
    ],
)
def test_compare(two, old, new, code, said):
    keys = [store(two, session, items=items).key for session, items in ((OLD, old), (NEW, new))]
    results = merge(two.project).results
    verdict = against_baseline([Pair(keys[1], *(Facts.of(results[key]) for key in keys))])
    assert verdict.exit_code == code
    assert any(said in finding.text for finding in verdict.findings) if said else not verdict.findings


def test_a_passed_case_may_not_become_a_known_failure(work):
    work.matrix({"new": ["torch"]}, stages=[], features=True, known_failures={"reason": "r", "cause": [TIED, BF16]})
    known = a_case(f"stage=0 {BF16}", "failed", BF16)
    store(work, NEW, items=[*RIGHT, known])
    work.run("accept")
    store(work, NEW, items=[*FAULTY, known])
    assert f"{TIED}: 2 cases went to xfailed" in work.run("check", expect=1).text
