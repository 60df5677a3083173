"""Decides the axes `accumulation` and `ranks`, where a difference may be the other's, or zeromatrix's own doing."""

from dataclasses import replace

import numpy as np

from zeromatrix.axes.axis import Axis
from zeromatrix.axes.splits import PLACEHOLDERS
from zeromatrix.comparison.trace import trace_of
from zeromatrix.experiments.attempt import Attempt
from zeromatrix.experiments.trials import Trials, first_that_decides
from zeromatrix.model.reasons import Reason
from zeromatrix.model.terms import Terms
from zeromatrix.protocol.changes import DOUBLED, JOINED, REVERSED, switched
from zeromatrix.verdict.facts import Finding

# With each sample twice, a mean's gradient stays as it is, and a sum's doubles.
LEAST_GROWTH_OF_A_SUM = 1.9


def accumulation(axis: Axis, trials: Trials) -> Attempt:
    """Another split also gives each rank other samples, which matters where the ranks' losses are joined wrongly."""
    attempt, own_run = first_that_decides(axis, trials), trials.own
    if attempt.variant.changes.regrouping:
        return _with_its_factor(_unless_incomplete(attempt, axis, trials), trials)
    if attempt.outcome != "no-go" or own_run.data_ranks == 1:
        return attempt
    split, world = attempt.variant.changes, own_run.data_ranks
    joined = own_run.split(split.micro_batch * world, split.accumulation, ranks=1)
    alone = trials.between_splits(own_run.split(own_run.micro_batch, own_run.accumulation * world, ranks=1), joined)
    if alone.outcome != "go" or trials.between_splits(joined, split).outcome != "no-go":
        return attempt
    why = f"that was on one rank; on {world} the ranks make a difference by themselves, which is the axis `ranks`"
    return replace(attempt, verdict=alone, passed_on=("ranks", attempt)).remarking(why)


def ranks(axis: Axis, trials: Trials) -> Attempt:
    untried, steps = axis.variants(trials.own), trials.own.accumulation
    attempt = first_that_decides(axis, trials, untried)
    if attempt.variant.changes.regrouping:
        return _unless_incomplete(_unless_summed(attempt, axis, trials), axis, trials)
    if attempt.outcome != "no-go" or attempt.variant.changes.accumulation == steps:
        return attempt
    joined = next((variant for variant in untried if variant.changes.accumulation == steps), None)
    if joined is None or (second := trials.attempt(axis, joined)).outcome != "go":
        return attempt
    why = "that was in larger micro-batches; more of them make a difference, which is the axis `accumulation`"
    return replace(second, passed_on=("accumulation", attempt)).remarking(why)


def _with_its_factor(attempt: Attempt, trials: Trials) -> Attempt:
    """Both runs accumulate as often, so the comparison can't see a loss that is too large by that number."""
    feeding = trials.own.header.feeding
    if attempt.outcome != "go":
        return attempt
    if not feeding.adds_means:
        return attempt.remarking("not compared: a constant factor or a schedule that follows the accumulation")
    text = (
        f"each backward pass starts from the mean over its micro-batch, and nothing divides their sum, so the gradient "
        f"is {feeding.accumulation} times that of one batch"
    )
    finding = Finding("no-go", trials.own.row.key, text, reason=Reason.DIFFERS)
    return replace(attempt, verdict=attempt.verdict.adding([finding]))


def _unless_summed(attempt: Attempt, axis: Axis, trials: Trials) -> Attempt:
    """A script may divide a sum by its own batch size, and it has not been told of the larger one."""
    variant = attempt.variant
    if attempt.outcome != "no-go" or JOINED not in variant.changes:
        return attempt
    joined = trials.spec.changed(variant.shared).changed(variant.changes)
    traces = [trace for trace in map(trace_of, trials.runs.get(joined, joined.changed(switched(DOUBLED)))) if trace]
    norms = [np.linalg.norm(trace.engines[0].tables["autograd_grad"][0]) for trace in traces]
    if len(norms) < 2 or not norms[1] > LEAST_GROWTH_OF_A_SUM * norms[0]:
        return attempt
    terms = Terms(keeps_batch_option=True, summed_over=trials.own.data_ranks)
    summed = trials.attempt(axis, replace(variant, terms=terms))
    why = "its loss is a sum, so only the first gradient was compared, without the factor of the larger batch"
    return summed.remarking(why) if summed.outcome == "go" else attempt


def _unless_incomplete(attempt: Attempt, axis: Axis, trials: Trials) -> Attempt:
    """Without a loader, a label that zeromatrix didn't see stays behind as its sample moves. Any order shows that."""
    if attempt.outcome != "no-go" or trials.own.header.feeding.has_loader:
        return attempt
    in_reverse = replace(attempt.variant, changes=switched(REVERSED), terms=Terms(regroups=True))
    if trials.attempt(axis, in_reverse).outcome == "go":
        return attempt
    why = f"so does a run with the same batches in reverse, as not all of a sample could be moved; {PLACEHOLDERS}"
    return replace(attempt, variant=replace(attempt.variant, why_unsure=why))
