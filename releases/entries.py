"""Turns what the cases gave on some releases into the catalogue's entries, and keeps the words that those have."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import yaml
from packaging.version import Version

from zeromatrix.faults.catalogue import Catalogue, SuiteEntry, SuiteFile, hides, spans
from zeromatrix.model.records import Item
from zeromatrix.protocol.features import features_in, spelled

HEADER = """\
# The faults that the features suite finds in DeepSpeed. `nox -s releases` measures `seen` and writes this file.
# It keeps `effect`, `several_ranks`, `on_cpu` and `unless_set`, which are yours to write; see docs/releases.md.
"""
UNWORDED = "UNWORDED: "


class Kind(NamedTuple):
    """Features that fail together, at whatever stage. A crash is another fault than a wrong result."""

    features: str
    crash: bool

    @classmethod
    def of(cls, name: str, crash: bool) -> "Kind":
        return cls(spelled({axis: value for axis, value in features_in(name).items() if axis != "stage"}), crash)


def is_crash(item: Item) -> bool:
    return bool(re.match(r"(rank \d+: )?([A-Z]\w+: |crashed|timed out|exited)", item.error))


def smallest(items: Iterable[Item]) -> list[Item]:
    """Of one release's cases, those that fail and that no smaller one explains."""
    failed = [(item, (features_in(item.name), is_crash(item))) for item in items if item.status == "failed"]
    # Where a stage's plain case fails, the others are those of one rank, which it says nothing of.
    smaller = [other for _, other in failed if len(other[0]) > 1]
    return [item for item, own in failed if not any(hides(*other, *own) for other in smaller)]


def blocked(items: Iterable[Item]) -> set[str]:
    """The cases that only fail as the plain case of their stage does."""
    failed = [item for item in items if item.status == "failed"]
    plain = {(item.name, _symptom(item)) for item in failed if len(features_in(item.name)) == 1}
    return {item.name for item in failed if " " in item.name and (item.name.split()[0], _symptom(item)) in plain}


def _symptom(item: Item) -> str:
    return re.sub(r"rank \d+: |\d+", "", item.error)


def updated(known: Catalogue, cases: Iterable[str], measured: Mapping[str, Sequence[Item]]) -> SuiteFile:
    """`measured` has every case for each of its releases, and replaces what is known of those."""
    entries = {Kind.of(each.cause, each.crash): each for each in known.suite.faults}
    stages: dict[Kind, dict[Version, set[int]]] = defaultdict(lambda: defaultdict(set))
    for fault in (each for each in known.faults if isinstance(each.entry, SuiteEntry)):
        for release in (each for each in fault.stages if fault.stages[each] and str(each) not in measured):
            stages[Kind.of(fault.entry.cause, fault.entry.crash)][release] |= fault.stages[release]
    for name, items in measured.items():
        for item in smallest(items):
            kind = Kind.of(item.name, is_crash(item))
            stages[kind][Version(name)].add(int(features_in(item.name)["stage"]))
            entries.setdefault(kind, SuiteEntry(cause=item.name, effect=UNWORDED + item.error, crash=kind.crash))
    releases = sorted({*known.covered, *map(Version, measured)})
    kinds = sorted(stages, key=lambda kind: (kind.crash, len(kind.features.split()), kind.features))
    faults = [_entry(entries[kind], kind, stages[kind], releases) for kind in kinds]
    changes = {"releases": list(map(str, releases)), "cases": sorted(cases), "faults": faults}
    return known.suite.model_copy(update=changes)


def _entry(
    worded: SuiteEntry, kind: Kind, stages: Mapping[Version, set[int]], releases: Sequence[Version]
) -> SuiteEntry:
    alike = {tuple(sorted(own)): [each for each in stages if stages[each] == own] for own in stages.values()}
    seen = [(span, list(own)) for own, chosen in alike.items() for span in spans(releases, chosen)]
    every = set[int]().union(*stages.values())
    cause = f"stage={min(every)} {kind.features}".strip() if len(every) == 1 or not kind.features else kind.features
    in_order = sorted(seen, key=lambda each: Version(each[0].split()[0]))
    return worded.model_copy(update={"cause": cause, "seen": {span: list(own) for span, own in in_order}})


def as_yaml(suite: SuiteFile) -> str:
    document = suite.model_dump(exclude_defaults=True)
    parts = [
        yaml.safe_dump({key: value}, sort_keys=False, width=110, default_flow_style=False if key == "cases" else None)
        for key, value in document.items()
        if key != "torch"
    ]
    return "".join([HEADER, f"torch: {suite.torch}\n", *parts])
