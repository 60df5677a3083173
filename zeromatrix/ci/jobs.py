"""The job matrix: one job for each stack."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zeromatrix.base.git import git, top_level
from zeromatrix.cells.project import Project
from zeromatrix.tasks.stack import Stack
from zeromatrix.tasks.task import Session

HOSTED = re.compile(r"ubuntu-(latest|slim|\d\d\.\d\d)(-arm)?")


@dataclass(frozen=True)
class StackJob:
    stack: Stack
    sessions: list[str]

    @property
    def name(self) -> str:
        return f"{self.stack.accelerator.name}-{self.stack.name}"

    @property
    def runs_on(self) -> list[str]:
        return list(self.stack.ci.runs_on or self.stack.accelerator.runner_labels)

    @property
    def self_hosted(self) -> bool:
        """Any label that is not one of GitHub's may be a machine of the user's own."""
        return not all(map(HOSTED.fullmatch, self.runs_on))

    @property
    def container(self) -> dict[str, str] | None:
        image, options = self.stack.ci.image or self.stack.settings.image, self.stack.ci.options
        return {"image": image, **({"options": options} if options else {})} if image else None

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "accelerator": self.stack.accelerator.name,
            "stack": self.stack.name,
            "sessions": self.sessions,
            "runs_on": self.runs_on,
            "container": self.container,
            "setup": self.stack.ci.setup or [],
        }


def repository(project: Project) -> Path:
    return top_level(project.root) or project.root


def jobs(project: Project) -> list[StackJob]:
    """A stack's cells, and the suites that matrix.yaml gives it."""
    workflow = project.matrix.file.ci
    found: dict[tuple[str, str], StackJob] = {}
    for session in project.sessions:
        stack = session.stack
        if _in_ci(session) and (
            not workflow or workflow.accelerators is None or stack.accelerator.name in workflow.accelerators
        ):
            found.setdefault((stack.accelerator.name, stack.name), StackJob(stack, [])).sessions.append(session.name)
    return list(found.values())


def _in_ci(session: Session) -> bool:
    return not session.suite or getattr(session.stack.settings, session.suite) is not None


def own_files(project: Project, root: Path) -> list[str]:
    """A change to one of these concerns every job."""
    workloads = project.matrix.workloads.values()
    named = [name for workload in workloads for name in (workload.module, workload.ds_config, *workload.files) if name]
    paths = [
        project.matrix.path,
        project.results / "baseline.csv",
        *((project.root / name).resolve() for name in named),
    ]
    return [
        ".github/workflows/zeromatrix.yml",
        *(path.relative_to(root).as_posix() for path in paths if path.is_relative_to(root)),
    ]


def touches(patterns: Sequence[str], path: str) -> bool:
    """GitHub's path filter: `**` crosses folders, `*` doesn't, and a later `!pattern` takes a match back."""
    matched = False
    for pattern in patterns:
        parts = re.split(r"(\*\*/|\*\*|\*|\[[\w-]+\])", pattern.removeprefix("!"))
        wild = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*"}
        if re.fullmatch(
            "".join(wild.get(part, part) if at % 2 else re.escape(part) for at, part in enumerate(parts)), path
        ):
            matched = not pattern.startswith("!")
    return matched


def changed_since(project: Project, candidates: Sequence[StackJob], base: str) -> list[StackJob]:
    root = repository(project)
    changed = git(root, "diff", "--name-only", "--no-renames", "-z", "--end-of-options", base, "HEAD").split("\0")
    own = own_files(project, root)
    return [
        job
        for job in candidates
        if job.stack.ci.paths is None
        or any(touches([*job.stack.ci.paths, *own], path) for path in filter(None, changed))
    ]
