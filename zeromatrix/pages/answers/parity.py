"""The answer of `parity`: its report and its JSON."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from zeromatrix.axes.table import AXES
from zeromatrix.base.text import printable, some
from zeromatrix.experiments import axis_wording as wording
from zeromatrix.experiments.attempt import AxisResult
from zeromatrix.experiments.parity_answer import ParityAnswer
from zeromatrix.kinds.checks import WORST_FIRST, why_unaudited
from zeromatrix.kinds.parity import LATER_STEPS
from zeromatrix.model.reasons import EXCEPTIONS, Reason
from zeromatrix.model.records import Item, Result, Row
from zeromatrix.pages import names, summary
from zeromatrix.pages.answers import adaptations, advice
from zeromatrix.pages.answers.files import PARITY
from zeromatrix.pages.answers.report import (
    Brief,
    Evidence,
    Report,
    ReportSection,
    ReportTable,
    discarded,
    drawings,
    in_brief,
    with_warnings,
)
from zeromatrix.verdict.adaptations import unchecked as unchecked_by_adaptations
from zeromatrix.verdict.evidence import why_stopped
from zeromatrix.verdict.facts import Unchecked

AXES_SHOWN = 2
OUTCOMES = {
    "passed": "go",
    "warning": "warning",
    "xfailed": "go",
    "failed": "no-go",
    "error": "could-not-tell",
    "skipped": "not checked",
}


def _name(answer: ParityAnswer, row: Row) -> str:
    cell = row.key.cell
    ranks = f", {row.ranks} ranks" if (row.ranks or 1) > 1 else ""
    return f"{cell.workload} on {answer.sides.get(row.key, row.stack)}, {cell.column}{ranks}"


def _of_row(answer: ParityAnswer, row: Row, text: str) -> str:
    return f"{_name(answer, row)}: {text}" if len(answer.results) > 1 else text


def _axes_with(answer: ParityAnswer, status: str) -> str:
    return some(list(dict.fromkeys(item.name for _, item in answer.axes if item.status == status)), len(AXES))


def _covered(answer: ParityAnswer) -> str:
    passed, known = _axes_with(answer, "passed"), _axes_with(answer, "xfailed")
    said = [f"It is the same training on these axes: {passed}."] if passed else []
    if known:
        said.append(f"These are known failures: {known}.")
    return " ".join(said) or "No axis was compared, so it was judged by its checks alone."


def _headline(answer: ParityAnswer) -> str:
    """A go says what it covers, and names each axis that applies and was not tried."""
    adapted = adaptations.in_headline(answer.results)
    verdict = f"Verdict: {answer.outcome} {adapted}".rstrip()
    if answer.outcome != "go":
        return verdict
    passed = _axes_with(answer, "passed")
    covered = f"the checks and for {passed}" if passed else "the checks alone"
    excepted = list(
        dict.fromkeys(item.name for _, item in answer.axes if item.cause in EXCEPTIONS and item.status == "skipped")
    )
    return with_warnings(f"{verdict}{',' if adapted else ''} for {covered}", len(answer.warnings)) + (
        f"; not tried: {', '.join(excepted)}" if excepted else ""
    )


def reason(answer: ParityAnswer) -> str:
    if answer.outcome == "go":
        return _covered(answer)
    for status in ("failed", "error", "skipped", "xfailed"):
        for result in (result for result in answer.results if result.row.status == status):
            bad = [item.name for item in result.items if item.status == status]
            if bad and not result.row.phase and status in ("failed", "error"):
                how = "it is not the same training on" if status == "failed" else "there is no answer for"
                return f"{_name(answer, result.row)}: {how} {some(bad, 6)}."
            return f"{_name(answer, result.row)}: {result.row.error}"
    if answer.warnings:
        return f"Warnings count as no-go, and there are some: {some([name for _, name, _ in answer.warnings], 6)}."
    return "Nothing ran."


def _lines(result: Result) -> Iterator[tuple[str, str, str]]:
    """The status, the subject and the detail of all that was judged."""
    row = result.row
    bad = [check for check in result.checks if check.status not in ("passed", "skipped")]
    yield from ((check.status, names.check(check.name), check.detail) for check in bad)
    if not bad and not result.items:
        yield row.status, "your own run", row.error
    elif passed := [check.name for check in result.checks if check.status == "passed"]:
        yield "passed", "the checks", ", ".join(passed)
    yield from ((item.status, item.name, item.error) for item in result.items if item.status != "skipped")


def not_checked(answer: ParityAnswer) -> list[Unchecked]:
    skipped = [
        Unchecked(result.row.key.cell, check.name, check.detail)
        for result in answer.results
        for check in summary.skipped(result)
    ]
    not_compared = [
        Unchecked(key.cell, limit.what, wording.named(limit.reason, *axis.sides))
        for (key, _), axis in answer.outcomes.items()
        for limit in (axis.comparison.not_compared if axis.comparison and axis.status == "passed" else ())
        if not limit.is_beyond_reach
    ]
    adapted = [limit for result in answer.results for limit in unchecked_by_adaptations(result.row.key.cell, result)]
    return list(dict.fromkeys([*adapted, *skipped, *not_compared, *answer.unchecked]))


def _not_checked_lines(answer: ParityAnswer) -> list[str]:
    by_reason: dict[str, dict[str, None]] = {}
    for limit in not_checked(answer):
        by_reason.setdefault(limit.reason, {})[limit.what] = None
    return [f"{names.questions(list(what))}: {reason}" for reason, what in by_reason.items()]


def report(answer: ParityAnswer, folder: Path) -> Report:
    """`folder` is the results folder, where the logs lie."""
    unchecked = _not_checked_lines(answer)
    judged = sorted(
        ((row, item) for row, item in answer.axes if item.status != "skipped"),
        key=lambda row_and_item: WORST_FIRST.index(row_and_item[1].status),
    )
    evidence = [
        Evidence.of(
            _of_row(answer, row, f"{item.name}: {' against '.join(axis_result.sides)}"),
            axis_result.comparison,
            axis_result.sides,
        )
        for row, item in judged
        if (axis_result := answer.outcomes.get((row.key, item.name)))
        and axis_result.comparison
        and axis_result.comparison.runs
    ]
    worst = {item.name: OUTCOMES[item.status] for _, item in reversed(judged)}
    sections = [
        ReportSection(
            _name(answer, result.row),
            OUTCOMES[result.row.status],
            [(status, f"{subject}: {detail}") for status, subject, detail in _lines(result)],
            [f"note: {warning}" for warning in summary.warnings(result.row)],
        )
        for result in answer.results
    ]
    return Report(
        PARITY,
        answer.outcome,
        _headline(answer),
        [
            _what_ran(answer),
            *adaptations.briefs(answer.results),
            *_briefs(answer, judged, unchecked, folder),
            *discarded(result.row for result in answer.results),
        ],
        [(axis, worst.get(axis, "not checked")) for axis in dict.fromkeys(item.name for _, item in answer.axes)],
        evidence,
        sections,
        unchecked,
        ReportTable("Packages", ["package", "version"], [[name, version] for name, version in _packages(answer)]),
        drawings=drawings(answer.results),
    )


def _packages(answer: ParityAnswer) -> list[tuple[str, str]]:
    """The training's own libraries come first."""
    first = [*names.STACK, *names.FRAMEWORKS]
    return sorted(
        answer.packages, key=lambda package: (first.index(package[0]) if package[0] in first else len(first), package)
    )


def _what_ran(answer: ParityAnswer) -> Brief:
    rows = "; ".join(_name(answer, result.row) for result in answer.results) or "Nothing"
    versions = [f"{name} {version}" for name, version in _packages(answer) if name in (*names.STACK, *names.FRAMEWORKS)]
    return Brief("What ran", [f"{rows}, with {some(versions, 4)}." if versions else f"{rows}."])


def _causes(answer: ParityAnswer) -> Iterator[Reason]:
    """Why it is not go, the deciding one first."""
    status = {"no-go": "failed", "could-not-tell": "error"}.get(answer.outcome)
    for result in (result for result in answer.results if result.row.status == status):
        if result.row.phase or not result.items:
            yield Reason.FAILS if status == "failed" else why_stopped(result.row)
        elif status == "error" and why_unaudited(result):
            yield Reason.NOT_AUDITED
        yield from (Reason(item.cause) for item in result.items if item.status == status and item.cause)
    if answer.outcome == "no-go" and answer.warnings:
        yield Reason.WARNING


def _briefs(
    answer: ParityAnswer, judged: Sequence[tuple[Row, Item]], unchecked: Sequence[str], folder: Path
) -> Iterator[Brief]:
    def brief(row: Row, text: str) -> str:
        return _of_row(answer, row, in_brief(text))

    warnings = [brief(row, f"{name}: {detail}") for row, name, detail in answer.warnings]
    if warnings:
        yield Brief("Warnings", warnings)
    if answer.outcome == "go":
        is_same = judged and all(item.status == "passed" for _, item in judged)
        yield Brief("First difference", [f"None. {reason(answer)}" if is_same else reason(answer)])
        lead = "No new fault was found." if _axes_with(answer, "xfailed") else "No fault was found."
        yield advice.on_go(f"{lead} {advice.ON_WARNINGS}" if warnings else lead, unchecked)
        return
    if answer.outcome == "no-go" and not any(result.row.status == "failed" for result in answer.results):
        yield Brief(advice.LABEL, [f"Warnings count as no-go here. {advice.ON_WARNINGS}"])
        return
    status = "failed" if answer.outcome == "no-go" else "error"
    checks = [(result.row, check) for result in answer.results for check in result.checks if check.status == status]
    axes = [(row, item) for row, item in judged if item.status == status]
    failures = [brief(row, f"{names.check(check.name)}: {check.detail}") for row, check in checks[:AXES_SHOWN]]
    if status == "error":
        doubts = [*failures, *(brief(row, f"{item.name}: {item.error}") for row, item in axes[:AXES_SHOWN])]
        yield Brief("Why", doubts or [in_brief(reason(answer))])
        yield advice.on_doubt([result.row for result in answer.results], folder, _causes(answer))
        return
    ways = []
    if failures or not axes:
        yield Brief("What fails", failures or [in_brief(reason(answer))])
        ways.append("Don't train like this until the cause is fixed.")
    if axes:
        yield Brief("What differs", [brief(row, item.error) for row, item in axes[:AXES_SHOWN]])
        yield from _first_difference(answer.outcomes.get((axes[0][0].key, axes[0][1].name)))
        ways.append(_workaround(axes[0][1]))
    release = "To see whether a library is at fault, run again with another release: --with PACKAGE==VERSION."
    yield Brief(advice.LABEL, [" ".join(ways), release])


def _first_difference(axis: AxisResult | None) -> Iterator[Brief]:
    if axis and (first := axis.difference):
        text = wording.named(f"{first.kind} differs: in NEW, {printable(first.text)}", *axis.sides)
        yield Brief("First difference", [in_brief(text)])
        yield Brief("At fault", [wording.sentence(axis.at_fault)])


def _workaround(axis: Item) -> str:
    if axis.cause == Reason.ONLY_THE_LOG:
        return "Don't rely on the logged loss. The weights are not affected."
    return AXES[axis.name].workaround


def as_json(answer: ParityAnswer) -> dict[str, Any]:
    return {
        "verdict": answer.outcome,
        "reason": reason(answer),
        "cause": next((cause.value for cause in _causes(answer)), None),
        "checks": [
            {**result.row.key.cell._asdict(), "check": check.name, "status": check.status, "detail": check.detail}
            for result in answer.results
            for check in result.applying_checks
            if check.name != LATER_STEPS
        ],
        "axes": [
            {
                **row.key.cell._asdict(),
                "axis": item.name,
                "status": item.status,
                "detail": item.error,
                "cause": item.cause or None,
                "first_difference": json.loads(item.difference or "null"),
            }
            for row, item in answer.axes
        ],
        "adaptations": adaptations.as_json(answer.results),
        "not_checked": [limit.as_json() for limit in not_checked(answer)],
        "rows": [{**result.row.public(), **result.row.key.cell._asdict()} for result in answer.results],
    }
