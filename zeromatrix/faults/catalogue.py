"""The known faults, as the files in data/ list them."""

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import yaml
from packaging.version import Version
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from zeromatrix.model.features import checked_features
from zeromatrix.protocol.features import features_in

DATA = Path(__file__).with_name("data")
SUITE_FILE, REPORTED_FILE = "suite.yaml", "reported.yaml"
DEEPSPEED = "deepspeed"
ZERO_STAGES = frozenset(range(4))
Applies = Literal["yes", "maybe"]
Features = Annotated[str, AfterValidator(checked_features)]
M = TypeVar("M", bound=BaseModel)


class Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    cause: str
    effect: str
    # It raises, where the others give a wrong result in silence.
    crash: bool = False
    several_ranks: bool = False
    # A config that sets this key is spared.
    unless_set: str = ""


class SuiteEntry(Entry):
    cause: Features
    # It may spare an accelerator, where the faults that it hid from the suite would then show.
    on_cpu: bool = False
    # For each span of releases, the stages at which the case fails.
    seen: dict[str, list[int]] = {}


class SuiteFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    torch: str
    # Those on which the whole suite looked for causes, and with which dtypes.
    searched: dict[str, str]
    # Each of the cases was tried on each of the releases.
    releases: list[str]
    cases: list[Features]
    faults: list[SuiteEntry]


class ReportedEntry(Entry):
    package: str
    features: Features | None = None
    provided: str = Field("", alias="if")
    # A framework's fault that torch's own engines don't have.
    with_deepspeed: bool = False
    seen: list[str] = Field(min_length=1)
    not_seen: list[str] = []
    found_by: str


class ReportedFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    faults: list[ReportedEntry]


@dataclass(frozen=True, eq=False)
class Fault:
    entry: SuiteEntry | ReportedEntry
    package: str
    # Without the stage.
    features: Mapping[str, str]
    # A further condition, which no config shows.
    provided: str
    # For each release that was tried, oldest first, the stages at which it has the fault.
    stages: Mapping[Version, frozenset[int]]
    # The releases and stages at which a crash on the CPU ended its case first.
    untried: frozenset[tuple[Version, int]] = frozenset()

    @property
    def releases(self) -> list[Version]:
        return [release for release in self.stages if any(self.on(release, stage) == "yes" for stage in ZERO_STAGES)]

    @property
    def needs_deepspeed(self) -> bool:
        return self.package == DEEPSPEED or (isinstance(self.entry, ReportedEntry) and self.entry.with_deepspeed)

    @property
    def is_on_cpu(self) -> bool:
        return isinstance(self.entry, SuiteEntry) and self.entry.on_cpu

    def on(self, version: Version, stage: int) -> Applies | None:
        """A release that wasn't tried is judged by the tried ones on either side of it."""
        around = self._around(version, stage)
        has = [release is not None and stage in self.stages[release] for release in around]
        if all(has):
            return "yes"
        return "maybe" if any(has) else None

    def _around(self, version: Version, stage: int) -> tuple[Version | None, Version | None]:
        if version in self.stages and (version, stage) not in self.untried:
            return version, version
        tried = [release for release in self.stages if (release, stage) not in self.untried]
        # A build from source bears the number of the release that comes after it, so X+hash may be older than X.
        public = Version(version.public)
        return (
            max((release for release in tried if release < public), default=None),
            min((release for release in tried if release >= public), default=None),
        )


@dataclass(frozen=True)
class Catalogue:
    suite: SuiteFile
    faults: Sequence[Fault]

    @property
    def packages(self) -> list[str]:
        return list(dict.fromkeys([DEEPSPEED, *(fault.package for fault in self.faults)]))

    def releases(self, package: str) -> list[Version]:
        """Those on which any fault was tried."""
        return sorted({release for fault in self.faults if fault.package == package for release in fault.stages})

    @functools.cached_property
    def covered(self) -> list[Version]:
        """DeepSpeed's releases on which every case of the suite was tried."""
        return sorted(map(Version, self.suite.releases))

    def may_have(self, fault: Fault, version: Version, stage: int) -> bool:
        """Also where a fault of fewer features fails the same case, as that hides whether this one is there."""
        return any(each.on(version, stage) for each in self._with_smaller[fault])

    @functools.cached_property
    def _with_smaller(self) -> dict[Fault, list[Fault]]:
        cases = [fault for fault in self.faults if isinstance(fault.entry, SuiteEntry) and not fault.is_on_cpu]
        smaller = {
            fault: [each for each in cases if each.features == fault.features or _hides(each, fault)] for fault in cases
        }
        return {fault: smaller.get(fault, [fault]) for fault in self.faults}


def _hides(smaller: Fault, larger: Fault) -> bool:
    return hides(smaller.features, smaller.entry.crash, larger.features, larger.entry.crash)


def hides(smaller: Mapping[str, str], smaller_crashes: bool, larger: Mapping[str, str], larger_crashes: bool) -> bool:
    """Whether one failed case explains another. A wrong result explains no crash."""
    return smaller.items() < larger.items() and (smaller_crashes or not larger_crashes)


def spans(releases: Sequence[Version], chosen: Collection[Version]) -> list[str]:
    runs = [list(run) for inside, run in itertools.groupby(releases, chosen.__contains__) if inside]
    return [str(run[0]) if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs]


def _of_suite(entry: SuiteEntry, releases: Sequence[Version]) -> Fault:
    stages = dict.fromkeys(releases, frozenset[int]())
    for span, failing in entry.seen.items():
        ends = [releases.index(Version(end)) for end in span.split(" to ")]
        stages.update(dict.fromkeys(releases[ends[0] : ends[-1] + 1], frozenset(failing)))
    features = {axis: value for axis, value in features_in(entry.cause).items() if axis != "stage"}
    condition = "your device does as the CPU, on which this was seen" if entry.on_cpu else ""
    return Fault(entry, DEEPSPEED, features, condition, stages)


def _with_untried(fault: Fault, others: Sequence[Fault]) -> Fault:
    in_the_way = [each for each in others if each.is_on_cpu and each.features.items() <= fault.features.items()]
    blocked = {(release, stage) for each in in_the_way for release, own in each.stages.items() for stage in own}
    return replace(fault, untried=frozenset(each for each in blocked if each[1] not in fault.stages[each[0]]))


def _reported(entry: ReportedEntry) -> Fault:
    features = features_in(entry.features or "")
    failing = frozenset([int(features.pop("stage"))]) if "stage" in features else ZERO_STAGES
    stages = {Version(each): failing if each in entry.seen else frozenset() for each in (*entry.seen, *entry.not_seen)}
    return Fault(entry, entry.package, features, entry.provided, dict(sorted(stages.items())))


def _read(model: type[M], path: Path) -> M:
    # This loader leaves every value as text, so a release such as 4.50 stays what it is.
    return model.model_validate(yaml.load(path.read_text("utf-8"), getattr(yaml, "CBaseLoader", yaml.BaseLoader)))


def read(folder: Path) -> Catalogue:
    suite, reported = _read(SuiteFile, folder / SUITE_FILE), _read(ReportedFile, folder / REPORTED_FILE)
    releases = sorted(map(Version, suite.releases))
    cases = [_of_suite(each, releases) for each in suite.faults]
    return Catalogue(suite, [*(_with_untried(each, cases) for each in cases), *map(_reported, reported.faults)])


@functools.cache
def shipped() -> Catalogue:
    return read(DATA)
