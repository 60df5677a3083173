"""The one rule for searches: whether a version shows a finding."""

from typing import Literal, NamedTuple

from zeromatrix.model.features import holds
from zeromatrix.protocol.checks import CHECKS
from zeromatrix.verdict.evidence import has_trained
from zeromatrix.verdict.facts import Facts, Finding
from zeromatrix.verdict.rules import WORKING
from zeromatrix.verdict.verdict import Verdict

Judgement = Literal["good", "bad", "not judged"]


class Showing(NamedTuple):
    judgement: Judgement
    why: str = ""


def shows(verdict: Verdict, sought: Finding) -> Showing:
    """From the verdict of one row against the good version's. It is good only if it could have shown the symptom."""
    (pair,) = verdict.pairs
    assert pair.new is not None
    findings = [finding for finding in verdict.findings if not finding.already_there]
    same = [finding for finding in findings if finding.level == "no-go" and finding.symptom == sought.symptom]
    # A wrong gradient moves the trajectory too, but is another fault.
    failures = [one for one in findings if one.symptom[:1] == ("failed",) and one.part in ("training", sought.part)]
    if same and not (sought.difference and failures):
        return Showing("bad", same[0].text)
    if sought.symptom[0] in ("failed", "check", "item", "cause"):
        why = _why_not_cleared(pair.new, sought)
    elif failures or not has_trained(pair.new):
        why = _stop(pair.new)
    else:
        hiding = [finding.text for finding in findings if _hides(finding, sought)]
        hiding += [limit.reason for limit in verdict.unchecked if limit.what == sought.symptom[0]]
        why = next(iter(hiding), "")
    return Showing("not judged", why) if why else Showing("good")


def _hides(finding: Finding, sought: Finding) -> bool:
    """Another difference hides whatever would have come after it."""
    if finding.part != sought.part:
        return False
    if finding.level == "no-go" and finding.symptom[:1] == sought.symptom[:1] and not finding.difference:
        return sought.part == "checkpoints"  # a resume that crashes can't show how it would have gone on
    if finding.level == "no-go" and finding.difference and sought.difference:
        return finding.difference.position <= sought.difference.position
    return finding.level == "could-not-tell"


def _why_not_cleared(row: Facts, sought: Finding) -> str:
    """For the failure of a row, of a check, of a test or of the cases with a feature."""
    kind, name = sought.symptom[0], sought.symptom[-1]
    passed = [item for item, status in row.items.items() if status in WORKING]
    if kind == "cause":
        return "" if any(holds(case, name) for case in passed) else f"no case with {name} passed"
    if kind == "item":
        return "" if name in passed else f"{name} did not run"
    if check := sought.check or (name if name in CHECKS else ""):
        return "" if row.checks.get(check) == "passed" else _stop(row) or f"the `{check}` check did not run"
    got_further = row.row.status == "failed" and row.row.phase in ("", "numerics", "checkpoint")
    return "" if row.row.status in ("passed", "xfailed") or got_further else _stop(row)


def _stop(side: Facts) -> str:
    row = side.row
    if row.status == "passed":
        return ""
    where = f" in {row.phase}" if row.phase else ""
    return f"{row.status}{where}: {row.error}"
