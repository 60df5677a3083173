"""A matrix with its results folder: which sessions there are, and which a name selects."""

import fnmatch
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from zeromatrix.base.errors import UsageError, suggest
from zeromatrix.kinds import KINDS
from zeromatrix.kinds.runnable import RunnableTask
from zeromatrix.matrix import requirements
from zeromatrix.matrix.load import Matrix, load
from zeromatrix.model.accelerators import ACCELERATORS
from zeromatrix.tasks.sources import Contents
from zeromatrix.tasks.stack import Stack, steps_of
from zeromatrix.tasks.task import Session

SWAP_VARIABLE = "ZEROMATRIX_SWAP"


@dataclass(frozen=True)
class Project:
    matrix: Matrix
    results: Path

    @classmethod
    def load(cls, matrix: Path | str = "matrix.yaml", results: Path | str | None = None) -> "Project":
        return cls.of(load(Path(matrix)), results)

    @classmethod
    def of(cls, loaded: Matrix, results: Path | str | None) -> "Project":
        folder = Path(results).resolve() if results else loaded.root / "results"
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"{folder}: the results folder is a file")
        if (folder / "runs").is_file():
            raise UsageError(f"{folder / 'runs'} is a file, so no run could be stored; move it, or use --results DIR")
        return cls(loaded, folder)

    @property
    def root(self) -> Path:
        return self.matrix.root

    def contents(self) -> Contents:
        return Contents(self.root, [self.matrix.path, self.results, self.root / "results"])

    @cached_property
    def stacks(self) -> list[Stack]:
        file, stacks = self.matrix.file, []
        for accelerator, section in file.accelerators.items():
            for name, written in section.stacks.items():
                steps = steps_of(written.install, self.matrix.listings)
                stack = Stack(ACCELERATORS[accelerator], name, (written, section, file), steps)
                if os.environ.get(SWAP_VARIABLE) == "1" and (swaps := stack.ci.swap):
                    stack = stack.swapped([requirements.parse(text) for text in swaps], self.root)
                stacks.append(stack)
        return stacks

    @cached_property
    def sessions(self) -> list[Session]:
        any_marked = any(stack.levels[0].default for stack in self.stacks)
        found = {
            session.name: session
            for stack in self.stacks
            for kind in KINDS.values()
            for session in kind.sessions(stack, stack.levels[0].default or not any_marked)
        }
        return list(found.values())

    def select(self, names: Sequence[str]) -> list[Session]:
        """A name is a session, a family or a pattern with `*`; no name selects the default cells."""
        if not names:
            return [session for session in self.sessions if session.default]
        by_name: dict[str, list[Session]] = {}
        for session in self.sessions:
            by_name.setdefault(session.family, []).append(session)
            by_name[session.name] = [session]
        chosen: dict[str, Session] = {}
        for name in names:
            matches = fnmatch.filter(by_name, name) if "*" in name else list(by_name.keys() & {name})
            if not matches:
                raise UsageError(f"no session {name!r}{suggest(name, by_name)}")
            chosen |= {session.name: session for match in matches for session in by_name[match]}
        return list(chosen.values())

    def check_workloads(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self.matrix.workloads:
                raise UsageError(f"no workload {name!r}{suggest(name, self.matrix.workloads)}")

    def tasks(self, session: Session, workloads: Sequence[str] = ()) -> list[RunnableTask]:
        names = list(dict.fromkeys(workloads or self.default_workloads))
        tasks = [task for kind in KINDS.values() for task in kind.tasks(self.matrix, session, names)]
        return tasks if session.suite else sorted(tasks, key=lambda task: names.index(task.name))

    def all_tasks(self) -> list[RunnableTask]:
        """The tasks of every session, also for the workloads that run only when named."""
        return [task for session in self.sessions for task in self.tasks(session, list(self.matrix.workloads))]

    @property
    def default_workloads(self) -> list[str]:
        return [name for name, workload in self.matrix.workloads.items() if workload.default]
