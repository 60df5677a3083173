"""Sessions, and the tasks in them. One task gives one row; kinds/ has a subclass for each kind of task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from zeromatrix.matrix import schema
from zeromatrix.matrix.load import Matrix
from zeromatrix.matrix.packages import Steps, options_of
from zeromatrix.model.records import Input, Key, Result, Row
from zeromatrix.protocol.jobs import Device
from zeromatrix.protocol.stages import Stage
from zeromatrix.tasks.sources import Contents
from zeromatrix.tasks.stack import Stack, merged, steps_of

T = TypeVar("T", bound="Task")


@dataclass(frozen=True)
class Session:
    stack: Stack
    stage: Stage | None = None
    suite: str = ""
    description: str = ""
    default: bool = False
    in_ci: bool = True

    def key(self, workload: str) -> Key:
        return Key(self.stack.accelerator.name, self.stack.name, self.stage, workload)

    @property
    def family(self) -> str:
        return self.key(self.suite).family

    @property
    def name(self) -> str:
        return self.key(self.suite).session

    @property
    def base(self) -> "Session":
        """For a trial, the session that it varies."""
        return replace(self, stack=self.stack.base) if self.stack.base else self


class ItemTable(NamedTuple):
    """A suite's CSV file. `columns` maps each of its own columns to a field of Item."""

    file: str
    columns: dict[str, str]


class PresentInput(NamedTuple):
    """An input as this machine has it now."""

    input: Input
    # Whether a run that didn't record it is out of date.
    required: bool = True


class Launched(NamedTuple):
    """What following a workload's command has shown."""

    # The ranks that its launcher would start on all nodes; 0 if it leaves that open.
    asked: int
    # Those that each node gets.
    ranks: int


class LauncherFound(Exception):
    """A task's command names its ranks, so the task must be started again on those that fit."""

    def __init__(self, asked: int) -> None:
        self.asked = asked


@dataclass(frozen=True)
class Task(ABC):
    kind: ClassVar[str]
    item_table: ClassVar[ItemTable | None] = None
    # The column that the history chart shows.
    charted: ClassVar[str] = "seconds"
    # Whether what it runs, and not matrix.yaml, decides if anything is compiled.
    compiles_itself: ClassVar[bool] = False
    spans_nodes: ClassVar[bool] = False

    matrix: Matrix
    session: Session
    name: str
    _: KW_ONLY
    # Where neither matrix.yaml nor a launcher names a number.
    usual_ranks: int = 1
    launched: Launched | None = None

    # Which tasks there are

    @classmethod
    @abstractmethod
    def sessions(cls, stack: Stack, default: bool) -> list[Session]: ...

    @property
    def stack(self) -> Stack:
        return self.session.stack

    @property
    def key(self) -> Key:
        return self.session.key(self.name)

    def base(self: T) -> T:
        return replace(self, session=self.session.base) if self.stack.base else self

    def as_written(self: T) -> T:
        """Without what only a run on this machine has shown."""
        return replace(self, launched=None) if self.launched else self

    @property
    def optional(self) -> bool:
        """Whether it has a row only once it has run."""
        return False

    # What it needs

    @property
    def section(self) -> schema.Workload | schema.Unit | schema.Features | None:
        """Its own part of matrix.yaml, which adds to its stack's."""
        return None

    @cached_property
    def settings(self) -> schema.RunSettings:
        return merged(schema.RunSettings, [self.section, *self.stack.levels])

    @property
    def env(self) -> dict[str, str | None]:
        return self.settings.env

    @property
    def ranks(self) -> int:
        """The ranks on each node."""
        return self.own_ranks

    @property
    def own_ranks(self) -> int:
        """As `ranks`, but before any variation."""
        return self.launched.ranks if self.launched else self.settings.ranks or self.usual_ranks

    @property
    def nodes(self) -> int:
        return (self.settings.nodes or 1) if self.spans_nodes else 1

    @property
    def world(self) -> int:
        return self.ranks * self.nodes

    @property
    def devices(self) -> int:
        return 0 if self.stack.accelerator.find is None else self.ranks

    @property
    def device(self) -> Device:
        return self.stack.accelerator.for_probe()

    @cached_property
    def install_steps(self) -> Steps:
        added = [
            tuple(each for each in step if each.requirement.package(self.matrix.root) not in self.stack.swapped_names)
            for step in steps_of(getattr(self.section, "install", []), self.matrix.listings)
        ]
        return (*self.stack.install_steps, *filter(None, added))

    @property
    def addresses(self) -> list[str]:
        """The addresses that it installs from, as written."""
        packages = [package for step in self.install_steps for package in step]
        tied = [self.matrix.index(package.index).url for package in packages if package.index]
        return [*(package.requirement.url for package in packages), *tied, *options_of(self.install_steps).addresses]

    def on(self: T, stack: Stack) -> T:
        return replace(self, session=replace(self.session, stack=stack))

    def holding(self: T, versions: Mapping[str, str]) -> T:
        held = {name: version for name, version in versions.items() if name not in self.stack.swapped_names}
        return self.on(replace(self.stack, held=held))

    # What its row depends on

    @abstractmethod
    def facts(self, contents: Contents) -> dict[str, Any]:
        """Its part of the definition. Leave a new key out while it is at its default, or every row goes out of date."""

    def code(self, contents: Contents) -> set[Path]:
        """The user's files that it can be seen to import without running it."""
        return set()

    def templates(self) -> list[str]:
        """Its own settings in which `${VAR}` is expanded."""
        return []

    def inputs(self, contents: Contents) -> list[PresentInput]:
        return []

    def described(self, row: Row) -> Row:
        """Adds the settings that it ran with."""
        return row

    # Judging and showing its result

    @abstractmethod
    def judged(self, result: Result) -> Result:
        """Derives the status. It starts from what was measured, so that editing known failures needs no new run."""

    @classmethod
    def as_stored(cls, result: Result) -> Result:
        """In place of `judged`, for a results folder without its matrix.yaml."""
        return result

    @property
    def known_failures(self) -> list[schema.KnownFailure]:
        stack = self.session.base.stack
        return [entry for entry in stack.settings.known_failures or [] if entry.stack in (None, stack.name)]

    def gates(self, defaults: schema.Gates | None = None) -> schema.Gates:
        levels = [getattr(level, "gates", None) for level in (self.section, *self.stack.levels)]
        return merged(schema.Gates, [*levels, defaults])

    @classmethod
    def baseline_needs(cls, row: Row) -> Sequence[str]:
        """The columns that a baseline must keep of this passed row: an empty one would switch its rule off."""
        return ()

    @classmethod
    @abstractmethod
    def summary(cls, result: Result) -> str:
        """A few words for its cell of the matrix."""


def noted(result: Result, notes: Sequence[str]) -> Result:
    return result.with_row(note="; ".join(filter(None, [result.row.remarks, *notes])))
