"""The one step from a comparison to findings."""

from collections.abc import Iterator

import numpy as np

from zeromatrix.base.text import some
from zeromatrix.comparison.compare import Comparison
from zeromatrix.comparison.excuses import Excuses
from zeromatrix.comparison.gaps import ZERO_LOSS
from zeromatrix.comparison.statements import Difference, Link, Position
from zeromatrix.comparison.trace import opened, percent
from zeromatrix.experiments.experiment import Role
from zeromatrix.model.differences import COMPUTED_KINDS
from zeromatrix.model.reasons import Reason
from zeromatrix.model.records import Key, Result
from zeromatrix.verdict.facts import DIFFERS, RESTART, Finding, Level, Unchecked

SETTINGS_SHOWN = 12
LOGGED_TOLERANCE = 0.02


def findings(key: Key, role: Role, comparison: Comparison, excuses: Excuses) -> Iterator[Finding | Unchecked]:
    def of(level: Level, difference: Difference, lead: str = "", reason: Reason | None = None) -> Finding:
        return Finding(
            level=level,
            key=key,
            text=f"{lead}{difference.kind} differs: {difference.text}",
            symptom=_symptom(role, difference) if level == "no-go" else (),
            factor=difference.factor,
            difference=difference,
            reason=reason,
        )

    if role is Role.VARIED and (why := _why_the_samples_may_be_at_fault(comparison)):
        yield Finding("could-not-tell", key, why, reason=Reason.OTHER_SAMPLES)
        return
    yield from (of("no-go", difference, reason=Reason.DIFFERS) for difference in comparison.differences)
    for doubt in comparison.doubts:
        yield Finding("could-not-tell", key, f"the two can't be compared: {doubt.text}", reason=doubt.reason)
    yield from (Finding("warning", key, caveat.text, reason=Reason.WARNING) for caveat in comparison.caveats)
    for difference, checks in comparison.fixed:
        yield of("gain", difference, f"as OLD fails {' and '.join(checks)} and NEW doesn't, ")
    yield from (of("change", difference, "allowed: ") for difference in comparison.allowed)
    yield from (Finding("change", key, remark.text, factor=remark.factor) for remark in comparison.remarks)
    yield from (Unchecked(key, limit.what, limit.reason) for limit in comparison.not_compared)
    if comparison.runs is None:
        return
    if role is Role.CHANGED and (settings := other_settings(*comparison.runs)):
        changed = [f"{name} from {was} to {now}" for name, (was, now) in settings.items()]
        yield Finding("change", key, f"the engine's settings changed: {some(changed, SETTINGS_SHOWN)}")
    agrees = comparison.evidence and not (comparison.differences or comparison.doubts)
    if role is Role.VARIED and agrees and not excuses.allows("loss") and (logged := _of_the_log(*comparison.runs)):
        yield of("no-go", logged, reason=Reason.ONLY_THE_LOG)


def _why_the_samples_may_be_at_fault(comparison: Comparison) -> str:
    """A script may choose its samples by the very setting that zeromatrix has changed."""
    first = next(iter(comparison.differences), None)
    if first and first.kind == "data":
        return f"the two have different data: in NEW, {first.text}"
    if first and first.position.link != Link.INPUT and not comparison.saw_samples:
        return (
            f"in NEW, {first.text}; but no input passes through the engine, so the two may have had different samples"
        )
    return ""


def _symptom(role: Role, difference: Difference) -> tuple[str, ...]:
    """Which computed kind shows first, and in which tensor, may change from release to release with one fault."""
    if role is Role.RESUMED:
        return RESTART, "difference"
    if difference.kind in COMPUTED_KINDS:
        return DIFFERS, "computed"
    return DIFFERS, difference.kind, difference.name if difference.kind == "settings" else ""


def _of_the_log(old: Result, new: Result) -> Difference | None:
    """A framework keeps a loss of its own for the log, which may be off while the training is right."""
    sides = [opened(run.trace).engines[0].tables for run in (old, new) if run.trace]
    if not (count := min(min(len(tables.get("logged", ())), len(tables["loss"])) for tables in sides)):
        return None
    if not (has_size := np.abs(sides[0]["loss"][:count]) > ZERO_LOSS).any():
        return None
    with np.errstate(all="ignore"):
        was, now = (tables["logged"][:count][has_size] / tables["loss"][:count][has_size] for tables in sides)
        factor = float(np.median(now / was))
    if not abs(factor - 1) > LOGGED_TOLERANCE:
        return None
    text = (
        f"Trainer logs {sides[1]['logged'][0]:.4g} for step 1 against OLD's {sides[0]['logged'][0]:.4g}, "
        f"which is {percent(factor)} of it at each step"
    )
    return Difference("loss", "", Position(1, Link.LOSS), text, abs(factor - 1), LOGGED_TOLERANCE, factor)


def other_settings(old: Result, new: Result) -> dict[str, tuple[str, str]]:
    """The engine's settings that both releases have, and whose values differ."""
    was, now = old.conditions_of("setting"), new.conditions_of("setting")
    return {name: (was[name], now[name]) for name in was if was[name] != now.get(name, was[name])}
