"""The report of `upgrade` and `compare`."""

from collections.abc import Iterator
from pathlib import Path

from zeromatrix.base.text import counted, some
from zeromatrix.experiments.sameness import other_settings
from zeromatrix.faults.wording import change_lines
from zeromatrix.pages import names
from zeromatrix.pages.answers import adaptations, advice, findings
from zeromatrix.pages.answers.files import PINS, UPGRADE
from zeromatrix.pages.answers.report import (
    Brief,
    Evidence,
    Report,
    ReportTable,
    discarded,
    drawings,
    in_brief,
    with_warnings,
)
from zeromatrix.pages.output import Output
from zeromatrix.verdict.answer import Answer, Change, Culprit
from zeromatrix.verdict.facts import PARTS, Finding
from zeromatrix.verdict.verdict import Verdict

CHANGES_SHOWN, EDITS_SHOWN, OTHERS_SHOWN = 3, 6, 2
UNSEARCHED = {
    "running": "Not known yet: the search is running.",
    "off": "Not searched for. Leave out --no-search to find it.",
    "stored": "Not searched for. `zeromatrix upgrade` and `zeromatrix bisect` find it.",
}


def report(answer: Answer, folder: Path) -> Report:
    """`folder` is the results folder, where the pins and the logs lie."""
    verdict, search = answer.verdict, answer.search
    pins = Output(folder).place(PINS) if search.newest_go is not None else None
    deciding = [finding.key for finding in verdict.ranked]
    keys = sorted(verdict.comparisons, key=lambda key: deciding.index(key) if key in deciding else len(deciding))
    briefs = [
        _what_changed(answer),
        *adaptations.briefs(verdict.both_sides),
        *_why(verdict),
        *_warnings(verdict),
        *_at_fault(answer),
        advice.for_upgrade(answer, folder, pins),
    ]
    briefs += discarded(side.row for pair in verdict.pairs for side in (pair.new, pair.old) if side)
    if known := change_lines(answer.known_faults):
        briefs.append(Brief("Known faults", known))
    headline = f"Verdict: {verdict.outcome} from {answer.old} to {answer.new}"
    adapted = adaptations.in_headline(verdict.both_sides)
    return Report(
        UPGRADE,
        verdict.outcome,
        with_warnings(", ".join(filter(None, [headline, adapted])), len(verdict.warnings)),
        briefs,
        [(part, verdict.of_part(part)) for part in PARTS],
        [Evidence.of(f"{findings.row_name(verdict, key)}: OLD against NEW", verdict.comparisons[key]) for key in keys],
        findings.sections(verdict),
        findings.not_checked(verdict),
        _packages(answer),
        (pins.name, search.requirements) if pins else None,
        drawings(verdict.results),
    )


def _by_suspicion(answer: Answer) -> list[Change]:
    first = [*(culprit.package for culprit in answer.search.culprits), *names.STACK, *names.FRAMEWORKS]
    return sorted(answer.packages, key=lambda change: first.index(change.name) if change.name in first else len(first))


def _what_changed(answer: Answer) -> Brief:
    cells, files, settings = [], list(answer.files), []
    for pair in (pair for pair in answer.verdict.pairs if pair.old and pair.new):
        assert pair.old and pair.new
        was, now = pair.old.row.key, pair.new.row.key
        moves = ((was.accelerator, now.accelerator), (was.column, now.column))
        cells += [f"{before} → {after}" for before, after in moves if before != after]
        if pair.trained and pair.same_cell:
            old, new = (
                {read.name: read.digest for read in side.inputs if "file" in read.kind} for side in pair.trained
            )
            files += [name for name in old if old[name] != new.get(name, old[name])]
            settings += [
                f"{name} {before} → {after}" for name, (before, after) in other_settings(*pair.trained).items()
            ]
    packages = [
        f"{name} {old} → {new}" if old and new else f"{name} {new or old} {'added' if new else 'removed'}"
        for name, old, new in _by_suspicion(answer)
    ]
    said = [*dict.fromkeys(cells), *packages[:CHANGES_SHOWN]]
    if len(packages) > CHANGES_SHOWN:
        said.append(f"and {counted(len(packages) - CHANGES_SHOWN, 'more package')}")
    texts = [f"{', '.join(said)}." if said else "No package is known to differ."]
    for label, edits, shown in (
        ("Arguments", answer.arguments, EDITS_SHOWN),
        ("Files", files, EDITS_SHOWN),
        ("Engine settings", settings, OTHERS_SHOWN),
    ):
        if edits:
            texts.append(f"{label}: {some(list(dict.fromkeys(edits)), shown)}.")
    return Brief("What changed", [" ".join(texts)])


def _why(verdict: Verdict) -> Iterator[Brief]:
    """One finding for each part that objects. The others mostly follow from it, and stand in the details."""

    def brief(finding: Finding) -> str:
        text = in_brief(finding.text)
        return f"{findings.row_name(verdict, finding.key)}: {text}" if finding.key and len(verdict.pairs) > 1 else text

    if verdict.outcome == "go":
        excused = next((finding for finding in verdict.ranked if finding.difference), None)
        yield Brief("First difference", [brief(excused) if excused else _sameness(verdict)])
        if gains := [finding for finding in verdict.ranked if finding.level == "gain" and finding is not excused]:
            yield Brief("Better in NEW", [brief(gains[0]) + _and_more(len(gains) - 1)])
        return
    objections = [finding for finding in verdict.ranked if finding.level == verdict.outcome]
    first = next(
        (finding for finding in objections if finding.difference and finding.part == objections[0].part), objections[0]
    )
    label = "First difference" if first.difference else "What fails"
    yield Brief("Why" if verdict.outcome == "could-not-tell" else label, [brief(first)])
    others = {finding.part: finding for finding in reversed(objections) if finding.part != first.part}
    also = [brief(others[part]) for part in PARTS if part in others]
    if checks := list(dict.fromkeys(finding.check for finding in objections if finding.check and first.difference)):
        also.insert(0, f"NEW fails {' and '.join(map(names.check, checks))}.")
    if also:
        yield Brief("Also", also)


def _warnings(verdict: Verdict) -> list[Brief]:
    texts = list(dict.fromkeys(in_brief(warning.text) for warning in verdict.warnings))
    return [Brief("Warnings", texts)] if texts else []


def _and_more(count: int) -> str:
    return f" The details have {count} more." if count else ""


def _sameness(verdict: Verdict) -> str:
    compared = list(verdict.comparisons.values())
    if not compared or not all(comparison.evidence for comparison in compared):
        return "None was found, but not every row was compared step by step."
    return f"None: {compared[0].evidence}." if len(compared) == 1 else f"None in {counted(len(compared), 'row')}."


def _at_fault(answer: Answer) -> Iterator[Brief]:
    search = answer.search
    if answer.verdict.outcome != "no-go":
        return
    several = len({culprit.symptom for culprit in search.culprits}) > 1
    lines = [
        f"{_culprit(one)} Its symptom: {in_brief(one.symptom)}" if several else _culprit(one) for one in search.culprits
    ]
    lines += map(in_brief, search.notes)
    if not lines and all(finding.already_there for finding in answer.verdict.findings if finding.level == "no-go"):
        lines = ["None between the two: OLD has the same fault."]
    yield Brief("Release at fault", lines or [UNSEARCHED.get(search.state, "The search found none.")])


def _culprit(culprit: Culprit) -> str:
    name = culprit.package
    if not culprit.last_good or not culprit.first_bad:
        change = "Adding" if culprit.first_bad else "Removing"
        text = f"{change} {name} {culprit.first_bad or culprit.last_good} is the culprit"
    else:
        text = f"{name} {culprit.first_bad} is the first bad release, and {culprit.last_good} the last good one"
    if others := " and ".join(culprit.together_with):
        text += f", together with NEW's {others}" if culprit.proven else f", but {others} could not be tried without it"
    if culprit.suspects:
        text += f". The fault may already be in {', '.join(culprit.suspects)}, which could not be judged"
    return f"{text}."


def _packages(answer: Answer) -> ReportTable:
    pins = answer.search.newest_go
    rows = [
        [name, old or "-", new or "-", *([] if pins is None else [pins.get(name, "-")])]
        for name, old, new in _by_suspicion(answer)
    ]
    header = ["package", "OLD", "NEW"] if pins is None else ["package", "OLD", "NEW", "newest go"]
    return ReportTable("Packages that differ", header, rows)
