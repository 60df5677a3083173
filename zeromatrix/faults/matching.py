"""The faults that a training meets on a side's releases, and the releases that spare it them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from packaging.version import Version

from zeromatrix.base.errors import Exit
from zeromatrix.faults.catalogue import DEEPSPEED, Applies, Catalogue, Fault
from zeromatrix.faults.training import FaultCondition, TrainingTraits
from zeromatrix.faults.versions import Held


@dataclass(frozen=True)
class Hit:
    fault: Fault
    # The training's own stages at which the side may have it.
    stages: frozenset[int]
    conditions: Sequence[FaultCondition]
    # Whether the side's release is known to have it.
    is_seen: bool
    # The first later release that is known to be without it.
    fixed_in: Version | None

    @property
    def applies(self) -> Applies:
        return "maybe" if self.depends_on else "yes"

    @property
    def settings(self) -> list[str]:
        return [each.text for each in self.conditions if each.is_shown and each.text]

    @property
    def depends_on(self) -> list[str]:
        unknown = [each.text for each in self.conditions if not each.is_shown]
        return unknown if self.is_seen else [*unknown, "your release has it too"]


class Way(NamedTuple):
    """A release of DeepSpeed without the faults that apply, and those that it may bring instead."""

    release: Version
    brings: Sequence[Hit]


@dataclass(frozen=True)
class FaultReport:
    catalogue: Catalogue
    held: Mapping[str, Held]
    training: TrainingTraits
    # Those that apply come first, and wrong results before crashes.
    hits: Sequence[Hit]

    @property
    def certain(self) -> list[Hit]:
        return [hit for hit in self.hits if hit.applies == "yes"]

    @property
    def is_covered(self) -> bool:
        return DEEPSPEED in self.held and self.held[DEEPSPEED].version in self.catalogue.covered

    @property
    def exit_code(self) -> Exit:
        if self.certain:
            return Exit.FAILED
        return Exit.PASSED if self.is_covered else Exit.UNKNOWN

    def ways_out(self) -> list[Way]:
        """The nearest release without the faults that apply. If it may bring others, also the nearest that doesn't."""
        certain = [hit for hit in self.certain if hit.fault.package == DEEPSPEED]
        if not certain:
            return []
        own, ways = max(self.held[DEEPSPEED].likely), []
        known = {hit.fault for hit in self.hits if hit.is_seen}
        later = [each for each in self.catalogue.covered if each > own]
        for release in (*later, *(each for each in reversed(self.catalogue.covered) if each < own)):
            there = report(self.catalogue, {DEEPSPEED: Held(str(release), [release], [release], True)}, self.training)
            if not there.certain and not any(_may_have(self.catalogue, hit, release) for hit in certain):
                ways.append(Way(release, [hit for hit in there.hits if hit.is_seen and hit.fault not in known]))
        # Going back is worth naming only where no later release will do.
        safe = [way for way in ways if not way.brings and (way.release > own) == (ways[0].release > own)]
        return ways[:1] + [way for way in safe[:1] if way != ways[0]]


class FaultChange(NamedTuple):
    """A known fault that only one side of an upgrade has."""

    change: Literal["fixes", "brings"]
    hit: Hit


def report(catalogue: Catalogue, held: Mapping[str, Held], training: TrainingTraits) -> FaultReport:
    found = (_hit(catalogue, each, held[each.package], training) for each in catalogue.faults if each.package in held)
    hits = sorted(filter(None, found), key=lambda hit: (hit.applies != "yes", not hit.is_seen, hit.fault.entry.crash))
    return FaultReport(catalogue, held, training, hits)


def changes(old: FaultReport, new: FaultReport) -> Iterator[FaultChange]:
    """A fault counts only if it was seen on one side, and the other is known to be without it."""
    for hit in new.hits:
        if hit.is_seen and _is_spared(old, hit):
            yield FaultChange("brings", hit)
    for hit in old.hits:
        if hit.is_seen and _is_spared(new, hit):
            yield FaultChange("fixes", hit)


def _is_spared(side: FaultReport, hit: Hit) -> bool:
    held = side.held.get(hit.fault.package)
    return held is not None and not any(_may_have(side.catalogue, hit, version) for version in held.possible)


def _may_have(catalogue: Catalogue, hit: Hit, version: Version) -> bool:
    return any(catalogue.may_have(hit.fault, version, stage) for stage in hit.stages)


def conditions(fault: Fault, training: TrainingTraits, stages: frozenset[int]) -> Iterator[FaultCondition | None]:
    """All that the fault takes but the stage."""
    yield from (training.has(axis, value, stages) for axis, value in fault.features.items())
    if fault.entry.unless_set:
        yield training.lacks(fault.entry.unless_set)
    if fault.entry.several_ranks:
        yield training.on_several_ranks()
    if fault.provided:
        yield FaultCondition(fault.provided)


def _hit(catalogue: Catalogue, fault: Fault, held: Held, training: TrainingTraits) -> Hit | None:
    having = {stage: [each for each in held.possible if fault.on(each, stage)] for stage in training.stages}
    stages = frozenset(stage for stage, versions in having.items() if versions)
    if not stages or (fault.needs_deepspeed and not training.uses_deepspeed):
        return None
    needs = [training.at_stages(stages), *conditions(fault, training, stages)]
    if None in needs:
        return None
    is_seen = bool(held.likely) and any(all(fault.on(each, at) == "yes" for each in held.likely) for at in stages)
    last = Version(max(version for versions in having.values() for version in versions).public)
    later = (each for each in fault.stages if each >= last)
    fixed_in = next((each for each in later if not any(catalogue.may_have(fault, each, at) for at in stages)), None)
    return Hit(fault, stages, list(filter(None, needs)), is_seen, fixed_in)
