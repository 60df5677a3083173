"""How each axis is judged, on traces that are made up."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.lab import ACCUMULATION, MICRO, SPLIT_SCRIPT, Lab, made, side
from tests.support.rows import KEY, crashed
from tests.support.traces import STEPS, Run
from zeromatrix.axes.axis import Variant, one_variant
from zeromatrix.axes.table import AXES
from zeromatrix.model.reasons import Reason
from zeromatrix.pages import names
from zeromatrix.pages.answers import parity as words
from zeromatrix.protocol.changes import NO_CHANGES, PERTURBED, RESUMED, Changes, switched
from zeromatrix.protocol.restart import stop_step
from zeromatrix.protocol.trace import TrainerPlan


def larger(name, step, values):
    return values * 1.5


def parity(change=lambda changes, run: run, only=(), allow=(), script=SPLIT_SCRIPT, restart="--resume", **layout):
    """`change` gets a run's changes and the right training, and gives that run's training or result."""

    def train(side, changes):
        right = Run(engine={"micro_steps": changes.accumulation or ACCUMULATION}, header={"saved_after": 3})
        return change(changes, made(right, changes))

    lab = Lab(train)
    answer = lab.parity(side(script, restart, **layout), only, allow)
    return answer, [changes for _, changes in lab.asked if changes.settings and not changes.is_control]


def judged(axis, *args, **options):
    answer, variants = parity(*args, only=[axis], **options)
    return next(iter(answer.outcomes.values())), variants


def axes(answer):
    return {name: (axis.status, axis.reason) for (_, name), axis in answer.outcomes.items()}


def wrong_where(holds, **fault):
    fault = fault or {"gradient": larger}
    return lambda changes, run: replace(run, **fault) if holds(changes) else run


@pytest.mark.parametrize("axis", ["stage", "accumulation", "ranks", "restart"])
def test_the_same_training_passes_with_one_further_run(axis):
    outcome, variants = judged(axis, ranks=2)
    assert outcome.status == "passed" and len(variants) == 1
    assert ("when resumed on one rank" in outcome.detail) == (axis == "restart")


def test_a_fault_that_zero_1_and_zero_2_share_is_found():
    outcome, variants = judged("stage", wrong_where(lambda changes: changes.stage in (None, 1)))
    assert (outcome.status, outcome.reason, [one.stage for one in variants]) == ("failed", Reason.DIFFERS, [0, 3])


def test_a_third_stage_says_which_is_the_odd_one_out():
    own, _ = judged("stage", wrong_where(lambda changes: changes.stage is None), stage=3)
    assert (own.status, own.difference.kind) == ("failed", "gradient")
    assert "Your run is the odd one out, as it differs from the ZeRO-1 run too" in own.detail
    other, _ = judged("stage", wrong_where(lambda changes: changes.stage == 0), stage=3)
    assert other.status == "passed" and "The ZeRO-0 run differs from both" in other.detail


def test_a_ddp_run_that_accumulates_wrongly_is_the_odd_one_out():
    def change(changes, run):
        header = {"trainer": TrainerPlan(MICRO, ACCUMULATION, 40, 40)}
        run = replace(run, dtype="float32", header=header, noise=min(run.noise, 3e-5))
        accumulates_under_ddp = changes.stage == "ddp" and changes.accumulation != 1
        return replace(run, gradient=larger) if accumulates_under_ddp else run

    outcome, _ = judged("stage", change)
    assert (outcome.status, outcome.against.stage, outcome.against.accumulation) == ("passed", "ddp", 1)


def test_no_stage_outvotes_ddp():
    def change(changes, run):
        header = {"trainer": TrainerPlan(MICRO, ACCUMULATION, 40, 40)}
        run = replace(run, dtype="float32", header=header, noise=min(run.noise, 3e-5))
        return run if changes.stage == "ddp" else replace(run, gradient=larger)

    outcome, variants = judged("stage", change)
    assert (outcome.status, [one.stage for one in variants]) == ("failed", ["ddp", "ddp", 0])


def test_a_variant_that_fails_its_checks_or_crashes_is_passed_over():
    def change(changes, run):
        return {0: replace(run, failing=("gradients",)), 1: crashed()}.get(changes.stage, run)

    outcome, variants = judged("stage", change, stage=3)
    assert (outcome.status, [one.stage for one in variants]) == ("passed", [0, 1, 2])
    outcome, _ = judged("stage", lambda changes, run: crashed() if changes else run)
    assert (outcome.status, outcome.reason) == ("error", Reason.NO_RESULT)


def too_large(holds):
    return lambda changes, run: crashed().with_row(cause="memory") if holds(changes) else run


def test_a_batch_that_does_not_fit_is_split_the_other_way():
    outcome, variants = judged("accumulation", too_large(lambda changes: changes.micro_batch > MICRO))
    assert outcome.status == "passed"
    assert [(one.micro_batch, one.accumulation) for one in variants] == [(8, 1), (4, 2), (1, 8)]


def test_the_headline_names_each_exception_and_only_has_none(tmp_path):
    change = too_large(lambda changes: changes.stage is not None)
    answer, _ = parity(change, restart="")
    assert words.report(answer, tmp_path).headline == (
        "Verdict: go for the checks and for accumulation, precision; not tried: stage, restart, reload"
    )
    for axis, reason in (("stage", Reason.DOES_NOT_FIT), ("restart", Reason.NO_RESTART)):
        answer, _ = parity(change, restart="", only=[axis, "accumulation"])
        assert (answer.outcome, axes(answer)[axis]) == ("could-not-tell", ("error", reason))


def test_a_fault_that_grows_with_the_accumulation_is_not_blamed_on_the_ranks():
    def change(changes, run):
        return replace(run, gradient=lambda name, step, values: values / (changes.accumulation or ACCUMULATION))

    assert [judged(axis, change, ranks=2)[0].status for axis in ("accumulation", "ranks")] == ["failed", "passed"]
    assert judged("ranks", wrong_where(lambda changes: not changes.ranks), ranks=2)[0].status == "failed"


def other_tokens(since):
    return lambda name, step, values: values + (step >= since)


@pytest.mark.parametrize("script", [SPLIT_SCRIPT, "train.py {accumulation=4}"])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"tokens": other_tokens(1)}, Reason.OTHER_SAMPLES),
        ({"tokens": other_tokens(2)}, Reason.OTHER_SAMPLES),
        ({"steps": range(1, 2)}, Reason.OTHER_LENGTH),
        ({"engine": {"micro_steps": ACCUMULATION}}, Reason.NO_EFFECT),
    ],
)
def test_an_axis_that_applies_and_gives_no_result_is_not_made_up_for_by_another(fault, reason, script):
    answer, _ = parity(wrong_where(lambda changes: changes.accumulation, **fault), script=script)
    assert (answer.outcome, axes(answer)["accumulation"]) == ("could-not-tell", ("error", reason))
    assert axes(answer)["stage"] == ("passed", None)


@pytest.mark.parametrize(
    ("own_ends", "other_ends", "epoch_steps", "status"),
    [([3], [2], 3, "passed"), ([], [3], 3, "failed"), ([], [3], 0, "error"), ([6], [6], 6, "error")],
)
def test_other_samples_are_excused_only_where_both_loaders_came_to_their_end(own_ends, other_ends, epoch_steps, status):
    def change(changes, run):
        plan = TrainerPlan(MICRO, ACCUMULATION, 40, epoch_steps) if epoch_steps else None
        if changes.accumulation:
            return replace(run, tokens=other_tokens(3), header={"trainer": plan, "epoch_ends": other_ends})
        return replace(run, header={"trainer": plan, "epoch_ends": own_ends})

    assert judged("accumulation", change)[0].status == status


def test_other_samples_after_a_restart_are_a_failure():
    restart, _ = judged("restart", wrong_where(lambda changes: RESUMED in changes, tokens=other_tokens(1)))
    assert (restart.status, restart.difference.kind) == ("failed", "data")


def test_gradients_that_were_not_judged_are_never_go():
    unseen = wrong_where(lambda _: True, skipped=["gradients"], gradient=lambda name, step, values: values * np.nan)
    for options in ({}, {"script": "train.py", "stage": "ddp", "restart": ""}):
        answer, _ = parity(unseen, **options)
        assert (answer.outcome, words.as_json(answer)["cause"]) == ("could-not-tell", Reason.NOT_AUDITED)
        assert "to the last bit" not in str(words.as_json(answer))


def test_a_run_to_which_no_axis_applies_is_judged_by_its_checks():
    for failing, outcome in (((), "go"), (["update"], "no-go")):
        change = wrong_where(lambda _: True, engine={"micro_steps": 1}, failing=failing)
        assert parity(change, script="train.py", stage="ddp", restart="")[0].outcome == outcome


@pytest.mark.parametrize("cause", ["no device", "memory", "time", "missing module", "arguments", "not started"])
def test_a_run_that_is_stopped_by_no_fault_of_its_training_cannot_tell_and_says_what_to_do(cause, tmp_path):
    answer, _ = parity(lambda *_: crashed().with_row(phase="init", cause=cause))
    assert (answer.outcome, words.as_json(answer)["cause"]) == ("could-not-tell", cause)
    advice = words.report(answer, tmp_path).briefs[-1].texts
    assert len(advice) == 2 and "release" not in str(advice)
    assert parity(lambda *_: crashed().with_row(phase="train"))[0].outcome == "no-go"


def test_a_loss_that_is_only_logged_wrongly_says_so_and_may_be_allowed():
    def change(changes, run):
        return replace(run, more_tables={"logged": np.full(STEPS, 3.0 if changes.accumulation else 12.0)})

    outcome, _ = judged("accumulation", change)
    assert (outcome.status, outcome.reason) == ("failed", Reason.ONLY_THE_LOG)
    assert judged("accumulation", change, allow=["loss"])[0].status == "passed"


@pytest.mark.parametrize("axis", ["stage", "ranks", "compile", "device"])
def test_an_axis_that_does_not_apply_is_left_out_unless_it_is_named(axis):
    assert axes(parity(stage=0)[0])[axis] == ("skipped", Reason.DOES_NOT_APPLY)
    named, _ = parity(stage=0, only=[axis, "accumulation"])
    assert (named.outcome, axes(named)[axis]) == ("could-not-tell", ("error", Reason.DOES_NOT_APPLY))


def test_a_script_that_stays_compiled_does_not_pass_that_axis():
    outcome, _ = judged("compile", wrong_where(lambda _: True, row={"model_graphs": 1}))
    assert (outcome.status, outcome.reason) == ("error", Reason.NO_EFFECT)


def test_a_new_axis_takes_one_entry(monkeypatch, tmp_path):
    variant = Variant(changes=switched("unfused"), description="the same run unfused", name="the unfused run")
    offered = one_variant(variant, applies=lambda own_run: True, why_not="")
    monkeypatch.setitem(AXES, "fusion", replace(AXES["stage"], variants=offered, workaround="Don't fuse."))
    answer, _ = parity(wrong_where(lambda changes: "unfused" in changes))
    assert axes(answer)["fusion"] == ("failed", Reason.DIFFERS)
    assert "Don't fuse." in words.report(answer, tmp_path).briefs[-1].texts


def test_a_long_first_epoch_is_shortened_for_the_restart():
    def change(changes, run):
        plan = TrainerPlan(MICRO, ACCUMULATION, 40, changes.epoch_steps or 20)
        header = {"trainer": plan, "planned_steps": 40, "saved_after": stop_step(STEPS, 40, plan)}
        first = header["saved_after"] + 1 if RESUMED in changes else 1
        return replace(run, header=header, steps=range(first, STEPS + 1))

    outcome, _ = judged("restart", change, restart="")
    assert outcome.detail.startswith("Resumed after step 4, inside the second epoch of data that was cut to 3 steps")


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (NO_CHANGES, ""),
        (switched(PERTURBED), " [measuring rounding noise]"),
        (Changes(stage=0), " [at ZeRO-0]"),
        (
            Changes(("resumed", "resharded"), ranks=1, micro_batch=2, accumulation=4, last_step=8),
            " [on 1 rank, micro-batch 2, accumulation 4, resumed]",
        ),
    ],
)
def test_a_progress_line_says_what_a_user_would(changes, said):
    assert names.run(KEY, "", changes) == f"{KEY}{said}"


@given(st.integers(4, 40), st.integers(4, 100), st.integers(0, 60))
def test_a_restart_stops_inside_an_epoch_with_a_step_to_follow(steps, planned, epoch):
    stop = stop_step(steps, planned, TrainerPlan(MICRO, ACCUMULATION, planned, epoch))
    assert 0 < stop < planned
    assert epoch < 2 or stop % epoch
    if 1 < epoch <= 3 and planned > epoch + 1:
        assert stop > epoch
