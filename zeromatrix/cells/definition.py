"""The definition of a row: a hash of all that it depends on, and of nothing of this machine."""

import glob
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from zeromatrix.base.files import digest
from zeromatrix.base.secrets import SECRET_NAME, without_credentials
from zeromatrix.cells.project import Project
from zeromatrix.matrix.requirements import Requirement, is_address
from zeromatrix.tasks import sources
from zeromatrix.tasks.stack import Package
from zeromatrix.tasks.task import Session, Task

# Raise it when the probe measures differently, so that older rows go out of date.
MEASUREMENT = 1


class Definitions:
    """Reads each file once, so make a new one wherever files may have changed since."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self.contents = project.contents()
        self._workloads: dict[str, dict[str, str]] = {}

    def of(self, task: Task) -> str:
        stack = task.stack
        facts = {
            "measurement": MEASUREMENT,
            "accelerator": stack.accelerator.name,
            "stage": task.session.stage,
            "ranks": task.ranks,
            "install": [sorted(map(self._package, step)) for step in task.steps],
            "inherit": stack.levels[0].inherit,
            "env": {name: value and _without_secret(name, value) for name, value in task.env.items()},
            **{key: getattr(stack.settings, key) for key in ("python", "setup_script", "open_files")},
        }
        return digest([facts, self._own_facts(task)])

    def _own_facts(self, task: Task) -> dict[str, Any]:
        if task.workload:
            return {**task.training, "files": self._workload_files(task)}
        if task.unit:
            source = task.unit.source
            if source:
                source = without_credentials(source) if is_address(source) else self.contents.of(self.local(source))
            unit = task.unit
            return {
                "paths": unit.paths,
                "keywords": unit.keywords,
                "ref": unit.ref,
                "timeout": unit.timeout,
                "source": source,
            }
        return {"only": task.ops.only, "timeout": task.ops.timeout} if task.name == "ops" else {}

    def local(self, path: str) -> Path:
        return (self._project.root / Path(path).expanduser()).resolve()

    def _package(self, package: Package) -> str:
        wanted = package.requirement
        where = self.contents.of(self.local(wanted.path)) if wanted.path else without_credentials(wanted.url)
        index = self._project.matrix.file.indexes[package.index] if package.index else None
        tie = [without_credentials(index.url), index.flat] if index else None
        return digest([wanted.name, wanted.extras, wanted.specifier, wanted.marker, where, tie, package.no_deps])

    def _workload_files(self, task: Task) -> dict[str, str]:
        assert task.workload is not None
        if task.name not in self._workloads:
            root = self._project.root
            files = sources.imported_files(task.module)
            files |= {
                root / name
                for pattern in task.workload.files
                for name in glob.glob(pattern, root_dir=root, recursive=True)
            }
            base = root if task.workload.module else task.module.parent
            self._workloads[task.name] = {
                os.path.relpath(file, base if file.is_relative_to(base) else task.module.parent): self.contents.of(file)
                for file in files
            }
        return self._workloads[task.name]

    def trial(
        self, session: Session, swaps: Sequence[Requirement], kind: Literal["with", "bisect"] = "with"
    ) -> Session:
        """`session` on its stack with some requirements swapped."""
        if not swaps:
            return session
        content = "".join(self.contents.of(self.local(swap.path)) for swap in swaps if swap.path)
        return replace(session, stack=session.stack.tried_with(swaps, self._project.root, kind, content))

    def of_base(self, task: Task) -> str:
        """A trial's row stays current for as long as the row that it varies keeps this definition."""
        base = task.stack.base
        return self.of(replace(task, session=replace(task.session, stack=base))) if base else ""


def _without_secret(name: str, value: str) -> str:
    return "secret" if SECRET_NAME.search(name) and len(value) >= 16 else without_credentials(value)
