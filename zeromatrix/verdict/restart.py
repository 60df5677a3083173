"""The rule on a real restart: NEW, resumed from OLD's own checkpoint, must train on as OLD did unbroken."""

from collections.abc import Iterator
from dataclasses import replace

from zeromatrix.comparison.compare import Comparison, compare
from zeromatrix.comparison.statements import Need
from zeromatrix.comparison.trace import opened
from zeromatrix.kinds.checks import TURNED_OFF
from zeromatrix.kinds.conditions import RESTART_ASKED
from zeromatrix.model.differences import Restart, Witness
from zeromatrix.model.records import Result
from zeromatrix.protocol.trace import RESUMED
from zeromatrix.verdict import sameness
from zeromatrix.verdict.facts import Finding, Pair, Unchecked

WHAT = "a restart of the script"


def findings(pair: Pair, old: Result, new: Result, unbroken: Comparison) -> Iterator[Finding | Unchecked | Need]:
    if not pair.in_upgrade or new.row.kind != "script":
        return
    header = opened(old.trace).header if old.trace and unbroken.evidence else None
    if any((each.name, each.detail) == ("resume", TURNED_OFF) for side in (old, new) for each in side.checks):
        yield Unchecked(pair.key, WHAT, "the `resume` check is turned off")
    elif unbroken.differences or unbroken.doubts or unbroken.needs:
        yield Unchecked(pair.key, WHAT, "the uninterrupted runs are not the same training")
    elif header and (step := header.saved_after):
        yield from (
            replace(each, part="checkpoints") if isinstance(each, Finding) else each
            for each in _tried(pair, old, new, step)
        )
    elif header and header.why_unsaved:
        yield Finding("could-not-tell", pair.key, f"{WHAT} was not tried: {header.why_unsaved}", part="checkpoints")
    elif header and header.trainer and RESTART_ASKED not in old.conditions_of("handover"):
        later = (
            "only the engine's state was tried, as Lightning saves between epochs, and none ended in half of the steps"
        )
        yield Unchecked(
            pair.key, WHAT, "it needs a run of at least two steps" if header.trainer.resumes_inside_epochs else later
        )
    elif RESTART_ASKED in old.conditions_of("handover"):
        text = f"OLD saved no checkpoint in {len(old.steps)} steps, or none that a step followed; have it save sooner"
        yield Finding("could-not-tell", pair.key, f"{WHAT} was not tried: {text}", part="checkpoints")
    else:
        why = "only the engine's state was tried; name the arguments that resume the script with `restart` or --restart"
        yield Unchecked(pair.key, WHAT, why)


def _tried(pair: Pair, old: Result, new: Result, step: int) -> Iterator[Finding | Need]:
    said = list(_faults(pair, old, new, Restart("new", step)))
    if any(isinstance(each, Finding) and each.level == "no-go" for each in said):
        own = list(_faults(pair, old, old, Restart("old", step)))
        yield from (each for each in own if isinstance(each, Need))
        # Two releases may word one crash otherwise.
        known = {each.symptom[:2] for each in own if isinstance(each, Finding)}
        said = [
            replace(each, already_there=True, text=f"{each.text}; this fault is already there when OLD resumes")
            if isinstance(each, Finding) and each.symptom and each.symptom[:2] in known
            else each
            for each in said
        ]
    yield from said


def _faults(pair: Pair, old: Result, unbroken: Result, restart: Restart) -> Iterator[Finding | Need]:
    witness = Witness(restart.side, (RESUMED,))
    resumed, lead = pair.witnesses.get(witness), f"resumed from OLD's checkpoint of step {restart.after_step}"
    if resumed is None:
        yield from (Need(witness), Finding("could-not-tell", pair.key, f"{WHAT} was not tried"))
    elif resumed.row.status in ("failed", "xfailed"):
        yield Finding("no-go", pair.key, f"{lead}, the script fails: {resumed.row.error}", (WHAT, "crash"))
    elif resumed.row.status != "passed":
        yield Finding("could-not-tell", pair.key, f"{lead}, the script has an error: {resumed.row.error}")
    else:
        found = compare(old, resumed, sameness.excuses_of(pair, old, unbroken), pair.witnesses, restart)
        yield from found.needs
        for each in found.differences[:1]:
            text = f"{lead}, it doesn't continue as OLD did; {each.kind} differs: {each.text}"
            yield Finding("no-go", pair.key, text, (WHAT, "difference"), difference=each)
        doubts = found.doubts or ["the comparison did not come to an end"] * (
            not found.evidence and not found.differences
        )
        yield from (Finding("could-not-tell", pair.key, f"{lead}, it can't be compared: {each}") for each in doubts)
