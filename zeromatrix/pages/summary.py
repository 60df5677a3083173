"""The words for a row that the terminal, the Markdown and the page share."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from zeromatrix.base.text import counted
from zeromatrix.kinds import kind_of
from zeromatrix.kinds.features import causes_of
from zeromatrix.model.records import PARITY, Break, Check, Item, Key, Result, Row
from zeromatrix.pages import names
from zeromatrix.protocol.measurements import SETTLED_STEPS
from zeromatrix.store.merge import Merged


def shown_results(merged: Merged) -> list[Result]:
    return [
        result
        for result in merged.results.values()
        if result.row.trial in ("", "with") and result.row.status != "skipped"
    ]


def status_word(row: Row) -> str:
    return "not run" if row.status == "skipped" else row.status


def where_it_stopped(result: Result) -> str:
    """A check goes by its own name: several share a phase, and one has a phase's name."""
    row = result.row
    if check := next(
        (each.name for each in result.checks if (each.status, each.detail) == (row.status, row.error)), ""
    ):
        return f"in the {check} check"
    return "with its training not checked" if (row.status, row.phase) == ("error", "numerics") else f"in {row.phase}"


def detail(result: Result) -> str:
    row = result.row
    if row.absence:
        return row.absence.value
    said = where_it_stopped(result) if row.phase else kind_of(row).summary(result)
    return ", ".join(filter(None, [said, f"on {row.nodes} nodes" if (row.nodes or 1) > 1 else ""]))


def cell_text(result: Result, more: str = "") -> str:
    more = more or detail(result)
    return status_word(result.row) + (f"{' ' if result.row.phase else ', '}{more}" if more else "")


def is_doubtful(row: Row) -> bool:
    """Whether it passed, but compiled nothing or never settled."""
    return row.status == "passed" and (row.settled is False or row.compiled is False)


def warnings(row: Row) -> list[str]:
    found = []
    if row.compiled is False:
        found.append(f"nothing was compiled: {row.compile_error or 'Dynamo made no graph of the model'}")
    elif row.compile_error:
        found.append(f"part of the model was not compiled: {row.compile_error}")
    if row.settled is False:
        found.append(f"never settles: Dynamo was still tracing in the last {SETTLED_STEPS} steps")
    if row.status == "passed" and "numerics" in row.not_checked.split():
        found.append("the numerics were not checked")
    return [*found, *filter(None, [row.note])]


def warning_lines(results: Sequence[Result]) -> list[str]:
    """One line for the rows that have the same warning."""
    rows: dict[str, list[Key]] = defaultdict(list)
    for result in results:
        of_checks = [f"{check.name}: {check.detail}" for check in result.checks if check.status == "warning"]
        for text in [*of_checks, *warnings(result.row)]:
            rows[text].append(result.row.key)
    return [f"warning: {some_rows(keys)}: {text}" for text, keys in rows.items()]


def faults(items: Sequence[Item]) -> list[Item]:
    """The items that failed or had an error; of the cases with one cause, only the smallest."""
    bad = [item for item in items if item.status in ("failed", "error")]
    return [*(cases[0] for cases in causes_of(bad).values()), *(item for item in bad if not item.cause)]


def not_checked(result: Result) -> list[Check]:
    """The skipped checks and axes of a row that could be taken for a pass."""
    return skipped(result) if result.row.status in ("passed", "xfailed") else []


def skipped(result: Result) -> list[Check]:
    axes = result.items if result.row.key.suite == PARITY else ()
    as_checks = [
        Check(workload=each.workload, name=each.name, status="skipped", detail=each.error)
        for each in axes
        if each.status == "skipped"
    ]
    return [*as_checks, *(check for check in result.checks if check.is_unanswered)]


def not_checked_lines(results: Sequence[Result]) -> list[str]:
    return [f"not checked: {item}" for item in not_checked_items(results)]


def not_checked_items(results: Sequence[Result]) -> list[str]:
    """One item for the rows that lack the same checks for the same reason."""
    rows: dict[tuple[str, str], list[Key]] = defaultdict(list)
    for result in results:
        by_reason = defaultdict(list)
        for check in not_checked(result):
            by_reason[check.detail].append(check.name)
        for reason, listed in by_reason.items():
            rows[names.questions(listed), reason].append(result.row.key)
    return [f"{what} in {some_rows(keys)}: {reason}" for (what, reason), keys in rows.items()]


def some_rows(keys: Sequence[Key]) -> str:
    return " and ".join(map(str, keys)) if len(keys) <= 2 else f"{keys[0]} and {counted(len(keys) - 1, 'more row')}"


def ranked_breaks(results: Iterable[Result]) -> list[tuple[Key, Break]]:
    """The user's own lines first, then by count."""
    found = [(result.row.key, each) for result in results for each in result.breaks if each.kind != "recompile"]
    return sorted(found, key=lambda entry: (entry[1].owner != "user", -entry[1].count))


def breaking_lines(results: Iterable[Result]) -> list[tuple[Break, list[Key]]]:
    """Each source line once, as its most frequent break, with the rows that have it."""
    lines: dict[tuple[str, str, int], tuple[Break, dict[Key, None]]] = {}
    for key, found in ranked_breaks(results):
        lines.setdefault((found.owner, found.file, found.line), (found, {}))[1][key] = None
    return [(found, list(keys)) for found, keys in lines.values()]
