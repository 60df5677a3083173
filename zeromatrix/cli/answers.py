"""How the commands that judge give their verdict: as text, as files, as JSON and as their exit code."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import typer

from zeromatrix.base.files import shown
from zeromatrix.cli.common import complain, open_terminal, print_json

if TYPE_CHECKING:
    from zeromatrix.pages.answers.report import Report
    from zeromatrix.verdict.answer import Answer
    from zeromatrix.verdict.facts import Finding
    from zeromatrix.verdict.verdict import Verdict


def _finding_json(finding: "Finding") -> dict[str, Any]:
    return {
        "level": finding.level,
        "part": finding.part,
        **(finding.key._asdict() if finding.key else {}),
        "text": finding.text,
        **({"cause": finding.reason.value} if finding.reason else {}),
        **({"factor": finding.factor} if finding.factor else {}),
        **({"first_difference": finding.difference.as_json()} if finding.difference else {}),
        **(
            {"breaks": [graph_break.model_dump(exclude={"workload"}) for graph_break in finding.breaks]}
            if finding.breaks
            else {}
        ),
    }


def verdict_json(verdict: "Verdict") -> dict[str, Any]:
    from zeromatrix.pages.summary import not_checked
    from zeromatrix.verdict.facts import PARTS, Unchecked

    skipped = [
        Unchecked(result.row.key, check.name, check.detail)
        for result in verdict.results
        for check in not_checked(result)
    ]
    return {
        "verdict": verdict.outcome,
        "parts": {part: verdict.of_part(part) for part in PARTS},
        "findings": list(map(_finding_json, verdict.findings)),
        "not_checked": [limit.as_json() for limit in (*skipped, *verdict.unchecked)],
        "rows": [
            {name: side and side.row.public() for name, side in (("old", pair.old), ("new", pair.new))}
            for pair in verdict.pairs
        ],
    }


def write_pages(report: "Report", results: Path, beside: Sequence[Path] = ()) -> None:
    """`beside` are further files that the command has written."""
    from zeromatrix.pages.answers import files

    try:
        written = [*files.write(results.absolute(), report), *beside]
        open_terminal(to_stderr=True).say(f"\nWrote {', '.join(map(shown, written))}")
    except OSError as error:  # the verdict stands without them
        complain(f"the answer's files could not be written: {error.filename}: {error.strerror}")


def give_early_answer(answer: "Answer", results: Path) -> None:
    """A search may take an hour, and the verdict doesn't depend on it."""
    from zeromatrix.pages.answers import as_text, upgrade

    terminal, report = open_terminal(to_stderr=True), upgrade.report(answer, results.absolute())
    terminal.say()
    as_text.show_briefs(terminal, report)
    write_pages(report, results)
    terminal.say("Looking for the release at fault; --no-search leaves that out.\n")


def give_answer(answer: "Answer", results: Path, root: Path, as_json: bool) -> NoReturn:
    from zeromatrix.faults.wording import change_json
    from zeromatrix.pages import github
    from zeromatrix.pages.answers import adaptations, as_markdown, as_text, upgrade

    report = upgrade.report(answer, results.absolute())
    terminal = open_terminal(as_json)
    as_text.show(terminal, report)
    github.show_verdict(terminal, answer.verdict, root, as_markdown.render(report))
    write_pages(report, results)
    if as_json:
        culprits = [
            {"package": culprit.package, "last_good": culprit.last_good or None, "first_bad": culprit.first_bad or None}
            for culprit in answer.search.culprits
        ]
        more: dict[str, Any] = {
            "culprits": culprits,
            "newest_go": answer.search.newest_go,
            "search_notes": answer.search.notes,
        }
        more["adaptations"] = adaptations.as_json(answer.verdict.both_sides)
        more["known_faults"] = list(map(change_json, answer.known_faults))
        print_json(
            {**verdict_json(answer.verdict), **more, "packages": [package._asdict() for package in answer.packages]}
        )
    raise typer.Exit(answer.verdict.exit_code)
