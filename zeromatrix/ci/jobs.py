"""The job matrix: one job for each stack."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zeromatrix.base.git import git, repository
from zeromatrix.cells.project import Project
from zeromatrix.ci import containers
from zeromatrix.model.records import StackId
from zeromatrix.store import runs
from zeromatrix.store.merge import merge
from zeromatrix.tasks.stack import Stack, file_entries
from zeromatrix.verdict import baseline
from zeromatrix.verdict.facts import Facts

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
        image = self.stack.ci.image or self.stack.settings.image
        options = containers.options(self.stack.accelerator.name, self.stack.ci.options or "")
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


def jobs(project: Project) -> list[StackJob]:
    """A stack's cells, and the suites that matrix.yaml gives it."""
    accelerators = project.matrix.file.ci.accelerators if project.matrix.file.ci else None
    found: dict[StackId, StackJob] = {}
    for session in project.sessions:
        stack = session.stack
        wanted = not session.suite or stack.ci.suites is None or session.suite in stack.ci.suites
        if session.in_ci and wanted and (accelerators is None or stack.accelerator.name in accelerators):
            found.setdefault(stack.id, StackJob(stack, [])).sessions.append(session.name)
    return list(found.values())


def own_files(project: Project, root: Path) -> list[str]:
    """A change to one of these concerns every job."""
    contents, workloads = project.contents(), project.matrix.workloads.values()
    paths = {project.root / name for each in workloads for name in (each.ds_config, *each.files) if name}
    listed = set(paths)
    paths |= {file for listing in project.matrix.listings.values() for file in listing.files}
    paths |= {file for each in project.matrix.launchers.values() for file in each.files}
    paths |= {script for stack in project.stacks if (script := stack.own_setup_script(project.root))}
    paths |= {
        file for task in {task.name: task for task in project.all_tasks()}.values() for file in task.code(contents)
    }
    # What the probe really imported. A fresh checkout has no runs, so the baseline keeps that too.
    known = [
        *baseline.accepted(project).values(),
        *map(Facts.of, merge(project).results.values() if runs.folders(project.results) else ()),
    ]
    paths |= {project.root / name for facts in known for name in facts.files}
    patterns = {path / "**" if path in listed and path.is_dir() else path for path in paths}
    inside = [path.resolve() for path in (project.matrix.path, baseline.path_of(project), *sorted(patterns))]
    names = [path.relative_to(root).as_posix() for path in inside if path.is_relative_to(root)]
    return list(dict.fromkeys(names))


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


def requirement_files(project: Project, job: StackJob) -> list[str]:
    """The stack's requirements files, from the top of the repository; none if the job is to have no `upgrade`."""
    root, workflow = repository(project.root), project.matrix.file.ci
    has_cells = any(not session.suite for session in project.select(job.sessions))
    entries = file_entries(job.stack.levels[0].install) if has_cells and (not workflow or workflow.upgrade) else ()
    files = [file for entry in entries for file in project.matrix.listings[entry].files]
    return [file.relative_to(root).as_posix() for file in files if file.is_relative_to(root)]


def _changed_files(root: Path, base: str, *options: str) -> list[str]:
    return git(root, "diff", "--name-only", "--no-renames", "-z", *options, "--end-of-options", base, "HEAD").split(
        "\0"
    )


def upgraded_since(project: Project, candidates: Sequence[StackJob], base: str) -> list[StackJob]:
    """The jobs whose requirements have changed. A file that is new has nothing to be compared with."""
    root = repository(project.root)
    changed, added = _changed_files(root, base), _changed_files(root, base, "--diff-filter=A")
    files = {job.name: requirement_files(project, job) for job in candidates}
    return [job for job in candidates if set(files[job.name]) & set(changed) and files[job.name][0] not in added]


def changed_since(
    project: Project, candidates: Sequence[StackJob], base: str, workflows: Sequence[str]
) -> list[StackJob]:
    root = repository(project.root)
    changed = _changed_files(root, base)
    own = [*workflows, *own_files(project, root)]
    return [
        job
        for job in candidates
        if job.stack.ci.paths is None
        or any(touches([*job.stack.ci.paths, *own], path) for path in filter(None, changed))
    ]


def plan_text(project: Project, chosen: Sequence[StackJob], base: str | None) -> str:
    """What the plan job tells the others, as lines of NAME=VALUE."""
    upgraded = upgraded_since(project, chosen, base) if base else []
    return (
        f"jobs={json.dumps([job.name for job in chosen])}\n"
        f"upgrades={json.dumps([job.name for job in upgraded])}\n"
        f"sessions={' '.join(name for job in chosen for name in job.sessions)}\n"
    )
