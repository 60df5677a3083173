"""The one rule for go: nothing objects, both runs trained under the audit, and they were compared to the end."""

from collections.abc import Iterator
from dataclasses import replace

from zeromatrix.comparison.compare import Comparison
from zeromatrix.comparison.excuses import Excuses, verified_fixes
from zeromatrix.comparison.trace import trace_of
from zeromatrix.experiments import sameness
from zeromatrix.experiments.comparing import compared
from zeromatrix.experiments.experiment import Experiment, Role
from zeromatrix.experiments.runs import Runs
from zeromatrix.kinds.checks import why_unaudited
from zeromatrix.matrix.schema import Gates
from zeromatrix.model.reasons import Reason
from zeromatrix.model.records import STAGE, Result
from zeromatrix.protocol.state import CACHE_NOTE
from zeromatrix.verdict import evidence, rules
from zeromatrix.verdict.facts import RESTART, Facts, Finding, Pair, Unchecked
from zeromatrix.verdict.verdict import Verdict, outcome_of

# Where neither side trains, these say that the machine or the command line is at fault, and not the change.
LIMITS = (
    Reason.NO_DEVICE,
    Reason.NO_MEMORY,
    Reason.OUT_OF_TIME,
    Reason.TOO_LARGE,
    Reason.MISSING_MODULE,
    Reason.BAD_ARGUMENTS,
)


def judge(experiment: Experiment, runs: Runs, gates: Gates) -> Verdict:
    """Gets the experiment's runs and their control runs, and says whether the two are the same training."""
    if experiment.role is Role.RESUMED and (doubt := _without_checkpoint(*runs.get(experiment.reference))):
        return Verdict(findings=[doubt])
    old, new = runs.get(experiment.reference, experiment.candidate)
    pair = Pair(
        key=new.row.key,
        old=Facts.of(old),
        new=Facts.of(new),
        gates=gates,
        in_upgrade=experiment.candidate.start is not None,
        has_two_commands=experiment.may_differ_in_layout,
    )
    if experiment.role is Role.CHANGED:
        verdict = Verdict([pair]).adding(_of_the_change(pair, experiment)).gated(gates)
        is_comparable = rules.are_comparable(pair)
        fixes = [*verified_fixes(old, new), *experiment.fixes]
    else:
        verdict = Verdict([pair]).adding(_of_the_runs(pair, experiment, old, new))
        is_comparable = not verdict.findings
        fixes = list(experiment.fixes)
    comparison = None
    if is_comparable:
        excuses = Excuses.of(gates.allow, gates.trajectory, fixes)
        comparison = compared(experiment, runs, excuses)
        verdict = verdict.adding(sameness.findings(pair.key, experiment.role, comparison, excuses))
        verdict = replace(verdict, comparisons={pair.key: comparison})
    if outcome_of(finding for finding in verdict.findings if finding.part == "training") != "go":
        return verdict
    return verdict.adding(_lacking_evidence(pair, experiment, comparison))


def _without_checkpoint(unbroken: Result) -> Finding | None:
    trace = trace_of(unbroken)
    if trace is None:
        why = f"the run that was to save a checkpoint left no trace: {unbroken.row.error}"
    elif trace.header.saved_after:
        return None
    else:
        unsaved = f"it saved no checkpoint that a step followed in {len(unbroken.steps)} steps"
        why = trace.header.why_unsaved or f"{unsaved}; have it save sooner, or run more --steps"
    return Finding("could-not-tell", unbroken.row.key, why, reason=evidence.why_stopped(unbroken.row))


def _of_the_change(pair: Pair, experiment: Experiment) -> Iterator[Finding | Unchecked]:
    assert pair.old and pair.new
    row = pair.new.row
    # A module that the stack itself can't import is the stack's fault.
    is_limited = evidence.why_stopped(row) in LIMITS and row.phase != "import" and not evidence.has_trained(pair.old)
    for statement in rules.objections(pair, experiment.names):
        if is_limited and isinstance(statement, Finding) and statement.reason is Reason.FAILS:
            text = f"neither side trains: {row.error}"
            yield Finding("could-not-tell", pair.key, text, reason=evidence.why_stopped(row))
        else:
            yield statement


def _of_the_runs(pair: Pair, experiment: Experiment, old: Result, new: Result) -> Iterator[Finding]:
    """A run of zeromatrix's making that doesn't train, or fails its own checks, says nothing of the user's."""
    if experiment.role is Role.RESUMED and new.row.status in ("failed", "xfailed"):
        yield Finding("no-go", pair.key, f"the script fails: {new.row.error}", (RESTART, "crash"), reason=Reason.FAILS)
        return
    for name, spec, result in (("NEW", experiment.candidate, new), ("OLD", experiment.reference, old)):
        is_users_own = not spec.changes  # its checks are judged apart
        if trace_of(result) and (result.row.status == "passed" or is_users_own):
            continue
        reason = evidence.why_stopped(result.row)
        failed = [check for check in result.checks if check.status in ("failed", "xfailed")]
        if STAGE in result.conditions_of("setting") and not result.row.optimizer_steps:
            text = "the script chooses its engine itself; pass it {stage}, and have it follow that"
            reason = Reason.NO_EFFECT
        elif reason is Reason.NO_MEMORY:
            text = f"{name} doesn't fit in memory; try a model with fewer layers"
        elif failed:
            text = f"{name} fails its own `{failed[0].name}` check: {failed[0].detail}"
        else:
            text = f"{name} didn't finish: {result.row.error or 'it left no trace'}"
        yield Finding("could-not-tell", pair.key, text, reason=reason)
        return
    if why := experiment.why_no_effect(old, new):
        yield Finding("could-not-tell", pair.key, why, reason=Reason.NO_EFFECT)


def _lacking_evidence(pair: Pair, experiment: Experiment, comparison: Comparison | None) -> list[Finding]:
    """The other rules can only object. So a case that none of them knows is could-not-tell."""

    def lack(reason: Reason, text: str) -> list[Finding]:
        return [Finding("could-not-tell", pair.key, text, reason=reason)]

    assert pair.old and pair.new
    if pair.key.is_suite or evidence.is_known_crash(pair):
        return []  # a suite's items are its evidence
    sides = list(zip(experiment.names, (pair.old, pair.new), strict=True))
    for name, side in sides:
        if not evidence.has_trained(side):
            why = side.row.error or "it has no steps"
            return lack(evidence.why_stopped(side.row), f"{name} didn't train, so nothing was compared: {why}")
    for name, side in sides:
        if side.detail is None or side.detail.trace is None:
            return lack(Reason.NO_TRACE, f"{name} has no trace, so nothing was compared; run it again to record one")
        if experiment.role is Role.CHANGED and CACHE_NOTE in side.detail.conditions_of("note"):
            why = "which would hide a change in how they are computed; run it again, as `parity` alone takes those"
            return lack(Reason.INCONCLUSIVE, f"{name} trained on cached rows, {why}")
        if why := why_unaudited(side.detail):
            return lack(Reason.NOT_AUDITED, f"the steps of {name} were not judged, as {why}")
    if comparison is None or not comparison.evidence:
        return lack(Reason.INCONCLUSIVE, "the comparison of the two did not come to an end")
    return []
