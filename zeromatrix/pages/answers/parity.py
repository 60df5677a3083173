"""The answer of `parity`: its report and its JSON."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from zeromatrix.base.text import printable, some
from zeromatrix.kinds.checks import WORST_FIRST
from zeromatrix.model.records import Item, Result, Row
from zeromatrix.pages import names, summary
from zeromatrix.pages.answers import advice
from zeromatrix.pages.answers.files import PARITY
from zeromatrix.pages.answers.report import Brief, Evidence, Report, Section, Table, discarded, in_brief
from zeromatrix.parity import wording
from zeromatrix.verdict.facts import Unchecked
from zeromatrix.verdict.parity import ParityAnswer

AXES_SHOWN = 2
OUTCOMES = {"passed": "go", "xfailed": "go", "failed": "no-go", "error": "could-not-tell", "skipped": "not checked"}
WORKAROUNDS = {
    "stage": "Train at the stage that is not at fault.",
    "accumulation": "Check that the loss is normalized over the whole step and not in each micro-batch, or train "
    "without accumulation.",
    "ranks": "Check that the loss is normalized over all ranks and not on each, or train on one rank.",
    "restart": "Don't rely on a resumed run.",
    "compile": "Train without torch.compile.",
    "device": "Replace the module that differs first, or its kernel.",
}


def _name(answer: ParityAnswer, row: Row) -> str:
    cell = row.key.cell
    ranks = f", {row.ranks} ranks" if (row.ranks or 1) > 1 else ""
    return f"{cell.workload} on {answer.sides.get(row.key, row.stack)}, {cell.column}{ranks}"


def reason(answer: ParityAnswer) -> str:
    if answer.outcome == "go":
        passed = list(dict.fromkeys(item.name for _, item in answer.axes if item.status == "passed"))
        known = list(dict.fromkeys(item.name for _, item in answer.axes if item.status == "xfailed"))
        said = [f"It is the same training on these axes: {some(passed, 6)}."] * bool(passed)
        return " ".join(said + [f"These are known failures: {some(known, 6)}."] * bool(known))
    for status in ("failed", "error", "skipped", "xfailed"):
        for result in (each for each in answer.results if each.row.status == status):
            bad = [item.name for item in result.items if item.status == status]
            if bad and not result.row.phase and status in ("failed", "error"):
                how = "it is not the same training on" if status == "failed" else "there is no answer for"
                return f"{_name(answer, result.row)}: {how} {some(bad, 6)}."
            return f"{_name(answer, result.row)}: {result.row.error}"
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
        Unchecked(result.row.key.cell, each.name, each.detail)
        for result in answer.results
        for each in summary.skipped(result)
    ]
    return [*skipped, *answer.unchecked]


def _not_checked_lines(answer: ParityAnswer) -> list[str]:
    by_reason: dict[str, dict[str, None]] = {}
    for each in not_checked(answer):
        by_reason.setdefault(each.reason, {})[each.what] = None
    return [f"{names.questions(list(what))}: {reason}" for reason, what in by_reason.items()]


def report(answer: ParityAnswer, folder: Path) -> Report:
    """`folder` is the results folder, where the logs lie."""
    unchecked, several = _not_checked_lines(answer), len(answer.results) > 1
    judged = sorted(
        ((row, item) for row, item in answer.axes if item.status != "skipped"),
        key=lambda each: WORST_FIRST.index(each[1].status),
    )
    evidence = [
        Evidence.of(
            f"{f'{_name(answer, row)}, ' * several}{item.name}: {' against '.join(found.sides)}",
            found.comparison,
            found.sides,
        )
        for row, item in judged
        if (found := answer.outcomes.get((row.key, item.name))) and found.comparison and found.comparison.runs
    ]
    worst = {item.name: OUTCOMES[item.status] for _, item in reversed(judged)}
    sections = [
        Section(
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
        f"Verdict: {answer.outcome}",
        [
            _what_ran(answer),
            *_briefs(answer, judged, unchecked, folder),
            *discarded(result.row for result in answer.results),
        ],
        [(axis, worst.get(axis, "not checked")) for axis in dict.fromkeys(item.name for _, item in answer.axes)],
        evidence,
        sections,
        unchecked,
        Table("Packages", ["package", "version"], [[name, version] for name, version in _packages(answer)]),
    )


def _packages(answer: ParityAnswer) -> list[tuple[str, str]]:
    """The training's own libraries come first."""
    first = [*names.STACK, *names.FRAMEWORKS]
    return sorted(answer.packages, key=lambda each: (first.index(each[0]) if each[0] in first else len(first), each))


def _what_ran(answer: ParityAnswer) -> Brief:
    rows = "; ".join(_name(answer, result.row) for result in answer.results) or "Nothing"
    own = [f"{name} {version}" for name, version in _packages(answer) if name in (*names.STACK, *names.FRAMEWORKS)]
    return Brief("What ran", [f"{rows}{f', with {some(own, 4)}' * bool(own)}."])


def _briefs(
    answer: ParityAnswer, judged: Sequence[tuple[Row, Item]], unchecked: Sequence[str], folder: Path
) -> Iterator[Brief]:
    def brief(row: Row, text: str) -> str:
        return f"{_name(answer, row)}: " * (len(answer.results) > 1) + in_brief(text)

    if answer.outcome == "go":
        is_same = all(item.status == "passed" for _, item in judged)
        yield Brief("First difference", [f"{'None. ' * is_same}{reason(answer)}"])
        yield advice.on_go("Nothing needs fixing." if is_same else "Nothing new needs fixing.", unchecked)
        return
    status = "failed" if answer.outcome == "no-go" else "error"
    checks = [(each.row, check) for each in answer.results for check in each.checks if check.status == status]
    axes = [(row, item) for row, item in judged if item.status == status]
    failures = [brief(row, f"{names.check(check.name)}: {check.detail}") for row, check in checks[:1]]
    if status == "error":
        doubts = [*failures, *(brief(row, f"{item.name}: {item.error}") for row, item in axes[:AXES_SHOWN])]
        yield Brief("Why", doubts or [in_brief(reason(answer))])
        yield advice.on_doubt([each.row for each in answer.results], folder)
        return
    if failures or not axes:
        yield Brief("What fails", failures or [in_brief(reason(answer))])
    if axes:
        yield Brief("What differs", [brief(row, item.error) for row, item in axes[:AXES_SHOWN]])
        found = answer.outcomes.get((axes[0][0].key, axes[0][1].name))
        if found and (first := found.difference):
            text = wording.named(f"{first.kind} differs: in NEW, {printable(first.text)}", *found.sides)
            yield Brief("First difference", [in_brief(text)])
            yield Brief("At fault", [wording.sentence(found.at_fault)])
    ways = ["Don't train like this until the cause is fixed."] * bool(failures or not axes)
    ways += [_workaround(item) for _, item in axes[:1]]
    hints = list(dict.fromkeys(hint for result in answer.results for hint in names.own_doings(result)))
    release = "To see whether a library is at fault, run again with another release: --with PACKAGE==VERSION."
    yield Brief(advice.LABEL, [" ".join(ways), *hints, release])


def _workaround(axis: Item) -> str:
    if wording.ONLY_THE_LOG in axis.error.lower():
        return "Don't rely on the logged loss. The weights are not affected."
    return WORKAROUNDS[axis.name]


def as_json(answer: ParityAnswer) -> dict[str, Any]:
    return {
        "verdict": answer.outcome,
        "reason": reason(answer),
        "axes": [
            {
                **row.key.cell._asdict(),
                "axis": item.name,
                "status": item.status,
                "detail": item.error,
                "first_difference": json.loads(item.difference or "null"),
            }
            for row, item in answer.axes
        ],
        "not_checked": [each.as_json() for each in not_checked(answer)],
        "rows": [{**result.row.public(), **result.row.key.cell._asdict()} for result in answer.results],
    }
