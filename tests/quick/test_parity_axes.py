"""How each axis is judged, on traces that are made up."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.pairs import crashed
from tests.support.traces import STEPS
from tests.support.traces import Run as Training
from zeromatrix.comparison.excuses import Excuses
from zeromatrix.parity.axes import judge
from zeromatrix.parity.runs import OWN, Runs
from zeromatrix.parity.variants import Own, Setup
from zeromatrix.protocol.trace import NUDGED, RESUMED, TrainerPlan
from zeromatrix.protocol.variation import stop_step

MICRO, ACCUMULATION = 2, 4
SETUP = Setup(True, {"micro_batch": MICRO, "accumulation": ACCUMULATION}, True, True, 1800)


def larger(name, step, values):
    return values * 1.5


def judged(axis, change=lambda run, training: training, stage=2, ranks=1, allow=(), setup=SETUP):
    """`change` gets the run that is asked for and the right training, and gives that run's training or result."""
    asked = []

    def train(run):
        asked.append(run)
        training = Training(
            engine={"micro_steps": run.variation.accumulation or ACCUMULATION},
            header={"saved_after": 3},
            steps=range(4 if RESUMED in run.ways else 1, STEPS + 1),
        )
        if NUDGED in run.ways:
            training = replace(training, noise=0.01, rounding="nudged")
        found = change(run, training)
        result = found.result() if isinstance(found, Training) else found
        return result.with_row(stage=stage if run.variation.stage is None else run.variation.stage, ranks=ranks)

    runs = Runs(train, Excuses.of(list(allow), 0.1))
    own = Own(setup, runs.result(OWN).row, runs.trace(OWN), MICRO, ACCUMULATION)
    return judge(axis, runs, own), [run.variation for run in asked[1:] if not run.ways]


def wrong_where(holds, **fault):
    fault = fault or {"gradient": larger}
    return lambda run, training: replace(training, **fault) if holds(run.variation) else training


@pytest.mark.parametrize("axis", ["stage", "accumulation", "ranks", "restart"])
def test_the_same_training_passes_with_one_further_run(axis):
    outcome, variations = judged(axis, ranks=2)
    assert outcome.status == "passed" and len(variations) == 1
    assert ("when resumed on one rank" in outcome.detail) == (axis == "restart")


def test_a_third_stage_says_which_is_the_odd_one_out():
    own, _ = judged("stage", wrong_where(lambda way: way.stage is None))
    assert (own.status, own.difference.kind) == ("failed", "gradient")
    assert "Your run is the odd one out, as it differs from the ZeRO-0 run too" in own.detail
    witness, _ = judged("stage", wrong_where(lambda way: way.stage == 1))
    assert witness.status == "passed" and "The ZeRO-1 run differs from both" in witness.detail
    alone, _ = judged("stage", wrong_where(lambda way: way.stage is None), stage=1)
    assert alone.status == "failed" and "No third run says which" in alone.detail


def test_a_variant_that_fails_its_checks_or_crashes_is_no_witness():
    def change(run, training):
        return {2: replace(training, failing=("gradients",)), 1: crashed()}.get(run.variation.stage, training)

    outcome, variations = judged("stage", change, stage=3)
    assert (outcome.status, [each.stage for each in variations]) == ("passed", [2, 1, 0])
    outcome, _ = judged("stage", lambda run, training: training if run == OWN else crashed())
    assert outcome.status == "error" and "didn't finish: ImportError" in outcome.detail


def test_a_batch_that_does_not_fit_is_split_the_other_way():
    def change(run, training):
        is_large = run.variation.micro_batch > MICRO
        return crashed().with_row(error="torch.OutOfMemoryError: CUDA out of memory") if is_large else training

    outcome, variations = judged("accumulation", change)
    assert outcome.status == "passed"
    assert [(each.micro_batch, each.accumulation) for each in variations] == [(8, 1), (4, 2), (1, 8)]


def test_a_fault_that_grows_with_the_accumulation_is_not_blamed_on_the_ranks():
    def change(run, training):
        steps = run.variation.accumulation or ACCUMULATION
        return replace(training, gradient=lambda name, step, values: values / steps)

    assert [judged(axis, change, ranks=2)[0].status for axis in ("accumulation", "ranks")] == ["failed", "passed"]
    assert judged("ranks", wrong_where(lambda way: not way.ranks), ranks=2)[0].status == "failed"


def other_tokens(name, step, values):
    return values + 1


def test_other_samples_are_never_compared_but_after_a_restart():
    split, _ = judged("accumulation", wrong_where(lambda way: way.accumulation, tokens=other_tokens, gradient=larger))
    assert split.status == "error" and "different samples" in split.detail

    def forgetful(run, training):
        return replace(training, tokens=other_tokens) if RESUMED in run.ways else training

    restart, _ = judged("restart", forgetful)
    assert (restart.status, restart.difference.kind) == ("failed", "data")


def test_a_script_that_keeps_its_own_accumulation_does_not_pass_that_axis():
    outcome, _ = judged("accumulation", lambda _, training: replace(training, engine={"micro_steps": ACCUMULATION}))
    assert outcome.status == "skipped" and "{accumulation}" in outcome.detail


def test_a_loss_that_is_only_logged_wrongly_says_so_and_may_be_allowed():
    def change(run, training):
        return replace(training, more_tables={"logged": np.full(STEPS, 3.0 if run.variation.accumulation else 12.0)})

    outcome, _ = judged("accumulation", change)
    assert outcome.status == "failed" and "Only the log is affected" in outcome.detail
    assert judged("accumulation", change, allow=["loss"])[0].status == "passed"


@pytest.mark.parametrize(
    ("axis", "options", "words"),
    [
        ("stage", {"stage": 0}, "lowest stage"),
        ("ranks", {}, "--ranks 2"),
        ("compile", {}, "nothing is compiled"),
        ("device", {}, "needs an accelerator"),
        ("restart", {"setup": replace(SETUP, has_restart_arguments=False)}, "--restart"),
    ],
)
def test_an_axis_that_does_not_apply_says_what_would_make_it_run(axis, options, words):
    outcome, variations = judged(axis, **options)
    assert (outcome.status, variations) == ("skipped", []) and words in outcome.detail


def test_a_long_first_epoch_is_shortened_for_the_restart():
    def change(run, training):
        epoch = run.variation.epoch_steps or 20
        plan = TrainerPlan(MICRO, ACCUMULATION, 40, epoch)
        header = {"trainer": plan, "planned_steps": 40, "saved_after": stop_step(STEPS, 40, plan)}
        first = header["saved_after"] + 1 if RESUMED in run.ways else 1
        return replace(training, header=header, steps=range(first, STEPS + 1))

    outcome, _ = judged("restart", change, setup=replace(SETUP, has_restart_arguments=False))
    assert outcome.detail.startswith("Resumed after step 4, inside the second epoch of data that was cut to 3 steps")


@given(st.integers(4, 40), st.integers(4, 100), st.integers(0, 60))
def test_a_restart_stops_inside_an_epoch_with_a_step_to_follow(steps, planned, epoch):
    stop = stop_step(steps, planned, TrainerPlan(MICRO, ACCUMULATION, planned, epoch))
    assert 0 < stop < planned
    assert epoch < 2 or stop % epoch
    if 1 < epoch <= 3 and planned > epoch + 1:
        assert stop > epoch
