"""Go needs evidence, in every command."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.lab import ACCUMULATION, SPLIT_SCRIPT, Lab, StoredLadder, judged, made, result, side, verdict
from tests.support.rows import a_check, crashed
from tests.support.stored import store
from tests.support.traces import Run
from zeromatrix.actions.bisect import Candidate, search
from zeromatrix.model.reasons import Reason
from zeromatrix.model.records import TraceFile
from zeromatrix.protocol.changes import FP32
from zeromatrix.verdict.verdict import joined


def times(factor, since=0):
    return lambda name, step, values: values * (factor if step >= since else 1)


def why(found):
    return found.outcome, found.ranked[0].reason


def test_a_run_against_itself_has_no_finding():
    assert verdict(result(), gates={"memory": 1}).findings == []


def test_an_old_that_crashes_leaves_nothing_to_compare():
    assert why(verdict(result(), old=crashed())) == ("could-not-tell", Reason.NO_RESULT)


def test_a_known_crash_on_both_sides_is_allowed_beside_a_row_that_trains():
    known = verdict(crashed("xfailed"), crashed("xfailed"))
    assert known.outcome == "could-not-tell"
    alone = replace(known, findings=[finding for finding in known.findings if finding.key])
    assert joined([alone, verdict(result())]).outcome == "go"


@pytest.mark.parametrize("cause", ["no device", "memory", "time", "missing module", "arguments"])
def test_a_limit_that_stops_both_sides_cannot_tell_and_a_crash_of_new_alone_is_no_go(cause):
    stopped = crashed().with_row(phase="init", cause=cause)
    assert why(verdict(stopped, stopped)) == ("could-not-tell", Reason(cause))
    assert why(verdict(stopped)) == ("no-go", Reason.FAILS)


def test_unchecked_gradients_cannot_tell_unless_the_user_has_turned_the_check_off():
    unchecked = Run(skipped=["gradients"], gradient=times(np.nan)).result()
    assert why(verdict(unchecked, old=unchecked)) == ("could-not-tell", Reason.NOT_AUDITED)
    off = unchecked._replace(checks=[a_check("gradients", "skipped", cause="turned off"), *unchecked.checks[1:]])
    found = verdict(off, old=off)
    assert found.outcome == "go" and found.comparison.evidence.startswith("the losses and updates are the same")


def test_gradients_that_are_all_zero_are_no_evidence():
    idle = Run(gradient=times(0))
    assert why(verdict(idle, idle)) == ("could-not-tell", Reason.INCONCLUSIVE)


@pytest.mark.parametrize("in_upgrade", [True, False])
@pytest.mark.parametrize("trace", [None, TraceFile("damaged", lambda: b"PK")])
def test_a_missing_or_damaged_trace_is_never_go(trace, in_upgrade):
    without = result()._replace(trace=trace)
    for old in (result(), without):
        assert why(verdict(without, old, in_upgrade=in_upgrade)) == ("could-not-tell", Reason.NO_TRACE)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("is_new", [True, False])
def test_an_update_that_is_not_finite_on_one_side_is_a_difference(value, is_new):
    with np.errstate(invalid="ignore"):
        broken = Run(update=times(value, since=3))
        found = verdict(broken, Run()) if is_new else verdict(Run(), broken)
    first = found.ranked[0].difference
    assert (found.outcome, first.kind, first.step) == ("no-go", "update", 3)


def noisy(run):
    """As a pretrained model's perturbed run is in bf16."""
    return replace(run, noise=0.07 if run.dtype == "bfloat16" else 3e-5, rounding="perturbed")


ROUNDED = Run(noise=0.06, rounding="new")


def slightly_off(name, step, values):
    return values + 0.08 * np.roll(values, 1)


def test_where_16_bits_would_hide_a_fault_the_pair_is_repeated_in_fp32():
    right, asked = judged(ROUNDED, nudged=noisy)
    assert right.outcome == "go" and {"old+fp32", "new+fp32"} <= set(asked)
    (hidden,) = [limit.reason for limit in right.unchecked if "16 bits" in limit.what]
    assert 0.18 < float(hidden.split("up to ")[1].partition("%")[0]) / 100 < 0.26
    assert why(verdict(replace(ROUNDED, gradient=slightly_off), nudged=noisy)) == ("no-go", Reason.DIFFERS)
    assert verdict(ROUNDED, nudged=noisy, new_fp32=lambda _: crashed()).outcome == "could-not-tell"
    assert verdict(ROUNDED, nudged=noisy, fp32=lambda run: run).outcome == "could-not-tell"


def test_a_difference_in_16_bits_counts_without_a_run_in_fp32():
    found, asked = judged(replace(ROUNDED, gradient=times(2)), nudged=noisy, in_upgrade=False)
    assert found.outcome == "no-go" and not any(FP32 in name for name in asked)


FAULTS = {
    "gradient": {"gradient": times(1.5)},
    "gradient within bf16's noise": {"gradient": slightly_off, "noise": 0.06, "rounding": "faulty"},
    "loss": {"loss": times(1.5)},
    "update": {"update": times(2)},
    "late update": {"update": times(np.nan, since=4)},
    "rate": {"rate": times(10)},
    "setting": {"settings": {"weight_decay": 0.0}},
    "start": {"start": times(2)},
    "samples": {"tokens": lambda name, step, tokens: tokens + (step > 1)},
    "length": {"steps": range(1, 2)},
}
LOSSES_OF_EVIDENCE = {
    "can't be made": lambda run: None,
    "crashes": lambda run: crashed(),
    "error": lambda run: crashed("error"),
    "times out": lambda run: crashed().with_row(phase="train", cause="time"),
    "no trace": lambda run: run.result()._replace(trace=None),
    "damaged trace": lambda run: run.result()._replace(trace=TraceFile("damaged", lambda: b"PK")),
    "gradients unseen": lambda run: replace(run, gradient=times(np.nan), skipped=["gradients"]),
    "update unjudged": lambda run: replace(run, skipped=["update"]),
    "samples unseen": lambda run: replace(run, engine={**run.engine, "inputs": {}}),
}


def lab_with(fault, is_faulty, losses):
    """`losses` says, by their number, which runs lose what evidence."""

    def train(side, changes):
        training = Run(engine={"micro_steps": changes.accumulation or ACCUMULATION})
        training = replace(training, **FAULTS[fault]) if is_faulty(side, changes) else training
        training = made(training, changes, **({"nudged": noisy} if "noise" in fault else {}))
        lose = LOSSES_OF_EVIDENCE.get(losses.get(len(lab.asked) - 1))
        # With the samples unseen, this made-up fault would be no fault at all.
        is_needless = losses.get(len(lab.asked) - 1) == "samples unseen" and fault == "samples"
        return lose(training) if lose and not is_needless else training

    lab = Lab(train)
    return lab


def parity_is_go(fault, losses):
    lab = lab_with(fault, lambda _, changes: changes.accumulation, losses)
    return lab.parity(side(SPLIT_SCRIPT)).outcome == "go"


def upgrade_is_go(fault, losses, command=Lab.upgrade):
    old, new = side(), side()
    return command(lab_with(fault, lambda side, _: side is new, losses), old, new).outcome == "go"


def compare_is_go(fault, losses):
    return upgrade_is_go(fault, losses, Lab.compare)


def bisect_calls_it_good(fault, losses):
    sides = {Candidate(label, ""): side() for label in ("good", "faulty", "bad")}
    lab = lab_with(fault, lambda side, _: side is not sides[Candidate("good", "")], losses)
    found = search(list(sides), StoredLadder(lambda version: lab.stored(sides[version]), lab.runs))
    has_another_symptom = found.ladder[-1].results[0].row.status == "failed"
    return found.last_good == "faulty" and not has_another_symptom


@pytest.mark.parametrize("is_go", [parity_is_go, upgrade_is_go, compare_is_go, bisect_calls_it_good])
@settings(max_examples=60)
@given(
    st.sampled_from(list(FAULTS)),
    st.dictionaries(st.integers(0, 7), st.sampled_from(list(LOSSES_OF_EVIDENCE)), max_size=3),
)
def test_less_evidence_never_gives_go(is_go, fault, losses):
    with np.errstate(invalid="ignore"):
        assert not is_go(fault, losses)


@pytest.mark.parametrize("is_go", [parity_is_go, upgrade_is_go, compare_is_go])
def test_without_a_fault_those_same_commands_are_go(is_go, monkeypatch):
    monkeypatch.setitem(FAULTS, "none", {})
    assert is_go("none", {})


def test_a_row_whose_training_was_not_checked_has_not_passed(work):
    why = "zeromatrix can't follow the weights of MiCS"
    checks = [a_check("leak"), *(a_check(name, "skipped", detail=why) for name in ("gradients", "update"))]
    work.write("train.py", "")
    work.matrix({"old": ["a"], "new": ["b"]}, workloads={"mlp": {"script": "train.py"}})
    for stack in ("old", "new"):
        store(work, f"cpu-zero2({stack})", checks=checks)
    assert "its training was not checked" in work.run("report", expect=3).out
    assert work.run("compare", "old", "new", "--json", expect=3).json["parts"]["training"] == "could-not-tell"


@pytest.mark.parametrize(("figure", "code"), [(0.01, 0), (0.2, 3)])
def test_a_pass_of_gradients_under_the_limit_that_grew_counts_only_if_it_was_small(work, figure, code):
    work.write("train.py", "")
    work.matrix({"old": ["a"]}, workloads={"mlp": {"script": "train.py"}})
    store(work, "cpu-zero2(old)", checks=[a_check("update"), a_check("gradients", version=1, figure=figure)])
    work.run("compare", "old", "old", expect=code)


@pytest.mark.parametrize(
    ("allow", "message"), [("setings", "did you mean 'settings'"), ("settings:", "lacks a name"), ("loss:x", "no name")]
)
def test_a_wrong_allowance_names_the_cause(work, allow, message):
    work.matrix({"one": ["a"]}, gates={"allow": [allow]})
    assert message in work.run("list", expect=2).err
    assert message in work.run("upgrade", "one", "one", "--allow", allow, expect=2).err
