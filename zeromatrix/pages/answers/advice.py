"""What to do about an answer."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from zeromatrix.base.files import shown
from zeromatrix.base.text import counted
from zeromatrix.model.reasons import Reason
from zeromatrix.model.records import Row
from zeromatrix.pages.answers import findings
from zeromatrix.pages.answers.report import Brief
from zeromatrix.verdict import cost
from zeromatrix.verdict.answer import Answer
from zeromatrix.verdict.facts import Finding
from zeromatrix.verdict.verdict import Verdict

LABEL = "What to do"
ON_WARNINGS = "Look into each warning, and list one that is intended under `known_failures` in matrix.yaml."
GATES: dict[tuple[str, ...], str] = {cost.MEMORY: "memory", cost.TIME: "time"}
REMEDIES = {
    Reason.NO_DEVICE: "The script needs something of its device that this run can't give it. Run it on a machine with "
    "that device, or pass the script's own options for the CPU.",
    Reason.TOO_LARGE: "Pass the script its own options for fewer and narrower layers, and for a smaller batch. For a "
    "model of transformers or diffusers, --small does that.",
    Reason.NO_MEMORY: "This machine has too little memory. Use --small, fewer layers, a smaller batch or --ranks 1.",
    Reason.OUT_OF_TIME: "Download the model and the data beforehand, or raise `timeout` in matrix.yaml.",
    Reason.MISSING_MODULE: "Add the package to your requirements, or pass --with PACKAGE.",
    Reason.BAD_ARGUMENTS: "Correct the arguments after --.",
    Reason.NOT_STARTED: "The script stopped before its first step, which says nothing of its training.",
}


def on_go(lead: str, not_checked: Sequence[str]) -> Brief:
    if not_checked:
        lead += f' The verdict doesn\'t cover the {counted(len(not_checked), "item")} under "not checked".'
    return Brief(LABEL, [lead])


def on_doubt(rows: Sequence[Row], folder: Path, reasons: Iterable[Reason | None]) -> Brief:
    remedies = [REMEDIES[reason] for reason in reasons if reason in REMEDIES]
    logs = [folder / "runs" / row.run / "log.txt" for row in rows if row.run and row.status == "error"]
    where = [f"The log is {shown(log)}." for log in logs if log.is_file()]
    return Brief(
        LABEL,
        ["Don't take this for a go. Remove the cause above, and run the command again.", *remedies[:1], *where[:1]],
    )


def for_upgrade(answer: Answer, folder: Path, pins: Path | None) -> Brief:
    verdict = answer.verdict
    if verdict.outcome == "go":
        lead = f"Go ahead with NEW. {ON_WARNINGS}" if verdict.warnings else "Go ahead with NEW."
        return on_go(lead, findings.not_checked(verdict))
    if verdict.outcome == "could-not-tell":
        rows = [side.row for pair in verdict.pairs for side in (pair.new, pair.old) if side]
        return on_doubt(rows, folder, (finding.reason for finding in verdict.ranked))
    objections = [finding for finding in verdict.ranked if finding.level == "no-go"]
    others = [
        *dict.fromkeys(finding.remedy for finding in objections if finding.remedy),
        *_if_intended(verdict, objections),
    ]
    if pins:
        install = shlex.join(["pip", "install", "-r", shown(pins)])
        return Brief(
            LABEL, [f"Install {_held_back(answer)}. These pins ran with every check, and are go:", *others], install
        )
    if any(finding.already_there and finding.part == "training" for finding in objections):
        return Brief(LABEL, ["Train on neither: OLD has a fault too. Try another release or config.", *others])
    return Brief(LABEL, ["Stay on OLD for now.", *others])


def _held_back(answer: Answer) -> str:
    pins = answer.search.newest_go or {}
    newest = {change.name: change.new.partition(" ")[0] for change in answer.packages}
    back = [f"{name}=={version}" for name, version in pins.items() if version != newest.get(name)]
    back += [f"no {name}" for name, version in newest.items() if version and name not in pins]
    return f"NEW with {', '.join(back)}" if back else "NEW's packages"


def _if_intended(verdict: Verdict, objections: Sequence[Finding]) -> Iterator[str]:
    """How to accept the finding that decides. Not where NEW was shown wrong, or differs with no visible cause."""
    first = objections[0]
    if first.difference and not first.check:
        kind, name = first.difference.kind, first.difference.name
        if first.part != "training" or kind in ("gradient", "update") or first.is_proven_wrong:
            return
        allowance = shlex.quote(f"{kind}:{name}" if kind == "settings" and name else kind)
        yield f"If the difference is intended, run again with --allow {allowance}."
    elif gate := "breaks" if first.part == "compile" and first.breaks else GATES.get(first.symptom):
        yield f"If that is acceptable, change `gates.{gate}` in matrix.yaml."
