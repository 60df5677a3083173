"""Known faults in sentences, for `faults`, `doctor` and `upgrade`."""

from collections.abc import Iterator, Sequence
from typing import Any

from packaging.version import Version

from zeromatrix.base.text import counted
from zeromatrix.faults.catalogue import DEEPSPEED, Fault, SuiteEntry, spans
from zeromatrix.faults.matching import FaultChange, FaultReport, Hit

TITLES = {DEEPSPEED: "DeepSpeed", "lightning": "Lightning"}
# Nearly every stack that has a framework's fault has one of these.
FRAMEWORKS = ("transformers", "accelerate")
KNOWN = "known fault"
RISKS_SHOWN = 2


def title(package: str) -> str:
    return TITLES.get(package, package)


def side(report: FaultReport) -> str:
    return ", ".join(f"{title(name)} {held.label}" for name, held in report.held.items())


def tally(report: FaultReport) -> str:
    certain, possible = len(report.certain), len(report.hits) - len(report.certain)
    if certain:
        more = f", and {possible} more may" if possible else ""
        return f"{counted(certain, KNOWN)} {'applies' if certain == 1 else 'apply'}{more}"
    if not report.is_covered:
        return f"could not tell; {counted(possible, KNOWN)} may apply" if possible else "could not tell"
    return f"{counted(possible, KNOWN)} may apply, and none is certain" if possible else "no known fault applies"


def where(fault: Fault) -> str:
    """Only the suite's faults were tried on every release in between."""
    if isinstance(fault.entry, SuiteEntry):
        return f"In {title(fault.package)} {', '.join(spans(list(fault.stages), fault.releases))}"
    return f"Seen in {title(fault.package)} {', '.join(map(str, fault.releases))}"


def releases(hit: Hit) -> str:
    if hit.fixed_in is None:
        return f"{where(hit.fault)}; no later release is known to fix it."
    return f"{where(hit.fault)}; {'fixed in' if isinstance(hit.fault.entry, SuiteEntry) else 'gone in'} {hit.fixed_in}."


def condition(hit: Hit) -> str:
    return f"if {', and '.join(hit.depends_on)}"


def advice(report: FaultReport) -> list[str]:
    own = [hit for hit in report.certain if hit.fault.package == DEEPSPEED]
    them, lines = "it" if len(own) == 1 else "them", []
    for number, way in enumerate(report.ways_out()):
        if number:
            lines.append(f"{way.release} is the nearest that brings no other known fault for this config.")
            continue
        brings = f", but it may bring {counted(len(way.brings), 'other')}" if way.brings else ""
        earlier = way.release < max(report.held[DEEPSPEED].likely)
        lead = f"No later release is without {them}. " if earlier else ""
        lines.append(f"{lead}DeepSpeed {way.release} is the nearest release without {them}{brings}.")
    if own and not lines:
        lines.append(f"No release in the catalogue is without {them}, so change one of those settings.")
    return lines


def doubt(report: FaultReport) -> str:
    """Why the catalogue can't speak for this side's DeepSpeed, if it can't."""
    covered, held = report.catalogue.covered, report.held.get(DEEPSPEED)
    if report.is_covered:
        return ""
    if held is None:
        return "It names no release of DeepSpeed. Name the environment that you train in, or a lock file."
    if held.version is None:
        newest = " and ".join(map(str, held.likely))
        judged = f"A fault is `yes` only if it is in {newest}, the newest known one that fits. " if newest else ""
        return f"DeepSpeed {held.label} is no single release. {judged}Name the environment, or pin a release."
    public = Version(held.version.public)
    if not covered[0] <= public <= covered[-1]:
        nearest = min(max(public, covered[0]), covered[-1])
        return (
            f"DeepSpeed {held.label} is not in the catalogue, which has {covered[0]} to {covered[-1]}. "
            f"The faults of {nearest} are given as `maybe`, and it may have others."
        )
    what = "a fork or a build from source" if held.version.local else "not in the catalogue"
    return f"DeepSpeed {held.label} is {what}. It is judged by the releases on either side, and may differ from both."


def limits(report: FaultReport) -> Iterator[str]:
    if report.training.config is None:
        yield "Name your DeepSpeed config after SIDE, to see which of these apply to it."
    if unnamed := [name for name in FRAMEWORKS if name not in report.held]:
        yield f"Faults of {' and '.join(unnamed)} are left out, as no release is named."
    yield "The catalogue has only faults that were found on a CPU. `zeromatrix parity` tests your own training."


def hit_json(hit: Hit) -> dict[str, Any]:
    return {
        "cause": hit.fault.entry.cause,
        "applies": hit.applies,
        "effect": hit.fault.entry.effect,
        "releases": list(map(str, hit.fault.releases)),
        "fixed_in": hit.fixed_in and str(hit.fixed_in),
        "package": hit.fault.package,
        "crash": hit.fault.entry.crash,
        "settings": hit.settings,
        "depends_on": hit.depends_on,
    }


def report_json(report: FaultReport) -> dict[str, Any]:
    ways = report.ways_out()
    return {
        "packages": {name: held.label for name, held in report.held.items()},
        "in_catalogue": report.is_covered,
        "faults": list(map(hit_json, report.hits)),
        "nearest_release": str(ways[0].release) if ways else None,
        "notes": list(filter(None, [*advice(report), doubt(report), *limits(report)])),
    }


def change_json(change: FaultChange) -> dict[str, Any]:
    return {"change": change.change, **hit_json(change.hit)}


def change_lines(changes: Sequence[FaultChange]) -> list[str]:
    """For the first screen of an upgrade: what is certain, a few that NEW may bring, and a count of the rest."""
    certain = [each for each in changes if each.hit.applies == "yes"]
    risks = [each for each in changes if each.change == "brings" and each not in certain]
    lines = [
        f"NEW {change} one in {title(hit.fault.package)} ({', '.join(hit.settings)}): {hit.fault.entry.effect}"
        for change, hit in certain
    ]
    lines += [
        f"NEW brings one in {title(hit.fault.package)}, {condition(hit)}: {hit.fault.entry.effect}"
        for _, hit in risks[:RISKS_SHOWN]
    ]
    rest = {"brings": len(risks[RISKS_SHOWN:]), "fixes": len(changes) - len(certain) - len(risks)}
    if said := " and ".join(f"{change} {count}" for change, count in rest.items() if count):
        lead = "NEW also" if lines else "NEW"
        lines.append(f"{lead} {said} that your script may meet; `zeromatrix faults` lists them.")
    return lines
