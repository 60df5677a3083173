"""Stacks that lie between OLD and NEW: some packages are pinned, and the rest keep one side's versions if they can."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from packaging.version import InvalidVersion, Version

from zeromatrix.actions.building import environment_of
from zeromatrix.base.files import digest
from zeromatrix.base.secrets import with_variables_for_secrets, without_credentials
from zeromatrix.environment import cache
from zeromatrix.environment.dependencies import needed_by_others
from zeromatrix.experiments.spec import Side
from zeromatrix.matrix import requirements
from zeromatrix.matrix.packages import EXCLUDE_NEWER, FIRST_INDEX, Package, PipOptions, options_of
from zeromatrix.tasks.stack import version_label

# They go first in a search, as they are the culprit most often.
USUAL_SUSPECTS = ("deepspeed", "transformers", "torch", "accelerate")
ABSENT = ""
NAMED_PINS = 3
RAN_ON_THE_CPU = (
    "These ran with torch's CPU build. A GPU build was not tried, and needs packages that aren't pinned here."
)
SET_TOKENS = "Set each ADDRESS_TOKEN variable to the secret that stands in its place in your own file."


def build(subject: Side, progress: Callable[[str], None]) -> cache.Environment:
    with environment_of(subject.project, subject.task, progress) as environment:
        return environment


@dataclass(frozen=True)
class Resolved:
    """What a side asks for, and what it got."""

    subject: Side
    versions: Mapping[str, str]

    @cached_property
    def listed(self) -> dict[str, tuple[int, Package]]:
        """Each installed package that the side names, with its step. A lock file and what follows it are one."""
        root, entries = self.subject.project.root, {}
        steps = self.subject.task.install_steps
        for number, step in enumerate(steps):
            for package in (package for package in step if not package.constraint):
                name = package.requirement.package(root)
                if name in self.versions and package.requirement.allows(self.versions[name]):
                    entries[name] = sum(not earlier[0].locked for earlier in steps[:number]), package
        return entries

    def located(self, name: str) -> Package | None:
        """Its entry, if it comes from an address or a path and not from an index."""
        package = self.listed[name][1] if name in self.listed else None
        return package if package and package.requirement.location else None

    @cached_property
    def labels(self) -> dict[str, str]:
        """The versions; where two commits or checkouts may share one, with what tells them apart."""
        project, labels = self.subject.project, dict(self.versions)
        for name in labels:
            if package := self.located(name):
                wanted = package.requirement
                content = project.contents().of_package(wanted.local(project.root)) if wanted.path else ""
                if (label := version_label(wanted, content)) != labels[name]:
                    labels[name] += f" ({label})"
        return labels

    @cached_property
    def dependencies(self) -> set[str]:
        return needed_by_others(build(self.subject, lambda _: None).folder)

    def unpinned(self) -> list[str]:
        packages = [package for step in self.subject.task.install_steps for package in step]
        root, inherited = self.subject.project.root, self.subject.task.stack.inherit is not None
        pinned = {
            package.requirement.package(root)
            for package in packages
            if package.requirement.pin or package.requirement.location
        }
        return by_suspicion(set(self.listed if inherited else self.versions) - pinned)


def by_suspicion(names: set[str]) -> list[str]:
    return [*(name for name in USUAL_SUSPECTS if name in names), *sorted(names - set(USUAL_SUSPECTS))]


def pin_texts(pins: Mapping[str, str]) -> list[str]:
    return [f"{name} {label}" if label else f"no {name}" for name, label in pins.items()]


def as_version(label: str) -> Version | None:
    try:
        return Version(label)
    except InvalidVersion:
        return None


class Mixer:
    def __init__(self, old: Resolved, new: Resolved) -> None:
        self.old, self.new = old, new
        options = [options_of(side.subject.task.install_steps) for side in (old, new)]
        if options[0].index_url != options[1].index_url:
            options[0] = replace(
                options[0], index_url=(), extra_index_url=options[0].index_url + options[0].extra_index_url
            )
        self.options = PipOptions.joined(options)

    @cached_property
    def candidates(self) -> list[str]:
        """The packages that differ, but for those that only come and go with another."""
        old, new = self.old.labels, self.new.labels
        differing = {name for name in {*old, *new} if old.get(name) != new.get(name)}
        return by_suspicion({name for name in differing if (name in old and name in new) or self._stands_alone(name)})

    def _stands_alone(self, name: str) -> bool:
        return any(name in side.listed and name not in side.dependencies for side in (self.old, self.new))

    def index_of(self, name: str) -> str | None:
        return next((side.listed[name][1].index for side in (self.new, self.old) if name in side.listed), None)

    def mixed(self, context: Side, rest: Resolved, pins: Mapping[str, str]) -> Side:
        """`context` gives the script and the settings. `pins` are labels of either side, or releases between them."""
        other = self.new if rest is self.old else self.old
        steps: list[list[Package]] = [
            [] for _ in range(max(len(side.subject.task.install_steps) for side in (rest, other)) or 1)
        ]
        for name in sorted({*rest.listed, *other.listed}):
            side = other if name in pins and pins[name] == other.labels.get(name, ABSENT) else rest
            on_both = name in rest.versions and name in other.versions
            if name in side.versions and (on_both or self._stands_alone(name)):
                number, package = self._entry(name, side, pins.get(name), context)
                steps[number].append(package)
        steps[0] += [override for override in self._overrides if override.requirement.name not in pins]
        steps[0] += [Package(requirements.parse(text), constraint=True) for text in self._limits(pins)]
        labels = [f"{name}-{label.partition(' ')[0] or 'absent'}" for name, label in pins.items()]
        more = [f"{len(labels) - NAMED_PINS}-more"] if len(labels) > NAMED_PINS else []
        held = {**other.versions, **rest.versions}
        name = "+".join([context.task.stack.name, *labels[:NAMED_PINS], *more, digest([held, dict(pins)])[:4]])
        stack = replace(
            context.task.stack.variant(name),
            install_steps=tuple(tuple(step) for step in steps if step),
            swapped_names=frozenset({*rest.listed, *other.listed}),
            held=held,
        )
        return Side(context.project, context.task.on(stack))

    @property
    def _overrides(self) -> list[Package]:
        return [package for step in self.new.subject.task.install_steps for package in step if package.override]

    def _entry(self, name: str, side: Resolved, pin: str | None, context: Side) -> tuple[int, Package]:
        number, listed = side.listed.get(name) or self.new.listed.get(name) or self.old.listed[name]
        entry, project = side.listed.get(name), side.subject.project
        if side.located(name) and pin in (None, side.labels[name]):
            wanted = listed.requirement
            wanted = wanted if project.root == context.project.root else wanted.anchored(project.root)
        else:
            wanted = requirements.parse(f"{name}{listed.requirement.extras}{f'=={pin}' if pin else ''}")
        index = entry[1].index if entry else None
        if index and index not in context.project.matrix.file.indexes:
            index = project.matrix.index(index).url
        return number, Package(wanted, index, no_deps=listed.no_deps and not listed.locked, options=self.options)

    def _limits(self, pins: Mapping[str, str]) -> list[str]:
        """A package that must move stays between its two versions."""
        limits = []
        for name in self.candidates:
            ends = [as_version(side.labels.get(name, ABSENT)) for side in (self.old, self.new)]
            if as_version(pins.get(name, ABSENT)):
                limits.append(f"{name}=={pins[name]}")
            elif name not in pins and ends[0] and ends[1]:
                low, high = sorted((ends[0], ends[1]))
                limits.append(f"{name}>={low.public},<={high.public}")
        return limits

    def as_spelt(self, name: str, version: str) -> str:
        """A version without the label of its build, unless the user chose that: +cpu would follow them to a GPU."""
        public, plus, build = version.partition("+")
        packages = (
            package for side in (self.old, self.new) for step in side.subject.task.install_steps for package in step
        )
        chosen = plus and any(
            f"+{build}" in package.requirement.specifier or (package.index and build != "cpu")
            for package in packages
            if package.requirement.name == name
        )
        return version if chosen else public

    def requirements_file(self, proven: Resolved) -> str:
        """Every package of a mixed stack, as it was run. An inheriting stack leaves the host's out."""
        task = proven.subject.task
        tied = [task.matrix.index(package.index) for _, package in proven.listed.values() if package.index]
        options = [f"--{'find-links' if index.flat else 'extra-index-url'} {index.url}" for index in tied]
        every = dict.fromkeys([*self.options.lines(), *options])
        lines = [line for line in every if not line.startswith((FIRST_INDEX, EXCLUDE_NEWER))]  # pip knows neither
        for name, version in proven.versions.items():
            extras = proven.listed[name][1].requirement.extras if name in proven.listed else ""
            if proven.located(name):
                side = self.new if proven.labels[name] == self.new.labels.get(name) else self.old
                lines.append(side.listed[name][1].requirement.text)
            elif task.stack.inherit is None or name in proven.listed or name in self.candidates:
                lines.append(f"{name}{extras}=={self.as_spelt(name, version)}")
        written = "".join(f"{line}\n" for line in map(_without_written_login, lines))
        text = with_variables_for_secrets(written, "ADDRESS_TOKEN")
        notes = [RAN_ON_THE_CPU] if proven.versions.get("torch", "").endswith("+cpu") else []
        if text != written:
            notes.append(SET_TOKENS)
        return "".join(f"# {note}\n" for note in notes) + text


def _without_written_login(line: str) -> str:
    """pip then takes it from netrc or a keyring. A login in a variable is only a name, and ssh's is no secret."""
    return line if re.search(r"ssh://|://[^/\s]*\$\{\w+\}[^/\s]*@", line) else without_credentials(line)
