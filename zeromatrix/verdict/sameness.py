"""The rules on whether NEW is the same training as OLD: a comparison, put into findings."""

from collections.abc import Iterator
from dataclasses import replace

from zeromatrix.base.text import some
from zeromatrix.comparison.compare import Comparison, compare
from zeromatrix.comparison.excuses import Excuses, verified_fixes
from zeromatrix.comparison.statements import Difference
from zeromatrix.model.differences import COMPUTED_KINDS
from zeromatrix.model.records import Result
from zeromatrix.verdict import axes
from zeromatrix.verdict.facts import Finding, Level, Pair, Unchecked

# The first word of the symptom of a difference.
DIFFERS = "differs"
SETTINGS_SHOWN = 12


def excuses_of(pair: Pair, old: Result, new: Result) -> Excuses:
    return Excuses.of(pair.gates.allow, pair.gates.trajectory, [*verified_fixes(old, new), *axes.fixes(pair)])


def comparison_of(pair: Pair, old: Result, new: Result) -> Comparison:
    return compare(old, new, excuses_of(pair, old, new), pair.witnesses)


def findings(pair: Pair, old: Result, new: Result, found: Comparison) -> Iterator[Finding | Unchecked]:
    key = pair.key

    def of(level: Level, difference: Difference, lead: str = "") -> Finding:
        symptom = symptom_of(difference) if level == "no-go" else ()
        text = f"{lead}{difference.kind} differs: {difference.text}"
        return Finding(level, key, text, symptom, factor=difference.factor, difference=difference)

    for each in found.differences:
        which = axes.which_is_correct(pair) if each is found.differences[0] else ""
        yield of("no-go", replace(each, text=f"{each.text}. {which}") if which else each)
    yield from (Finding("could-not-tell", key, f"the two can't be compared: {each}") for each in found.doubts)
    for each, checks in found.fixed:
        yield of("gain", each, f"as OLD fails {' and '.join(checks)} and NEW doesn't, ")
    yield from (of("change", each, "allowed: ") for each in found.allowed)
    yield from (Finding("change", key, each.text, factor=each.factor) for each in found.remarks)
    if changed := [f"{name} from {was} to {now}" for name, (was, now) in other_settings(old, new).items()]:
        yield Finding("change", key, f"the engine's settings changed: {some(changed, SETTINGS_SHOWN)}")
    yield from (Unchecked(key, each.what, each.reason) for each in found.not_compared)


def symptom_of(difference: Difference) -> tuple[str, ...]:
    """Which computed kind shows first, and in which tensor, may change from release to release with one fault."""
    if difference.kind in COMPUTED_KINDS:
        return DIFFERS, "computed"
    return DIFFERS, difference.kind, difference.name if difference.kind == "settings" else ""


def other_settings(old: Result, new: Result) -> dict[str, tuple[str, str]]:
    """The engine's settings that both releases have, and whose values differ."""
    was, now = old.conditions_of("setting"), new.conditions_of("setting")
    return {name: (was[name], now[name]) for name in was if was[name] != now.get(name, was[name])}
