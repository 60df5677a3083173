"""Which releases of a package a list of requirements stands for, found without asking any index."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.markers import Marker
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from zeromatrix.faults.catalogue import DEEPSPEED, Catalogue
from zeromatrix.matrix.packages import Steps
from zeromatrix.matrix.requirements import Requirement

# The same code under another name.
ALIASES = {"pytorch-lightning": "lightning"}


@dataclass(frozen=True)
class Held:
    """What a side holds of one package."""

    # As the user wrote it.
    label: str
    # Each release that it may be.
    possible: Sequence[Version]
    # Those that an install would give; a fault is certain only if all of them have it.
    likely: Sequence[Version] = ()
    is_pinned: bool = False

    @property
    def version(self) -> Version | None:
        return self.likely[0] if self.is_pinned else None


def installed(catalogue: Catalogue, versions: dict[str, str]) -> dict[str, Held]:
    named = {ALIASES.get(name, name): version for name, version in versions.items()}
    return {name: _pinned(catalogue, name, named[name]) for name in catalogue.packages if name in named}


def required(catalogue: Catalogue, steps: Steps, root: Path) -> dict[str, Held]:
    """The last step that names a package decides. A constraint counts too, as another package may bring it in."""
    last: dict[str, list[Requirement]] = {}
    constraints: dict[str, list[Requirement]] = defaultdict(list)
    overrides: dict[str, list[Requirement]] = defaultdict(list)
    for step in steps:
        own: dict[str, list[Requirement]] = defaultdict(list)
        for package in (each for each in step if _may_apply(each.requirement)):
            name = package.requirement.package(root)
            kind = constraints if package.constraint else own
            if package.override:
                kind = overrides
            kind[ALIASES.get(name, name)].append(package.requirement)
        last |= own
    wanted = {name: overrides[name] or [*last.get(name, ()), *constraints[name]] for name in catalogue.packages}
    return {name: _either(catalogue, name, listed) for name, listed in wanted.items() if listed}


def _may_apply(requirement: Requirement) -> bool:
    """The Python that will train is not known, so only a marker of the platform rules a line out."""
    marker = requirement.marker
    return not marker or "python" in marker or "extra" in marker or Marker(marker).evaluate()


def _either(catalogue: Catalogue, name: str, listed: Sequence[Requirement]) -> Held:
    """Lines with different markers are alternatives."""
    markers = list(dict.fromkeys(each.marker for each in listed if each.marker)) or [""]
    choices = [_all_of(catalogue, name, [each for each in listed if each.marker in ("", own)]) for own in markers]
    if len({each.label for each in choices}) == 1:
        return choices[0]
    likely = [version for each in choices for version in each.likely] if all(each.likely for each in choices) else []
    possible = sorted({version for each in choices for version in each.possible})
    return Held(" or ".join(each.label for each in choices), possible, likely)


def _all_of(catalogue: Catalogue, name: str, listed: Sequence[Requirement]) -> Held:
    if located := next((each for each in listed if each.location and not each.pin), None):
        return Held(f"from {located.location}", catalogue.releases(name))
    if pins := list(dict.fromkeys(each.pin for each in listed if each.pin)):
        held = [_pinned(catalogue, name, pin) for pin in pins]
        if len({each.version for each in held}) == 1:
            return held[0]
        return Held(" and ".join(pins), [version for each in held for version in each.possible])
    specifier = SpecifierSet(",".join(each.specifier for each in listed))
    known = catalogue.releases(name)
    bounds = [Version(part.version.removesuffix(".*")) for part in specifier]
    allowed = sorted(specifier.filter({*known, *bounds}, prereleases=True))
    # Only of DeepSpeed does the catalogue know every release, and so which one an install would take.
    newest = [each for each in allowed if name == DEEPSPEED and each in known][-1:]
    return Held(str(specifier) or "of any release", allowed or bounds, newest)


def _pinned(catalogue: Catalogue, name: str, text: str) -> Held:
    try:
        version = Version(text)
    except (InvalidVersion, TypeError):
        return Held(str(text), catalogue.releases(name))
    return Held(text, [version], [version], is_pinned=True)
