"""docs/releases.md."""

import itertools
import re
import textwrap
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from releases.measure import TORCH, Sighting
from zeromatrix.base.text import markdown
from zeromatrix.model.features import features_in, holds, spelled

INTRO = """\
# DeepSpeed's releases and their faults

These are the faults that the [features suite](features.md) finds in DeepSpeed {oldest} to {newest}, on torch
{torch} and on CPU. No other device has run. `nox -s releases` writes this page.

The causes are those of `releases/causes.txt`, which the suite found on some of the releases. Each was tried on the
releases of the last table, {scripts}.
It is not shrunk again there, so on some releases fewer of its features may be enough. A release may also have others:
`nox -s releases -- --search VERSION` searches it and adds them. Compiled cases and C++ optimizers are left out,
and so is fp16, which DeepSpeed refuses on many CPUs.
"""


@dataclass(frozen=True)
class Fault:
    """Features that fail together, at whatever stage."""

    features: str
    # For each release that has it, the stages at which it does.
    stages: dict[str, list[str]]
    # On the newest such release.
    example: Sighting

    @property
    def is_silent(self) -> bool:
        return not re.match(r"(rank \d+: )?([A-Z]\w+: |crashed|timed out|exited)", self.example.item.error)


def faults(sightings: Sequence[Sighting]) -> list[Fault]:
    """`sightings` are in the order of the releases. A case counts only where no smaller one fails too."""
    failed: dict[str, list[Sighting]] = defaultdict(list)
    for sighting in sightings:
        if sighting.item.status == "failed":
            failed[sighting.release].append(sighting)
    stages: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    examples = {}
    for release, found in failed.items():
        for sighting in found:
            name = sighting.item.name
            if not any(other.item.name != name and holds(name, other.item.name) for other in found):
                features = features_in(name)
                stage = features.pop("stage")
                stages[spelled(features)][release].add(stage)
                examples[spelled(features)] = sighting
    return [
        Fault(features, {release: sorted(found) for release, found in stages[features].items()}, examples[features])
        for features in sorted(stages, key=lambda features: (len(features.split()), features))
    ]


def spans(releases: Sequence[str], chosen: Collection[str]) -> str:
    runs = [list(run) for inside, run in itertools.groupby(releases, chosen.__contains__) if inside]
    return ", ".join(run[0] if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs)


def _where(releases: Sequence[str], fault: Fault) -> str:
    by_stages: dict[str, list[str]] = defaultdict(list)
    for release in (release for release in releases if release in fault.stages):
        by_stages[", ".join(fault.stages[release])].append(release)
    return "; ".join(f"{spans(releases, chosen)} (stage {stages})" for stages, chosen in by_stages.items())


def render(releases: Sequence[str], tried: Sequence[str], found: Sequence[Fault], confirmed: bool) -> str:
    scripts = "and its script was run on the newest one that has it" if confirmed else "but its script was not run"
    intro = INTRO.format(scripts=scripts, oldest=releases[0], newest=releases[-1], torch=TORCH)
    if untried := set(releases) - set(tried):
        intro += f"\n**Not tried, so nothing here speaks for them:** {spans(releases, untried)}."
    lines = ["\n\n".join(textwrap.fill(paragraph, 120) for paragraph in intro.split("\n\n")), ""]
    ordered = sorted(found, key=lambda fault: not fault.is_silent)
    for title, silent in (("Wrong results, with no error", True), ("Crashes", False)):
        lines += [
            f"## {title}",
            "",
            "| | features | releases | what happens on the last of them |",
            "|---|---|---|---|",
        ]
        for number, fault in enumerate(ordered, 1):
            if fault.is_silent == silent:
                ranks = f" on {fault.example.ranks} ranks" if fault.example.ranks > 1 else ""
                what = markdown(textwrap.shorten(fault.example.item.error, 110, placeholder=" ..."))
                lines.append(f"| {number} | `{fault.features}`{ranks} | {_where(releases, fault)} | {what} |")
        lines.append("")
    lines += ["## By release", "", "The numbers are those of the tables above.", ""]
    lines += ["| release | wrong results | crashes |", "|---|---|---|"]

    def numbers(release: str) -> list[str]:
        own = [(number, fault) for number, fault in enumerate(ordered, 1) if release in fault.stages]
        return [
            ", ".join(str(number) for number, fault in own if fault.is_silent == silent) for silent in (True, False)
        ]

    for (wrong, crashes), same in itertools.groupby(reversed(tried), numbers):
        lines.append(f"| {spans(releases, list(same))} | {wrong} | {crashes} |")
    return "\n".join(lines) + "\n"
