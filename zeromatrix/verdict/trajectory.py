"""The rules on two trajectories, and on the settings that may explain them."""

from collections.abc import Iterator

from zeromatrix.base.text import some
from zeromatrix.kinds.conditions import REPLACED
from zeromatrix.model.records import Result
from zeromatrix.protocol.checks import CHECKS
from zeromatrix.verdict import parting
from zeromatrix.verdict.facts import Finding, Pair, Unchecked
from zeromatrix.verdict.parting import Obstacle, Point, Series

PARTS_FROM_OLD = ("trajectory",)
GATE_OFF = "or set `gates: {trajectory: off}` in matrix.yaml"
SETTINGS_SHOWN = 12


def findings(pair: Pair, old: Result, new: Result) -> Iterator[Finding | Unchecked]:
    key, limit = pair.key, pair.gates.trajectory
    if changed := [f"{name} from {was} to {now}" for name, (was, now) in other_settings(old, new).items()]:
        yield Finding("change", key, f"the engine's settings went: {some(changed, SETTINGS_SHOWN)}")
    if pair.in_upgrade and (replaced := new.conditions_of("handover").get(REPLACED)):
        yield Finding("change", key, f"NEW would start from other weights in {replaced}, so it was given OLD's")
    if limit == "off":
        yield Unchecked(key, "trajectory", "gates.trajectory is off")
        return
    parted = parting.partings(old, new, limit)
    if parted and (mended := _mended(old, new)):
        yield Finding("gain", key, f"the trajectories part, as OLD fails {mended} and NEW doesn't: {_how(parted)}")
    elif obstacle := _obstacle(pair, old, new, parted, limit):
        text = f"the trajectories can't be compared: {obstacle.why}; {obstacle.mend}, {GATE_OFF}"
        yield Finding("could-not-tell", key, text) if pair.in_upgrade else Unchecked(key, "trajectory", obstacle.why)
    elif parted:
        text = f"the trajectories part by more than {limit:g}: {_how(parted)}"
        yield Finding("no-go", key, text, PARTS_FROM_OLD, factor=parted[0][0].factor)
    else:
        yield from _steady(pair, parting.series(old, new))
    if len(old.steps) != len(new.steps):
        yield Finding("change", key, f"it took {len(new.steps)} optimizer steps, where OLD took {len(old.steps)}")


def other_settings(old: Result, new: Result) -> dict[str, tuple[str, str]]:
    """The engine's settings that both releases have, and whose values differ."""
    was, now = old.conditions_of("setting"), new.conditions_of("setting")
    return {name: (was[name], now[name]) for name in was if was[name] != now.get(name, was[name])}


def _mended(old: Result, new: Result) -> str:
    """The checks of the training itself that OLD fails, if NEW passes them and fails none."""
    wrong = [
        {each.name for each in side.checks if each.status in ("failed", "xfailed") and each.phase == "numerics"}
        for side in (old, new)
    ]
    passed = {each.name for each in new.checks if each.status == "passed"}
    return "" if wrong[1] - wrong[0] else ", ".join(name for name in CHECKS if name in wrong[0] & passed)


def _obstacle(
    pair: Pair, old: Result, new: Result, parted: list[tuple[Series, Point]], limit: float
) -> Obstacle | None:
    again = pair.old_again
    if again and not again.steps:
        return Obstacle(f"OLD's second run didn't train ({again.row.error})", "run the command again")
    unrepeated = {each.name: point for each, point in parting.partings(old, again, limit)} if again else {}
    # A schedule depends neither on the data nor on the weights.
    if parted and parted[0][0].name == "lr" and "lr" not in unrepeated:
        return None
    if found := parting.obstacle(old, new):
        return found
    for name, point in unrepeated.items():
        return Obstacle(
            f"OLD parts from itself: at step {point.step} {name} was {point.old:.3g}, and then {point.new:.3g}",
            "seed every generator that the script uses, or run fewer steps",
        )
    if not parting.data_were_seen(old, new) and any((each.name, point.step) == ("loss", 1) for each, point in parted):
        return Obstacle(
            "the first losses differ, and the data were not seen", "call the engine itself, uncompiled from outside"
        )
    return None


def _how(parted: list[tuple[Series, Point]]) -> str:
    (lead, point), others = parted[0], [each.name for each, _ in parted[1:]]
    steady = f", a steady factor of {lead.factor:g}" if lead.factor else ""
    more = f"; so do{'es' * (len(others) == 1)} {', '.join(others)}" if others else ""
    return f"{lead.name} differs at step {point.step}, {point.new:.3g} against {point.old:.3g}{steady}{more}"


def _steady(pair: Pair, every: list[Series]) -> Iterator[Finding]:
    """One finding for the series that share a factor."""
    shared: dict[float, list[str]] = {}
    for each in every:
        if factor := each.factor:
            near = next((other for other in shared if abs(other / factor - 1) < 0.015), factor)
            shared.setdefault(near, []).append(each.name)
    for factor, names in shared.items():
        text = f"a steady factor of {factor:g} in {' and '.join(names)}, which is within the gate"
        yield Finding("change", pair.key, text, factor=factor)
