"""Compares an experiment's two runs on fair terms: with the control runs that it needs, and again where it must."""

from dataclasses import replace

from zeromatrix.comparison import samples, splits
from zeromatrix.comparison.compare import Comparison, compare
from zeromatrix.comparison.excuses import Excuses
from zeromatrix.comparison.statements import Caveat, Doubt, Link, NotCompared, Remark
from zeromatrix.comparison.trace import Damaged, Trace, opened, percent, rounding, trace_of
from zeromatrix.experiments.experiment import Experiment, Role
from zeromatrix.experiments.runs import Runs
from zeromatrix.experiments.spec import RunSpec
from zeromatrix.model.differences import COMPUTED_KINDS, Control
from zeromatrix.model.reasons import Reason
from zeromatrix.model.records import Result
from zeromatrix.protocol.changes import (
    COMPILED,
    FP32,
    MODULES,
    NO_DROPOUT,
    ROWS_TRIED,
    STEADY_LOSS_SCALE,
    UNCOMPILED,
    UNCOUPLED,
    Changes,
    switched,
)

# Common faults, such as a mean of means, move the gradient by little more than this.
MOST_TOLERANCE_IN_16_BITS = 0.1


def compared(experiment: Experiment, runs: Runs, excuses: Excuses) -> Comparison:
    """Where 16-bit rounding could hide a fault, and has shown none, the two are compared again in fp32."""
    narrow = _on_fair_terms(experiment, runs, excuses)
    is_blurred = narrow.tolerance > MOST_TOLERANCE_IN_16_BITS and not excuses.allows("gradient")
    is_open = not narrow.differences and all(doubt.reason is Reason.TOO_NOISY for doubt in narrow.doubts)
    if not (is_blurred and is_open and narrow.runs and any(map(_rounds_coarsely, narrow.runs))):
        return narrow
    hidden = percent(narrow.tolerance)
    why = f"rounding could hide a fault of up to {hidden} of the gradient"
    if experiment.terms.across_precisions or experiment.role is Role.FINISHING:
        narrow.not_compared.append(NotCompared("a small fault that exists only in 16 bits", why))
        return narrow
    wide = _on_fair_terms(experiment.changed(switched(FP32)), runs, excuses)
    if wide.runs and not (wide.doubts or wide.differences) and any(map(_rounds_coarsely, wide.runs)):
        wide.doubts.append(Doubt(None, "the script keeps some of its arithmetic in 16 bits", reason=Reason.TOO_NOISY))
    wide.doubts = [replace(doubt, text=f"in 16 bits {why}, and in fp32 {doubt.text}") for doubt in wide.doubts]
    wide.remarks.append(Remark(f"both were repeated in fp32, as in 16 bits {why}"))
    wide.not_compared.append(NotCompared("a fault that exists only in 16 bits", why))
    return wide


def _rounds_coarsely(result: Result) -> bool:
    engines = opened(result.trace).engines if result.trace else []
    return result.row.dtype != "fp32" or any(engine.header.eps > rounding() for engine in engines)


def _on_fair_terms(experiment: Experiment, runs: Runs, excuses: Excuses) -> Comparison:
    def again(changes: Changes, remark: str) -> Comparison:
        comparison = _on_fair_terms(experiment.changed(changes), runs, excuses)
        comparison.remarks.append(Remark(remark))
        return comparison

    old, new = runs.get(experiment.reference, experiment.candidate)
    try:
        traces = _trace(old, "OLD"), _trace(new, "NEW")
    except Damaged as why:
        stopped = next((run.row.cause for run in (old, new) if run.row.cause), "")
        return Comparison(doubts=[Doubt(None, str(why), reason=Reason(stopped) if stopped else Reason.NO_TRACE)])
    was, now = (trace.engines[0] for trace in traces)
    changes = experiment.reference.changes
    if experiment.role is Role.RESUMED:
        return _with_controls(experiment, runs, excuses, resumed_after=traces[0].header.saved_after or 0)
    is_split = experiment.terms.regroups or (experiment.may_differ_in_layout and samples.differ_in_split(old, new))
    if is_split and was.tables["draws"].any() and NO_DROPOUT not in changes:  # another split draws other numbers
        return _on_fair_terms(experiment.changed(switched(NO_DROPOUT)), runs, excuses)
    if is_split and samples.steps_with_same_samples(was, now) == 0:
        return Comparison(doubts=[splits.OTHER_SAMPLES])
    skips_differ = any(before != after for before, after in zip(was.header.skipped, now.header.skipped, strict=False))
    if skips_differ and experiment.may_differ_in_layout and not changes.loss_scale:
        remark = f"both had a fixed loss scale of {STEADY_LOSS_SCALE}, as they overflowed at different steps"
        return again(Changes(loss_scale=STEADY_LOSS_SCALE), remark)
    if experiment.role is Role.VARIED and NO_DROPOUT not in changes and samples.follow_other_draws(was, now):
        return again(switched(NO_DROPOUT), "both ran without dropout, whose generator also chooses the samples")
    if not is_split:
        return _with_controls(experiment, runs, excuses)
    until = splits.last_common_step(was, now)
    comparison = _with_controls(experiment, runs, excuses, split_until=until)
    is_computed = bool(comparison.differences) and comparison.differences[0].kind in COMPUTED_KINDS
    if is_computed and was.header.couplings and UNCOUPLED not in changes:
        parts = " and ".join(was.header.couplings)
        comparison = _on_fair_terms(experiment.changed(switched(UNCOUPLED)), runs, excuses)
        if comparison.differences:
            comparison.remarks.append(Remark(f"this depends on the split by design, and was turned off: {parts}"))
        else:
            comparison.caveats.append(Caveat(f"the training depends on the split by design, through {parts}"))
        return comparison
    if is_computed and experiment.role is Role.VARIED and _loss_joins_samples(experiment, runs, comparison):
        _excuse_joined_samples(comparison)
    if NO_DROPOUT in changes:
        comparison.remarks.append(Remark("both ran without dropout"))
    splits.judge_the_rest(comparison, (old, new), traces, excuses)
    return comparison


def _loss_joins_samples(experiment: Experiment, runs: Runs, comparison: Comparison) -> bool:
    """A script that gathers the ranks' samples has the same loss on any number, and must have the same gradient."""
    if comparison.differences[0].position.link > Link.LOSS:
        return False
    trace = trace_of(*runs.get(experiment.candidate.changed(switched(ROWS_TRIED))))
    return trace is not None and any(engine.header.loss_joins_samples for engine in trace.engines)


def _excuse_joined_samples(comparison: Comparison) -> None:
    cause = "a sample's loss depends on the others in its micro-batch, as with in-batch negatives"
    comparison.differences = [one for one in comparison.differences if one.kind not in COMPUTED_KINDS]
    comparison.caveats.append(Caveat(f"the training depends on the split by design, as {cause}"))
    comparison.not_compared.append(NotCompared("the gradients", "no other split has the same loss"))
    comparison.evidence = "the two have the same samples, settings and schedule"


def _trace(result: Result, name: str) -> Trace:
    """Raises Damaged."""
    if result.trace is None:
        why = "run it again to record one" if result.steps else result.row.error
        raise Damaged(f"{name} has no trace: {why}")
    try:
        trace = opened(result.trace)
    except Damaged as why:
        raise Damaged(f"the trace of {name} can't be used: {why}") from None
    if not trace.engines:
        raise Damaged(f"the trace of {name} has no engine")
    return trace


def _with_controls(
    experiment: Experiment, runs: Runs, excuses: Excuses, *, resumed_after: int = 0, split_until: int | None = None
) -> Comparison:
    """Gets the control runs that the comparison asks for, until it asks for no more."""
    # What is allowed or fixed may depend on the module.
    locates = experiment.locates or bool(excuses.allowed or excuses.fixes)
    asked: dict[Control, RunSpec] = {}
    while True:
        old, new, *made = runs.get(experiment.reference, experiment.candidate, *asked.values())
        controls = {control: run for control, run in zip(asked, made, strict=True) if run.row.status != "skipped"}
        comparison = compare(
            old, new, excuses, controls, resumed_after=resumed_after, split_until=split_until, terms=experiment.terms
        )
        wanted = [need.control for need in comparison.needs if locates or not need.only_places]
        if not (wanted := [control for control in wanted if control not in asked]):
            return comparison
        together = [control for control in wanted if control.switches == wanted[0].switches]
        asked |= {control: _control_run(experiment, control) for control in together}


def _control_run(experiment: Experiment, control: Control) -> RunSpec:
    spec = experiment.reference if control.side == "old" else experiment.candidate
    is_the_compilers = UNCOMPILED in experiment.reference.changes and UNCOMPILED not in spec.changes
    if MODULES in control.switches and is_the_compilers:
        return spec.changed(switched(*control.switches, COMPILED))
    return spec.changed(switched(*control.switches))
