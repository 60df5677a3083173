"""The experiments of `parity`: for each axis, the user's own run against that axis's variants in turn."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from zeromatrix.axes import variants
from zeromatrix.axes.axis import Axis, NoVariant, Variant
from zeromatrix.axes.table import AXES, RELOAD
from zeromatrix.comparison.trace import trace_of
from zeromatrix.experiments import split_axes
from zeromatrix.experiments.attempt import Attempt, AxisResult
from zeromatrix.experiments.axis_wording import described, place_in_epoch
from zeromatrix.experiments.ending import reload_axis
from zeromatrix.experiments.runs import Runs
from zeromatrix.experiments.side_by_side import runs_at_once
from zeromatrix.experiments.spec import RunSpec, Side
from zeromatrix.experiments.trials import UNFIT, Trials, first_that_decides, own_run_of
from zeromatrix.matrix.schema import Gates
from zeromatrix.model.reasons import LEFT_OUT, Reason
from zeromatrix.protocol.changes import Changes
from zeromatrix.protocol.stages import DDP, FSDP2
from zeromatrix.protocol.state import RESUME_NOTE


def judge_axes(
    names: Sequence[str], spec: RunSpec, runs: Runs, gates: Gates, *, must_apply: bool = False
) -> dict[str, AxisResult]:
    """Empty unless the user's own run, `spec`, has trained. With `must_apply`, no axis may be left out."""
    assert isinstance(spec.side, Side)
    (result,) = runs.get(spec)
    trace = trace_of(result)
    if not (trace and result.checks) or result.row.status == "error":
        return {}
    draws = bool(trace.engines[0].tables["draws"].any())
    trials = Trials(spec, own_run_of(spec.side.task, result, trace), runs, gates, draws)
    attempts: dict[str, Attempt] = {}

    def judge_axis(name: str) -> AxisResult:
        runs.left = sum(trials.has_variant(AXES[later]) for later in names[names.index(name) + 1 :])
        try:
            if name == RELOAD:
                return _reload(AXES[name], trials)
            attempts[name] = _decided(name, trials)
            return described(name, attempts[name], trials.own)
        except NoVariant as why:
            is_left_out = why.reason in LEFT_OUT and not must_apply
            return AxisResult("skipped" if is_left_out else "error", str(why), why.reason)

    with ThreadPoolExecutor(runs_at_once(spec.side.task, result)) as pool:
        judged = dict(zip(names, pool.map(judge_axis, names), strict=True))
    for name, attempt in attempts.items():
        # A difference that was put down to another axis must not get lost between the two.
        other, first = attempt.passed_on or ("", attempt)
        if other in judged and judged[other].status != "failed":
            judged[name] = described(name, first, trials.own)
    return judged


def _decided(name: str, trials: Trials) -> Attempt:
    """Where the axis's simpler run doesn't fit, two small copies are compared. Raises NoVariant."""
    decide = DECIDERS.get(name, first_that_decides)
    try:
        return decide(AXES[name], trials)
    except NoVariant as why:
        if why.reason is not Reason.DOES_NOT_FIT or not (small := trials.on_small_copies()):
            raise
    return decide(AXES[name], small).remarking("both were small copies, as the real model's simpler run doesn't fit")


def _stage(axis: Axis, trials: Trials) -> Attempt:
    """A third stage says which of two is the odd one out."""
    untried = axis.variants(trials.own)
    first = first_that_decides(axis, trials, untried)
    if first.reason is Reason.NO_EFFECT and trials.own.row.stage == FSDP2:
        return _without_shards(axis, trials)
    if first.outcome != "no-go":
        return first
    if first.variant.changes.stage == DDP and (in_one_batch := variants.ddp_in_one_batch(trials.own)):
        second = trials.attempt(replace(axis, splits=True), in_one_batch)
        if second.outcome == "go":
            return second.remarking("the DDP run that accumulates differs from both, and is the odd one out")
    for variant in untried:
        second = trials.attempt(axis, variant)
        if second.verdict.outcome == "no-go":
            return replace(first, why_odd=f"it differs from {variant.name} too")
        if second.outcome == "go":
            return _two_against_one(first, second, trials)
    return first


def _two_against_one(first: Attempt, second: Attempt, trials: Trials) -> Attempt:
    """The user's run differs from the first variant, and agrees with the second."""
    if first.variant.changes.stage == DDP:
        if idle := _idle_weight(first, trials):
            return second.remarking(f"DDP differs by design, as only DeepSpeed steps {idle} while it has no gradient")
        # The stages share DeepSpeed's engine, so none outvotes DDP, unless that only lacks a setting of the config.
        lacks_setting = first.difference is not None and first.difference.kind in ("settings", "schedule")
        if not lacks_setting:
            return first.remarking(f"{second.variant.name} agrees with yours, so it lies between DeepSpeed and DDP")
    return second.remarking(f"{first.variant.name} differs from both, and is the odd one out")


def _idle_weight(attempt: Attempt, trials: Trials) -> str:
    """The weight whose update differs first, if a step up to then gave it no gradient; or else empty."""
    first, trace = attempt.difference, trace_of(*trials.runs.get(trials.spec))
    if first is None or first.kind != "update" or trace is None:
        return ""
    engine = trace.engines[0]
    names = [tensor.name for tensor in engine.header.tensors if tensor.trained]
    if first.name not in names:
        return ""
    gradients = engine.tables["autograd_grad"][: first.step, names.index(first.name)]
    return "" if gradients.any(axis=1).all() else first.name


def _without_shards(axis: Axis, trials: Trials) -> Attempt:
    """For a script that calls FSDP2 itself."""
    replicated = trials.attempt(axis, variants.unsharded(trials.own))
    if replicated.reason not in UNFIT:
        return replicated
    on_one = split_axes.ranks(AXES["ranks"], trials)
    if on_one.outcome != "go" or on_one.variant.changes.ranks != 1:
        return replicated
    return on_one.remarking("the script doesn't run unsharded on several ranks, but one rank has whole weights too")


def _reload(axis: Axis, trials: Trials) -> AxisResult:
    """One run has both sides, as the probe holds what it saves against the live model. Raises NoVariant."""
    (finished,) = trials.runs.get(trials.spec.changed(next(axis.variants(trials.own)).changes))
    result = reload_axis(finished)
    if result.reason is Reason.NO_SAVED_MODEL:
        raise NoVariant(result.reason, result.detail)
    return result


def _restart(axis: Axis, trials: Trials) -> Attempt:
    attempt, own_run = first_that_decides(axis, trials), trials.own
    step = attempt.verdict.comparison.resumed_after
    if step:
        epoch_steps = attempt.variant.shared.epoch_steps or (
            own_run.header.trainer.epoch_steps if own_run.header.trainer else 0
        )
        place = place_in_epoch(step, epoch_steps, is_shortened=bool(attempt.variant.shared))
        attempt = replace(attempt, lead=f"resumed after step {step}{place},")
    if attempt.outcome != "go" or own_run.row.ranks == 1 or attempt.verdict.warnings:
        return attempt
    try:
        on_one = _resumed_on_one_rank(axis, trials, attempt.variant)
    except NoVariant as why:
        return attempt.remarking(f"not compared: a resume on another number of ranks: {why}")
    means = " through a universal checkpoint" if own_run.row.stage in (1, 2, 3) else ""
    if on_one.outcome != "go":
        lead = f"resumed after step {step} on one rank instead of {own_run.row.ranks}{means},"
        return replace(on_one, lead=lead).remarking(f"on {own_run.row.ranks} ranks it resumes correctly")
    caveat = on_one.verdict.results[0].conditions_of("note").get(RESUME_NOTE)
    return attempt.remarking(
        ", but ".join(filter(None, [f"it is also the same when resumed on one rank{means}", caveat]))
    )


def _resumed_on_one_rank(axis: Axis, trials: Trials, resumed: Variant) -> Attempt:
    """Raises NoVariant, as where one rank is another training anyway."""
    resharded = variants.resharded(trials.own)
    if not trials.own.may_take_accumulation:
        raise NoVariant(Reason.DOES_NOT_APPLY, "one rank can't be told to keep the global batch")
    if trials.between_splits(Changes(), replace(resharded, switches=())).outcome != "go":
        why = "the run on one rank was not shown to be the same training; see the axis `ranks`"
        raise NoVariant(Reason.DOES_NOT_APPLY, why)
    attempt = trials.attempt(axis, replace(resumed, changes=resumed.changes | resharded))
    row = attempt.verdict.results[0].row
    if not row.optimizer_steps:
        raise NoVariant(Reason.DOES_NOT_APPLY, f"this checkpoint doesn't load on one rank: {row.error}")
    if attempt.reason is Reason.TOO_NOISY:
        raise NoVariant(Reason.DOES_NOT_APPLY, "the model amplifies the other rounding of one rank too much")
    if attempt.difference and attempt.difference.kind == "data" and not trials.own.header.trainer:
        raise NoVariant(Reason.DOES_NOT_APPLY, "on one rank the script resumes at different samples")
    return attempt


# The axes that ask a further run which side is at fault. Any other takes its first variant that gives a verdict.
DECIDERS: dict[str, Callable[[Axis, Trials], Attempt]] = {
    "stage": _stage,
    "accumulation": split_axes.accumulation,
    "ranks": split_axes.ranks,
    "restart": _restart,
}
