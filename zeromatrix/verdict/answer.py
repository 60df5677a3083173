"""All that `upgrade` and `compare` have found, for the terminal, the Markdown, the page and the JSON to show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from zeromatrix.faults.matching import FaultChange
from zeromatrix.verdict.verdict import Verdict


class Change(NamedTuple):
    """A version is empty where that side lacks the package."""

    name: str
    old: str
    new: str


def changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[Change]:
    names = sorted(name for name in {*old, *new} if old.get(name) != new.get(name))
    return [Change(name, old.get(name, ""), new.get(name, "")) for name in names]


@dataclass(frozen=True)
class Culprit:
    package: str
    # Empty for a state in which the package is not installed.
    last_good: str
    first_bad: str
    symptom: str
    # Releases between the two that could not be judged.
    suspects: Sequence[str] = ()
    together_with: Sequence[str] = ()
    # False where the others could not be tried without it.
    proven: bool = True


@dataclass
class SearchResult:
    culprits: list[Culprit] = field(default_factory=list)
    # The version of each package that differs, and the whole requirements file.
    newest_go: dict[str, str] | None = None
    requirements: str = ""
    # Why something has no answer.
    notes: list[str] = field(default_factory=list)
    # `stored` is for a command that only judges stored rows, and never searches.
    state: Literal["stored", "off", "running", "done"] = "stored"


@dataclass(frozen=True)
class Answer:
    old: str
    new: str
    verdict: Verdict
    packages: Sequence[Change]
    search: SearchResult = field(default_factory=SearchResult)
    # From the catalogue. They explain the verdict, and never decide it.
    known_faults: Sequence[FaultChange] = ()
    # What differs between the two commands, and between the files that they read.
    arguments: Sequence[str] = ()
    files: Sequence[str] = ()
