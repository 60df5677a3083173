"""The answer of `parity`: in the terminal, as Markdown and as JSON."""

import json
from collections.abc import Iterator
from typing import Any

from zeromatrix.base.text import markdown, some
from zeromatrix.model.records import Result, Row
from zeromatrix.pages import summary
from zeromatrix.pages.terminal import Terminal
from zeromatrix.verdict.facts import Unchecked
from zeromatrix.verdict.parity import ParityAnswer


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
    yield from ((check.status, f"the check {check.name}", check.detail) for check in bad)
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
    return [f"{', '.join(what)}: {reason}" for reason, what in by_reason.items()]


def show(terminal: Terminal, answer: ParityAnswer) -> None:
    terminal.say(f"\nVerdict: {answer.outcome}", answer.outcome)
    terminal.say(reason(answer))
    for result in answer.results:
        terminal.say(f"\n{_name(answer, result.row)}", "bold")
        for status, subject, detail in _lines(result):
            terminal.say(f"  {status}: {subject}: {detail}", status)
        for warning in summary.warnings(result.row):
            terminal.say(f"  note: {warning}", "dim")
    if lines := _not_checked_lines(answer):
        terminal.say("\n" + "\n".join(f"not checked: {line}" for line in lines), "skipped")


def as_markdown(answer: ParityAnswer) -> str:
    lines = [f"## Verdict of parity: {answer.outcome}", "", markdown(reason(answer), whole=True), ""]
    for result in answer.results:
        lines += [f"### {markdown(_name(answer, result.row))}", ""]
        lines += [f"- **{status}:** {markdown(': '.join(said), whole=True)}" for status, *said in _lines(result)]
        lines.append("")
    if unchecked := _not_checked_lines(answer):
        lines += ["### Not checked", "", *(f"- {markdown(line, whole=True)}" for line in unchecked), ""]
    return "\n".join(lines)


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
        "not_checked": [
            {**(each.key._asdict() if each.key else {}), "check": each.what, "reason": each.reason}
            for each in not_checked(answer)
        ],
        "rows": [{**result.row.public(), **result.row.key.cell._asdict()} for result in answer.results],
    }
