"""The experiments of `parity`: for each axis, the user's own run against that axis's variants in turn."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from zeromatrix.axes import variants
from zeromatrix.axes.axis import Axis, NoVariant, OwnRun, Variant
from zeromatrix.axes.table import AXES, RELOAD
from zeromatrix.comparison.trace import Trace, trace_of
from zeromatrix.experiments.attempt import Attempt, AxisResult
from zeromatrix.experiments.axis_wording import described, place_in_epoch
from zeromatrix.experiments.ending import reload_axis
from zeromatrix.experiments.experiment import Experiment, Role
from zeromatrix.experiments.judge import judge
from zeromatrix.experiments.runs import Runs
from zeromatrix.experiments.spec import RunSpec, Side
from zeromatrix.kinds.conditions import CAN_SHRINK, adapting_of
from zeromatrix.kinds.script import ScriptTask
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.matrix.schema import Gates
from zeromatrix.model.reasons import LEFT_OUT, Reason
from zeromatrix.model.records import Result
from zeromatrix.model.terms import USUAL_TERMS
from zeromatrix.protocol.changes import ACCUMULATION, MICRO_BATCH, NO_DROPOUT, RESUMED, SMALL, Changes, switched
from zeromatrix.protocol.stages import DDP
from zeromatrix.protocol.state import RESUME_NOTE
from zeromatrix.verdict.verdict import Verdict

# The variant didn't train, or failed its own checks. Another may do better.
UNFIT = (Reason.NO_RESULT, Reason.NOT_STARTED, Reason.NO_MEMORY, Reason.OUT_OF_TIME, Reason.MISSING_MODULE)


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
    trials = _Trials(spec, _own_run(spec.side.task, result, trace), runs, gates, draws)
    judged, attempts = {}, {}
    for at, name in enumerate(names):
        runs.left = sum(trials.has_variant(AXES[later]) for later in names[at + 1 :])
        try:
            if name == RELOAD:
                judged[name] = _reload(AXES[name], trials)
            else:
                attempts[name] = _decided(name, trials)
                judged[name] = described(name, attempts[name], trials.own)
        except NoVariant as why:
            is_left_out = why.reason in LEFT_OUT and not must_apply
            judged[name] = AxisResult("skipped" if is_left_out else "error", str(why), why.reason)
    for name, attempt in attempts.items():
        # A difference that was put down to another axis must not get lost between the two.
        other, first = attempt.passed_on or ("", attempt)
        if other in judged and judged[other].status != "failed":
            judged[name] = described(name, first, trials.own)
    return judged


def _decided(name: str, trials: "_Trials") -> Attempt:
    """Where the axis's simpler run doesn't fit, two small copies are compared. Raises NoVariant."""
    decide = DECIDERS.get(name, _first_that_decides)
    try:
        return decide(AXES[name], trials)
    except NoVariant as why:
        if why.reason is not Reason.DOES_NOT_FIT or not (small := trials.on_small_copies()):
            raise
    return decide(AXES[name], small).remarking("both were small copies, as the real model's simpler run doesn't fit")


def _own_run(task: TrainingTask, result: Result, trace: Trace) -> OwnRun:
    header, engine, settings = trace.header, trace.engines[0], result.conditions_of("setting")
    placeholders = task.split_placeholders if isinstance(task, ScriptTask) else {}
    if header.trainer:
        micro_batch, accumulation = header.trainer.micro_batch, header.trainer.accumulation
    else:
        options = header.split_options or [1, 1]  # torch's engines know of neither
        micro_batch = placeholders.get("micro_batch") or int(float(settings.get(MICRO_BATCH, options[0])))
        accumulation = placeholders.get("accumulation") or int(float(settings.get(ACCUMULATION, options[1])))
    columns = [at for at, are_tokens in enumerate(engine.header.inputs.values()) if are_tokens]
    return OwnRun(
        row=result.row,
        header=header,
        micro_batch=micro_batch,
        accumulation=accumulation,
        placeholders=frozenset(placeholders),
        has_restart_arguments=bool(task.section.restart),
        may_restart=task.checks["resume"],
        why_no_ending=task.why_no_ending,
        timeout=task.timeout,
        config_optimizes=any(settings.get(name, "null") != "null" for name in ("optimizer_name", "scheduler_name")),
        tokens=float(engine.tables["input_sizes"][:, columns].max(axis=1).sum()) if columns else 0.0,
    )


@dataclass(frozen=True)
class _Trials:
    spec: RunSpec
    own: OwnRun
    runs: Runs
    gates: Gates
    draws: bool

    def has_variant(self, axis: Axis) -> bool:
        try:
            return next(axis.variants(self.own), None) is not None
        except NoVariant:
            return False

    def on_small_copies(self) -> "_Trials | None":
        assert isinstance(self.spec.side, Side)
        (real,), spec = self.runs.get(self.spec), self.spec.changed(switched(SMALL))
        if CAN_SHRINK not in real.conditions_of("handover") or adapting_of(real).small:
            return None
        if self.spec.side.task.settings.small is False:
            return None
        (small,) = self.runs.get(spec)
        trace = trace_of(small)
        return replace(self, spec=spec, own=_own_run(self.spec.side.task, small, trace)) if trace else None

    def attempt(self, axis: Axis, variant: Variant) -> Attempt:
        def why_no_effect(reference: Result, candidate: Result) -> str:
            varied = reference if variant.is_reference else candidate
            trace = trace_of(varied)
            return axis.why_no_effect(self.own, varied.row, trace.header) if trace else ""

        own_spec = self.spec.changed(variant.shared)
        if RESUMED in variant.changes:
            own_spec = replace(own_spec, saves=True)
            experiment = Experiment(
                reference=own_spec, candidate=own_spec.resumed_by(own_spec, variant.changes), role=Role.RESUMED
            )
        elif variant.is_reference:
            experiment = self.experiment(own_spec.changed(variant.changes), own_spec, splits=axis.splits)
        else:
            experiment = self.experiment(own_spec, own_spec.changed(variant.changes), splits=axis.splits)
        if axis.terms.across_precisions:  # it too starts from the user's weights, which are the rounded ones
            experiment = replace(experiment, candidate=replace(experiment.candidate, start=self.spec))
        if experiment.role is Role.VARIED:
            experiment = replace(experiment, terms=axis.terms)
        verdict = judge(replace(experiment, why_no_effect=why_no_effect), self.runs, self.gates)
        return Attempt(variant, verdict, axis.lead(self.own), variant.why_right)

    def experiment(self, reference: RunSpec, candidate: RunSpec, *, splits: bool) -> Experiment:
        experiment = Experiment(
            reference=reference, candidate=candidate, role=Role.VARIED, may_differ_in_layout=True, terms=USUAL_TERMS
        )
        # The comparison would ask for this anyway, after a run of the variant that it has no use for.
        return experiment.changed(switched(NO_DROPOUT)) if splits and self.draws else experiment

    def between_splits(self, one: Changes, other: Changes) -> Verdict:
        experiment = self.experiment(self.spec.changed(one), self.spec.changed(other), splits=True)
        return judge(experiment, self.runs, self.gates)


def _first_that_decides(axis: Axis, trials: _Trials, untried: Iterator[Variant] | None = None) -> Attempt:
    """Raises NoVariant if none fits this machine."""
    undecided = []
    for variant in untried or axis.variants(trials.own):
        attempt = trials.attempt(axis, variant)
        if attempt.outcome != "could-not-tell":
            return attempt
        undecided.append(attempt)
        if not (attempt.reason in UNFIT or attempt.is_unsure or variant.changes.stage == DDP):
            break
    not_for_room = [attempt for attempt in undecided if attempt.reason is not Reason.NO_MEMORY]
    if not not_for_room:
        raise NoVariant(Reason.DOES_NOT_FIT, described("", undecided[0], trials.own).detail)
    return not_for_room[0]


def _stage(axis: Axis, trials: _Trials) -> Attempt:
    """A third stage says which of two is the odd one out."""
    untried = axis.variants(trials.own)
    first = _first_that_decides(axis, trials, untried)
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
        # The stages share DeepSpeed's engine, so none outvotes DDP, unless that only lacks a setting of the config.
        lacks_setting = first.difference is not None and first.difference.kind in ("settings", "schedule")
        if second.outcome == "go" and first.variant.changes.stage == DDP and not lacks_setting:
            return first.remarking(f"{variant.name} agrees with yours, so it lies between DeepSpeed and DDP")
        if second.outcome == "go":
            return second.remarking(f"{first.variant.name} differs from both, and is the odd one out")
    return first


def _accumulation(axis: Axis, trials: _Trials) -> Attempt:
    """Another split also gives each rank other samples, which matters where the ranks' losses are joined wrongly."""
    attempt, own_run = _first_that_decides(axis, trials), trials.own
    if attempt.outcome != "no-go" or own_run.data_ranks == 1:
        return attempt
    split, world = attempt.variant.changes, own_run.data_ranks
    joined = own_run.split(split.micro_batch * world, split.accumulation, ranks=1)
    alone = trials.between_splits(own_run.split(own_run.micro_batch, own_run.accumulation * world, ranks=1), joined)
    if alone.outcome != "go" or trials.between_splits(joined, split).outcome != "no-go":
        return attempt
    why = f"that was on one rank; on {world} the ranks make a difference by themselves, which is the axis `ranks`"
    return replace(attempt, verdict=alone, passed_on=("ranks", attempt)).remarking(why)


def _ranks(axis: Axis, trials: _Trials) -> Attempt:
    untried, accumulation = axis.variants(trials.own), trials.own.accumulation
    attempt = _first_that_decides(axis, trials, untried)
    if attempt.outcome != "no-go" or attempt.variant.changes.accumulation == accumulation:
        return attempt
    joined = next((variant for variant in untried if variant.changes.accumulation == accumulation), None)
    if joined is None or (second := trials.attempt(axis, joined)).outcome != "go":
        return attempt
    why = "that was in larger micro-batches; more of them make a difference, which is the axis `accumulation`"
    return replace(second, passed_on=("accumulation", attempt)).remarking(why)


def _reload(axis: Axis, trials: _Trials) -> AxisResult:
    """One run has both sides, as the probe holds what it saves against the live model. Raises NoVariant."""
    (finished,) = trials.runs.get(trials.spec.changed(next(axis.variants(trials.own)).changes))
    result = reload_axis(finished)
    if result.reason is Reason.NO_SAVED_MODEL:
        raise NoVariant(result.reason, result.detail)
    return result


def _restart(axis: Axis, trials: _Trials) -> Attempt:
    attempt, own_run = _first_that_decides(axis, trials), trials.own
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


def _resumed_on_one_rank(axis: Axis, trials: _Trials, resumed: Variant) -> Attempt:
    """Raises NoVariant, as where one rank is another training anyway."""
    resharded = variants.resharded(trials.own)
    if trials.between_splits(Changes(), replace(resharded, switches=())).outcome != "go":
        why = "the run on one rank was not shown to be the same training; see the axis `ranks`"
        raise NoVariant(Reason.DOES_NOT_APPLY, why)
    attempt = trials.attempt(axis, replace(resumed, changes=resumed.changes | resharded))
    row = attempt.verdict.results[0].row
    if not row.optimizer_steps:
        raise NoVariant(Reason.DOES_NOT_APPLY, f"this checkpoint doesn't load on one rank: {row.error}")
    if attempt.difference and attempt.difference.kind == "data" and not trials.own.header.trainer:
        raise NoVariant(Reason.DOES_NOT_APPLY, "on one rank the script resumes at different samples")
    return attempt


# The axes that ask a further run which side is at fault. Any other takes its first variant that gives a verdict.
DECIDERS: dict[str, Callable[[Axis, _Trials], Attempt]] = {
    "stage": _stage,
    "accumulation": _accumulation,
    "ranks": _ranks,
    "restart": _restart,
}
