"""What a script does after its measured steps: whether it comes to its end, and whether it saves what it trained."""

from collections.abc import Iterator
from dataclasses import replace

from zeromatrix.axes.table import RELOAD
from zeromatrix.comparison.trace import trace_of
from zeromatrix.experiments.attempt import AxisResult
from zeromatrix.experiments.axis_wording import sentence
from zeromatrix.experiments.experiment import Experiment, Role
from zeromatrix.experiments.judge import judge
from zeromatrix.experiments.runs import Runs
from zeromatrix.experiments.spec import Side
from zeromatrix.kinds import conditions
from zeromatrix.matrix.schema import Gates, KnownFailure
from zeromatrix.model.reasons import Reason
from zeromatrix.model.records import Check, Key, Result
from zeromatrix.protocol.changes import FINISHING, switched
from zeromatrix.protocol.checks import ENDING
from zeromatrix.verdict.facts import Finding, Level, Unchecked

FAILING = ("failed", "xfailed")


def _loop(finished: Result) -> str:
    return finished.conditions_of("ending").get(conditions.LOOP, "untouched")


def _fails(finished: Result) -> bool:
    """A limit of this machine, or a guard, says nothing of the script."""
    return finished.row.status in FAILING and not finished.row.cause


def ending_check(unfinished: Result, finished: Result) -> Check:
    """A script may count on what a whole training leaves behind, so a crash counts only if its loop was left alone."""
    row, steps = finished.row, len(finished.steps)
    check = Check(workload=row.workload, name=ENDING, status="skipped")
    failed = [one for one in finished.checks if one.status in FAILING]
    if {one.name for one in failed} & {one.name for one in unfinished.checks if one.status in FAILING}:
        failed, row = [], row.changed(status="passed")
    if failed:
        detail = f"in the later steps it fails the `{failed[0].name}` check: {failed[0].detail}"
        return check.changed(status="failed", phase="numerics", detail=detail)
    if row.status != "passed" and _fails(finished) and _loop(finished) == "untouched":
        return check.changed(status="failed", phase="train", detail=f"left to itself, the script fails: {row.error}")
    if row.status != "passed":
        early = " after its loop was ended early" if _loop(finished) == "stopped" else ""
        return check.changed(detail=f"the script stopped{early}: {row.error}")
    if _loop(finished) == "endless":
        return check.changed(detail=f"the script's loop was still going after {steps} steps")
    return check.changed(status="passed", detail=f"the script came to its end after {steps} steps")


def reload_axis(finished: Result) -> AxisResult:
    ending = finished.conditions_of("ending")
    detail = ending.get(conditions.RELOAD_DETAIL, "")
    match ending.get(conditions.RELOAD):
        case "passed":
            return AxisResult("passed", sentence(detail))
        case "warning":
            return AxisResult("warning", sentence(detail), Reason.WARNING)
        case "failed":
            return AxisResult("failed", sentence(detail), Reason.DIFFERS)
    reached_end = finished.row.status == "passed" and _loop(finished) != "endless"
    why = "the script saves no model" if reached_end else "the script had saved no model when it stopped"
    return AxisResult("skipped", detail or why, Reason.NO_SAVED_MODEL)


def ran_every_step(experiment: Experiment, runs: Runs) -> bool:
    finishing = experiment.changed(switched(FINISHING))
    traces = map(trace_of, runs.get(finishing.reference, finishing.candidate))
    return all(trace and trace.header.has_ended for trace in traces)


def of_an_upgrade(experiment: Experiment, runs: Runs, gates: Gates) -> Iterator[Finding | Unchecked]:
    """Lets both sides of the experiment finish. Only a fault counts: an ending that gives no answer is not checked."""
    finishing = replace(experiment.changed(switched(FINISHING)), role=Role.FINISHING)
    unfinished = runs.get(experiment.reference, experiment.candidate)
    old, new = runs.get(finishing.reference, finishing.candidate)
    key, side = unfinished[1].row.key, experiment.candidate.side
    assert isinstance(side, Side)
    listed = [
        entry
        for entry in side.task.known_failures
        if entry.workload in (None, side.task.name) and side.task.stage in (entry.stage or [side.task.stage])
    ]
    was, now = map(ending_check, unfinished, (old, new))
    if now.status == "failed" or (_fails(new) and now.status == "skipped" and was.status == "passed"):
        accepting = [entry for entry in listed if entry.check == ENDING]
        yield _failure(key, ENDING, now.detail, accepting, is_old=was.status == "failed")
    elif now.status == "skipped":
        yield Unchecked(key, ENDING, now.detail)
    yield from _of_the_saved_model(key, old, new, [entry for entry in listed if entry.axis == RELOAD])
    if not (trace_of(old) and trace_of(new)):
        return
    verdict = judge(finishing, runs, gates)
    for finding in verdict.findings:
        if finding.level == "no-go":
            yield replace(finding, key=key, symptom=(ENDING, *finding.symptom))
        elif finding.level == "could-not-tell":
            yield Unchecked(key, ENDING, finding.text)
        elif finding.difference and finding.difference.kind == "saved":
            yield replace(finding, key=key)


def _of_the_saved_model(
    key: Key, old: Result, new: Result, accepting: list[KnownFailure]
) -> Iterator[Finding | Unchecked]:
    was, now = reload_axis(old), reload_axis(new)
    if now.status == "failed":
        yield _failure(key, RELOAD, now.detail, accepting, is_old=was.status == "failed")
    elif now.status == "warning" and not any(entry.expects(now.detail) for entry in accepting):
        yield Finding("warning", key, now.detail, part="checkpoints", reason=Reason.WARNING)
    elif now.status == "skipped":
        yield Unchecked(key, RELOAD, now.detail)
    elif was.status == "failed":
        yield Finding("gain", key, f"the saved model is now the trained one; before: {was.detail}", part="checkpoints")


def _failure(key: Key, name: str, detail: str, accepting: list[KnownFailure], *, is_old: bool) -> Finding:
    is_known = is_old and any(entry.expects(detail) for entry in accepting)
    level: Level = "change" if is_known else "no-go"
    what = "the axis `reload`" if name == RELOAD else "the `ending` check"
    how = f"still fails {what}, a fault that is already there in OLD" if is_old else f"newly fails {what}"
    return Finding(
        level=level,
        key=key,
        text=f"a known failure: {detail}" if is_known else f"{how}: {detail}",
        symptom=(name, "fails"),
        part="checkpoints" if name == RELOAD else "training",
        already_there=is_old,
        reason=Reason.FAILS,
    )
