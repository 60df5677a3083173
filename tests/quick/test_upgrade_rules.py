"""The rules on trajectories, checkpoints, graph breaks and cost."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.stored import a_break, a_check, store
from tests.support.trajectories import conditions, steps
from zeromatrix.actions.upgrade.trials import shows
from zeromatrix.matrix.schema import Gates
from zeromatrix.model.records import Key, Result, Row, breaking_lines
from zeromatrix.verdict.facts import Facts, Pair, Turns
from zeromatrix.verdict.rules import judge

KEY = Key("cpu", "one", 2, "mlp")
LIBRARY = {"owner": "other", "file": "transformers/x.py", "library": "transformers"}


def result(trajectory=None, under=None, failing=(), lines=(), **fields):
    checks = [a_check(name, "failed" if name in failing else "passed") for name in ("gradients", "settings", "resume")]
    first = next((check for check in checks if check.status == "failed"), None)
    fields = {"breaks": len(breaking_lines(lines)), "model_graphs": 1, "settled": True, "device": "cpu", **fields}
    row = (
        Row.of(KEY, "failed", phase=first.phase, error=first.detail, **fields)
        if first
        else Row.of(KEY, "passed", **fields)
    )
    return Result(row, lines, checks=checks, steps=trajectory or steps(), conditions=under or conditions())


def pair(new, old=None, gates=None, in_upgrade=True, **more):
    return Pair(KEY, Facts.of(old or result()), Facts.of(new), Gates(**gates or {}), in_upgrade, **more)


def verdict(*args, **kwargs):
    return judge([pair(*args, **kwargs)])


def test_a_run_against_itself_has_no_finding():
    found = verdict(result(), gates={"memory": 1})
    assert (found.findings, found.unchecked) == ([], [])


@pytest.mark.parametrize("name", ["loss", "grad_norm", "used_norm", "update_norm"])
@pytest.mark.parametrize(("factor", "level"), [(0.25, "no-go"), (1.11, "no-go"), (1.03, "change"), (0.95, "change")])
def test_a_steady_difference_has_its_factor(name, factor, level):
    (finding,) = verdict(result(steps(**{name: factor}))).findings
    assert (finding.level, finding.factor, finding.part) == (level, factor, "training") and name in finding.text


@given(st.lists(st.floats(0.995, 1.005), min_size=6, max_size=6))
def test_rounding_is_no_finding(noise):
    assert verdict(result(steps(loss=noise, update_norm=noise))).findings == []


def test_one_step_is_enough_to_part_and_the_gate_can_be_moved():
    new = result(steps(used_norm=[1, 1, 1, 0.8, 1, 1]))
    (finding,) = verdict(new).findings
    assert finding.level == "no-go" and "used_norm differs at step 4" in finding.text and finding.factor is None
    assert verdict(new, gates={"trajectory": 0.3}).outcome == "go"
    off = verdict(new, gates={"trajectory": "off"})
    assert (off.outcome, [each.what for each in off.unchecked]) == ("go", ["trajectory"])


@pytest.mark.parametrize(("lr", "outcome"), [("0.001 0.001", "go"), ("0.001 0.002", "no-go"), ("0", "no-go")])
def test_every_groups_rate_counts(lr, outcome):
    assert verdict(result(steps(lr=lr))).outcome == outcome


@pytest.mark.parametrize(
    ("changed", "why"),
    [
        ({"weights": "other"}, "different weights"),
        ({"data": "1 4 -2 5 0.7 4 1 4 -2 5 0.5 4"}, "input x has other data from step 3"),
        ({"random": "1 9 3 4 5 6"}, "other random numbers from step 2"),
    ],
)
@pytest.mark.parametrize("factor", [1, 2])
def test_what_did_not_run_alike_is_not_compared(changed, why, factor):
    new = result(steps(loss=factor), conditions(**changed))
    (finding,) = verdict(new).findings
    assert finding.level == "could-not-tell" and why in finding.text and "trajectory: off" in finding.text
    compared = verdict(new, in_upgrade=False)
    assert compared.outcome == "go" and why in compared.unchecked[0].reason
    assert verdict(result(steps(lr="0.002"), conditions(**changed))).outcome == "no-go"


def test_dropout_that_has_stopped_is_a_change_of_training_and_not_of_randomness():
    assert verdict(result(steps(loss=0.5), conditions(random="0 0 0 0 0 0"))).outcome == "no-go"


def test_an_old_that_parts_from_itself_cannot_tell():
    new = result(steps(loss=2))
    assert verdict(new, old_again=result()).outcome == "no-go"
    assert "OLD parts from itself" in verdict(new, old_again=result(steps(loss=1.5))).ranked[0].text


def test_a_mended_fault_parts_the_trajectories_as_a_gain():
    found = verdict(result(steps(grad_norm=4)), old=result(failing=["settings"]))
    assert [finding.level for finding in found.findings] == ["gain", "gain"]
    # A checkpoint that was mended explains nothing of the training.
    assert verdict(result(steps(grad_norm=4)), old=result(failing=["resume"])).outcome == "no-go"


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
    assert verdict(slow, gates={"time": 1.2}, turns=Turns([1.0] * len(times), times)).outcome == outcome


def test_a_trial_is_good_only_if_it_could_have_shown_the_symptom():
    (parted,) = verdict(result(steps(used_norm=0.5))).findings
    (wrong,) = verdict(result(failing=["settings"])).findings
    trials = {
        "same": result(),
        "parted": result(steps(used_norm=0.4)),
        "both checks": result(steps(used_norm=0.4), failing=["gradients", "settings"]),
        "other data": result(under=conditions(weights="other")),
        "crash": Result(Row.of(KEY, "failed", phase="import", error="ImportError")),
    }
    assert {name: (shows(pair(each), parted), shows(pair(each), wrong)) for name, each in trials.items()} == {
        "same": ("good", "good"),
        "parted": ("bad", "good"),
        "both checks": ("not judged", "bad"),
        "other data": ("not judged", "good"),
        "crash": ("not judged", "not judged"),
    }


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
