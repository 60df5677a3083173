"""The rules on checkpoints, graph breaks and cost."""

import pytest

from tests.support.lab import result, verdict
from tests.support.rows import KEY, crashed
from tests.support.stored import a_break, store
from tests.support.traces import Run
from tests.support.trajectories import conditions, steps
from zeromatrix.experiments.shows import shows
from zeromatrix.model.records import Result, Row
from zeromatrix.verdict import cost
from zeromatrix.verdict.facts import Turns

LIBRARY = {"owner": "other", "file": "transformers/x.py", "library": "transformers"}


def test_a_fault_on_both_sides_is_named_so_and_hides_no_new_one():
    found = verdict(result(failing=["gradients", "resume"]), old=result(failing=["gradients"]))
    assert [(each.part, each.already_there) for each in found.findings] == [("training", True), ("checkpoints", False)]
    assert "already there" in found.findings[0].text


@pytest.mark.parametrize(
    ("status", "outcome"),
    [("passed", "go"), ("failed", "no-go"), ("skipped", "could-not-tell"), (None, "could-not-tell")],
)
def test_new_must_resume_olds_checkpoint(status, outcome):
    found = verdict(result(under=conditions(handover=status)))
    assert (found.outcome, found.of_part("checkpoints"), found.of_part("training")) == (outcome, outcome, "go")


def test_a_part_that_was_never_reached_is_not_go():
    found = verdict(Result(Row.of(KEY, "failed", phase="import", error="ImportError")))
    assert [found.of_part(part) for part in ("training", "checkpoints", "cost")] == ["no-go", *["not checked"] * 2]


@pytest.mark.parametrize(
    ("gate", "in_library", "in_own_code"), [("all", "no-go", "no-go"), ("user", "go", "no-go"), ("off", "go", "go")]
)
def test_the_gate_says_whose_breaks_decide(gate, in_library, in_own_code):
    gates = {"breaks": gate}
    assert verdict(result(lines=[a_break(3, **LIBRARY)]), gates=gates).outcome == in_library
    assert verdict(result(lines=[a_break(3)]), gates=gates).outcome == in_own_code
    assert verdict(result(model_graphs=0), gates=gates).outcome == "no-go"


def test_one_error_in_a_library_is_one_finding_and_more_graphs_are_no_gain():
    skipped = [a_break(line, "deepspeed", "e.py", f"hook{line}", kind="skipped_frame") for line in range(5)]
    cuts = [a_break(9, **LIBRARY, hint="Try this.", dynamo_id="GB0059", called_from="mine.py:12")]
    found = verdict(result(lines=cuts, model_graphs=5), old=result(lines=skipped))
    texts = [finding.text for finding in found.findings]
    assert {finding.level for finding in found.findings} == {"change"} and len(texts) == 4
    assert any(text.startswith("5 breaks vanished") for text in texts)
    assert any("(transformers)" in text and "GB0059; called from mine.py:12; hint: Try this." in text for text in texts)


@pytest.mark.parametrize(
    ("old", "new", "outcome"),
    [
        ((100, 50), (120, 50), "no-go"),
        ((100, 50), (109, 50), "go"),
        ((1000, 50), (1010, 60), "no-go"),  # beside a large bucket
        ((100, 50), (100, 90), "go"),  # a buffer that is now kept between steps
        ((0.1, 0.1), (1.1, 0.1), "go"),  # the heap's resolution
        ((0.1, 0.1), (0.12, 0.12), "no-go"),
    ],
)
def test_memory(old, new, outcome):
    was, now = (result(steps(memory_mb=peak, held_mb=held)) for peak, held in (old, new))
    assert verdict(now, was, {"memory": 1.1}).of_part("cost") == outcome
    assert verdict(now, was).outcome == "go"


@pytest.mark.parametrize(
    ("times", "outcome"),
    [([1.1] * 3, "go"), ([1.5] * 7, "no-go"), ([1.5] * 5 + [0.9] * 2, "could-not-tell"), ([], "could-not-tell")],
)
def test_time_decides_only_by_its_gate_and_after_turns(times, outcome):
    slow = result(steps(seconds=3.0))
    assert verdict(slow).outcome == verdict(slow, gates={"time": 1.2}, in_upgrade=False).outcome == "go"
    untimed = verdict(slow, gates={"time": 1.2})
    assert (
        untimed.adding(cost.time_findings(untimed.pairs[0], Turns([1.0] * len(times), times), 1.2)).outcome == outcome
    )


def test_a_trial_is_good_only_if_it_could_have_shown_the_symptom():
    def halved(name, step, values):
        return values / 2

    parted = verdict(Run(optimizer_gradient=halved)).ranked[0]
    wrong = verdict(Run(failing=["settings"])).ranked[0]
    trials = {
        "same": Run(),
        "parted": Run(optimizer_gradient=halved),
        "both checks": Run(optimizer_gradient=halved, failing=["gradients", "settings"]),
        "other start": Run(start=halved),
        "crash": Result(Row.of(KEY, "failed", phase="import", error="ImportError")),
    }
    assert {
        name: tuple(shows(verdict(trial, Run()), sought).judgement for sought in (parted, wrong))
        for name, trial in trials.items()
    } == {
        "same": ("good", "good"),
        "parted": ("bad", "good"),
        "both checks": ("not judged", "bad"),
        "other start": ("not judged", "good"),
        "crash": ("not judged", "not judged"),
    }


def test_a_trial_that_was_never_resumed_is_not_good_for_a_fault_of_the_restart():
    saved = Run(header={"saved_after": 3})
    sought = verdict(Run(), saved, new_resumed=lambda _: crashed()).ranked[0]
    assert shows(verdict(Run(), saved), sought).judgement == "good"
    assert shows(verdict(Run(settings={"weight_decay": 0}), saved), sought).judgement == "not judged"


def test_gates_merge_over_the_levels_and_put_no_row_out_of_date(work):
    work.matrix({"old": ["a"], "new": ["b"]})
    store(work, "cpu-zero2(old)", trajectory=steps(), conditions=conditions())
    store(
        work, "cpu-zero2(new)", breaks=[a_break(3, **LIBRARY)], trajectory=steps(memory_mb=150), conditions=conditions()
    )
    assert work.run("compare", "old", "new", "--json", expect=1).json["parts"]["cost"] == "go"
    work.matrix(
        {"old": ["a"], "new": {"install": ["b"], "gates": {"memory": 1.6}}}, gates={"breaks": "user", "memory": 1.2}
    )
    work.run("compare", "old", "new")
    work.matrix({"old": ["a"], "new": ["b"]}, gates={"breaks": False}, workloads={"mlp": {"gates": {"memory": 1.2}}})
    parts = work.run("compare", "old", "new", "--json", expect=1).json["parts"]
    assert (parts["compile"], parts["cost"]) == ("go", "no-go")


@pytest.mark.parametrize(
    ("gates", "message"),
    [
        ({"memory": 0.1}, "write 1.1"),
        ({"time": "20%"}, "gates.time: expected a number"),
        ({"breaks": "users"}, "'user'"),
    ],
)
def test_a_wrong_gate_names_the_cause(work, gates, message):
    work.matrix({"one": ["a"]}, gates=gates)
    assert message in work.run("list", expect=2).err
