"""A stack, with the levels of matrix.yaml above it resolved."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

from zeromatrix.base.errors import UsageError
from zeromatrix.base.files import digest
from zeromatrix.base.git import repository
from zeromatrix.base.secrets import VARIABLE, expand, without_credentials
from zeromatrix.matrix import requirements, schema
from zeromatrix.matrix.load import DEFAULT_STAGES
from zeromatrix.matrix.packages import Package, Steps
from zeromatrix.matrix.requirement_files import Listing, reference
from zeromatrix.matrix.requirements import Requirement
from zeromatrix.model.accelerators import Accelerator
from zeromatrix.model.records import StackId, TrialKind
from zeromatrix.protocol.stages import Stage, is_zero, position


def steps_of(entries: Sequence[schema.Entry], listings: Mapping[str, Listing]) -> Steps:
    """Entries outside any `then` are one step, wherever they stand. Only a lock file comes before it."""
    locked: list[Package] = []
    first: list[Package] = []
    later: list[tuple[Package, ...]] = []
    for entry in entries:
        if isinstance(entry, schema.Then):
            later += steps_of(entry.then, listings)
        elif isinstance(entry, schema.Group):
            first += [Package(requirements.parse(text), entry.index, entry.no_deps) for text in entry.packages]
        elif entry in listings:
            for package in listings[entry].packages:
                (locked if package.locked else first).append(package)
        else:
            first.append(Package(requirements.parse(entry)))
    return tuple(step for step in (tuple(locked), tuple(first), *later) if step)


def file_entries(entries: Sequence[schema.Entry]) -> Iterator[str]:
    """The entries that name a requirements or lock file."""
    for entry in entries:
        if isinstance(entry, schema.Then):
            yield from file_entries(entry.then)
        elif isinstance(entry, str) and reference(entry):
            yield entry


@dataclass(frozen=True)
class Stack:
    accelerator: Accelerator
    name: str
    levels: tuple[schema.StackSection, schema.AcceleratorSection, schema.MatrixFile]
    install_steps: Steps
    trial: TrialKind = ""
    base: "Stack | None" = None
    # Swapped in: these also replace the package of their name in a workload's or suite's `install`.
    swapped_names: frozenset[str] = frozenset()
    # The version that each package keeps, unless a requirement needs another.
    held: Mapping[str, str] = field(default_factory=dict)

    @property
    def inherit(self) -> list[Requirement] | None:
        """What the host must have; None for a stack that has an environment of its own."""
        own = self.levels[0]
        return None if own.inherit is None and not own.environment else list(map(requirements.parse, own.inherit or []))

    def environments_python(self, root: Path) -> Path | None:
        """`environment` names a folder, or its Python. Links stay, as they lead to a Python with other packages."""
        if not (written := self.levels[0].environment):
            return None
        path = Path(os.path.normpath(root / Path(expand(written)).expanduser()))
        if path.is_dir():
            return next(
                (each for each in (path / "bin/python", path / "bin/python3") if each.exists()), path / "bin/python"
            )
        return path if path.exists() or "/" in written else Path(shutil.which(written) or path)

    @property
    def id(self) -> StackId:
        return StackId(self.accelerator.name, self.name)

    @cached_property
    def settings(self) -> schema.Shared:
        return merged(schema.Shared, self.levels)

    @property
    def stages(self) -> list[Stage]:
        named = self.settings.stages
        return sorted(set(DEFAULT_STAGES if named is None else named), key=position)

    @property
    def extra_stages(self) -> list[Stage]:
        return sorted(set(self.settings.extra_stages or ()) - set(self.stages), key=position)

    @property
    def uses_deepspeed(self) -> bool:
        """Whether it runs DeepSpeed, in a cell or in a suite that matrix.yaml asks for."""
        own = self.settings
        has_suite = own.unit or own.ops or (own.features and own.features.enabled)
        return bool(has_suite) or any(map(is_zero, (*self.stages, *self.extra_stages)))

    @cached_property
    def ci(self) -> schema.Runner:
        return merged(schema.Runner, [level.ci for level in self.levels])

    @cached_property
    def slurm(self) -> schema.Slurm:
        return merged(schema.Slurm, [level.slurm for level in self.levels])

    def setup_script(self, root: Path) -> Path | None:
        written = self.settings.setup_script
        return root / Path(expand(written)).expanduser() if written else None

    def own_setup_script(self, root: Path) -> Path | None:
        """The set-up script, if it lies in the project and not elsewhere on the machine."""
        script = None if VARIABLE.search(self.settings.setup_script or "") else self.setup_script(root)
        return script if script and Path(os.path.normpath(script)).is_relative_to(repository(root)) else None

    def find(self, name: str, root: Path) -> Package | None:
        wanted = [package for step in self.install_steps for package in step if not package.constraint]
        named = [package for package in wanted if package.requirement.package(root) == name]
        return named[-1] if named else None

    def swapped(self, swaps: Sequence[Requirement], root: Path) -> "Stack":
        """Each takes the place of the package of its name, or else joins the last step."""
        steps = [list(step) for step in self.install_steps] or [[]]
        for swap in swaps:
            name = swap.package(root)
            if any(stated.name == name for stated in self.inherit or []):
                raise UsageError(f"{self.name} inherits {name} from the host, so {swap.text!r} can't replace it")
            places = [
                (step, at)
                for step in steps
                for at, package in enumerate(step)
                if package.requirement.package(root) == name
            ]
            for step, at in places:
                index = None if swap.location else step[at].index
                step[at] = replace(step[at], requirement=swap, index=index, constraint=False, override=False, hashes=())
            if not places:
                steps[-1].append(Package(swap))
        names = self.swapped_names | {swap.package(root) for swap in swaps}
        # A lock file doesn't hold the dependencies of another release, so that comes after it, with its own.
        unlocked = [each for step in steps for each in step if each.locked and each.requirement in swaps]
        steps = [[each for each in step if each not in unlocked] for step in steps]
        steps.append([replace(each, no_deps=False, locked=False) for each in unlocked])
        return replace(self, install_steps=tuple(tuple(step) for step in steps if step), swapped_names=names)

    def variant(self, name: str) -> "Stack":
        """It under another name, as a trial: its rows are stored, but never taken for the matrix's."""
        return replace(self, name=name, trial="upgrade", base=self.base or (None if self.trial else self))

    def tried_with(
        self, swaps: Sequence[Requirement], root: Path, trial: Literal["with", "bisect"], content: str = ""
    ) -> "Stack":
        """A stack named `STACK+PACKAGE-VERSION`; `content` tells states of a local checkout apart."""
        labels = sorted(f"{swap.package(root)}-{version_label(swap, content)}" for swap in swaps)
        return replace(self.swapped(swaps, root), name="+".join([self.name, *labels]), trial=trial, base=self)


def version_label(requirement: Requirement, content: str) -> str:
    if requirement.pin:
        return requirement.pin
    if requirement.git:
        ref = requirement.git[1]
        return ref[:10] if re.fullmatch("[0-9a-f]{40}", ref) else re.sub(r"[^\w.]+", "-", ref)
    if requirement.location:
        return digest(content if requirement.path else without_credentials(requirement.url))[:8]
    words = {"<=": "le", ">=": "ge", "!=": "ne", "~=": "near", "==": "", "<": "lt", ">": "gt", "*": "x", ",": "-"}
    return re.sub(r"[<>!~=]=|[<>*,]", lambda found: words[found[0]], requirement.specifier) or "latest"


S = TypeVar("S", bound=schema.Section)


def merged(section: type[S], levels: Sequence[schema.Section | None]) -> S:
    """Each key from the first level that has it; mappings such as `env` merge entry by entry."""
    values: dict[str, Any] = {}
    for level in filter(None, reversed(levels)):
        for key in level.model_fields_set & section.model_fields.keys():
            value = getattr(level, key)
            values[key] = {**values.get(key, {}), **value} if isinstance(value, dict) else value
    return cast(S, section.model_construct(**values))
