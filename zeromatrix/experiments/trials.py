"""Tries the variants of one axis against the user's own run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from zeromatrix.axes.axis import Axis, NoVariant, OwnRun, Variant
from zeromatrix.axes.splits import with_same_draws
from zeromatrix.comparison.trace import Trace, trace_of
from zeromatrix.devices.room import free_memory
from zeromatrix.experiments.attempt import Attempt
from zeromatrix.experiments.axis_wording import described
from zeromatrix.experiments.experiment import Experiment, Role
from zeromatrix.experiments.judge import judge
from zeromatrix.experiments.runs import Runs
from zeromatrix.experiments.spec import RunSpec, Side
from zeromatrix.kinds.conditions import CAN_SHRINK, adapting_of
from zeromatrix.kinds.script import ScriptTask
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.matrix.schema import Gates
from zeromatrix.model.reasons import Reason
from zeromatrix.model.records import Result
from zeromatrix.model.terms import USUAL_TERMS
from zeromatrix.protocol.changes import ACCUMULATION, MICRO_BATCH, ON_CPU, RESUMED, SMALL, Changes, switched
from zeromatrix.protocol.stages import DDP
from zeromatrix.verdict.verdict import Verdict

# The variant didn't train, or failed its own checks. Another may do better.
UNFIT = (Reason.NO_RESULT, Reason.NOT_STARTED, Reason.NO_MEMORY, Reason.OUT_OF_TIME, Reason.MISSING_MODULE)


def own_run_of(task: TrainingTask, result: Result, trace: Trace) -> OwnRun:
    header, engine, settings = trace.header, trace.engines[0], result.conditions_of("setting")
    placeholders = task.split_placeholders if isinstance(task, ScriptTask) else {}
    if header.trainer:
        micro_batch, accumulation = header.trainer.micro_batch, header.trainer.accumulation
    else:
        # torch's engines know of neither.
        options = header.split_options or [header.feeding.micro_batch or 1, header.feeding.accumulation or 1]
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
        free_memory=free_memory(),
        config_optimizes=any(settings.get(name, "null") != "null" for name in ("optimizer_name", "scheduler_name")),
        tokens=float(engine.tables["input_sizes"][:, columns].max(axis=1).sum()) if columns else 0.0,
        generates=any(check.name == "generation" and check.figure is not None for check in result.checks),
    )


@dataclass(frozen=True)
class Trials:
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

    def on_small_copies(self) -> "Trials | None":
        assert isinstance(self.spec.side, Side)
        (real,), spec = self.runs.get(self.spec), self.spec.changed(switched(SMALL))
        if CAN_SHRINK not in real.conditions_of("handover") or adapting_of(real).small:
            return None
        if self.spec.side.task.settings.small is False:
            return None
        (small,) = self.runs.get(spec)
        trace = trace_of(small)
        return replace(self, spec=spec, own=own_run_of(self.spec.side.task, small, trace)) if trace else None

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
            terms = variant.terms or axis.terms
            rounds_alike = not (terms.rounds_otherwise or ON_CPU in variant.changes)
            experiment = replace(
                experiment, terms=replace(terms, suspects_old=rounds_alike and not variant.is_reference)
            )
        verdict = judge(replace(experiment, why_no_effect=why_no_effect), self.runs, self.gates)
        return Attempt(variant, verdict, axis.lead(self.own), variant.why_right)

    def experiment(self, reference: RunSpec, candidate: RunSpec, *, splits: bool) -> Experiment:
        experiment = Experiment(
            reference=reference, candidate=candidate, role=Role.VARIED, may_differ_in_layout=True, terms=USUAL_TERMS
        )
        # The comparison would ask for this anyway, after a run of the variant that it has no use for.
        may_draw = self.draws or self.own.header.feeding.may_draw
        return experiment.changed(with_same_draws(self.own)) if splits and may_draw else experiment

    def between_splits(self, one: Changes, other: Changes) -> Verdict:
        experiment = self.experiment(self.spec.changed(one), self.spec.changed(other), splits=True)
        return judge(experiment, self.runs, self.gates)


def first_that_decides(axis: Axis, trials: Trials, untried: Iterator[Variant] | None = None) -> Attempt:
    """Raises NoVariant if none fits this machine."""
    undecided: list[Attempt] = []
    for variant in untried or axis.variants(trials.own):
        # A script that has ignored one split would ignore the next.
        if undecided and _ignores_the_split(undecided[-1]) and not variant.changes.regrouping:
            continue
        attempt = trials.attempt(axis, variant)
        if attempt.outcome != "could-not-tell":
            return attempt
        undecided.append(attempt)
        is_unfit = attempt.reason in UNFIT or attempt.is_unsure or variant.changes.stage == DDP
        if not (is_unfit or _ignores_the_split(attempt)):
            break
    not_for_room = [attempt for attempt in undecided if attempt.reason is not Reason.NO_MEMORY]
    if not not_for_room:
        raise NoVariant(Reason.DOES_NOT_FIT, described("", undecided[0], trials.own).detail)
    is_settled = not_for_room[-1].variant.changes.regrouping and not_for_room[-1].verdict.comparison.runs
    return not_for_room[-1 if is_settled else 0]


def _ignores_the_split(attempt: Attempt) -> bool:
    """Samples that part only after some steps have agreed are another matter."""
    is_ignored = attempt.reason in (Reason.NO_EFFECT, Reason.OTHER_SAMPLES) and not attempt.verdict.comparison.evidence
    return attempt.variant.changes.is_split and is_ignored
