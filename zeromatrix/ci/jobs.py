"""The job matrix: one job for each stack."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zeromatrix.base.git import git, repository
from zeromatrix.cells.project import Project
from zeromatrix.ci import containers
from zeromatrix.kinds.script import ScriptTask
from zeromatrix.matrix.named_files import named_files
from zeromatrix.model.records import StackId
from zeromatrix.store import runs
from zeromatrix.store.merge import merge
from zeromatrix.tasks.stack import Stack, file_entries
from zeromatrix.verdict import baseline
from zeromatrix.verdict.facts import Facts

# On a pull request, it accepts whatever `upgrade` finds.
ACCEPT_LABEL = "zeromatrix-accept"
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
    by_stack: dict[StackId, StackJob] = {}
    for session in project.sessions:
        stack = session.stack
        wanted = not session.suite or stack.ci.suites is None or session.suite in stack.ci.suites
        if session.in_ci and wanted and (accelerators is None or stack.accelerator.name in accelerators):
            by_stack.setdefault(stack.id, StackJob(stack, [])).sessions.append(session.name)
    return list(by_stack.values())


def _relative(paths: Iterable[Path], root: Path) -> list[str]:
    inside = (path.resolve() for path in paths)
    return list(dict.fromkeys(path.relative_to(root).as_posix() for path in inside if path.is_relative_to(root)))


def training_files(project: Project, root: Path) -> list[str]:
    """Patterns for the files that say what the workloads train: their code, configs and recipes."""
    contents, workloads = project.contents(), project.matrix.workloads.values()
    listed = {project.root / name for workload in workloads for name in (workload.ds_config, *workload.files) if name}
    paths = {path / "**" if path.is_dir() else path for path in listed}
    paths |= {file for launcher in project.matrix.launchers.values() for file in launcher.files}
    for task in {task.name: task for task in project.all_tasks()}.values():
        paths |= task.code(contents)
        if isinstance(task, ScriptTask):
            paths |= {*named_files(task.words, project.root)}
    # What the probe really imported. A fresh checkout has no runs, so the baseline keeps that too.
    known = [
        *baseline.accepted(project).values(),
        *map(Facts.of, merge(project).results.values() if runs.folders(project.results) else ()),
    ]
    paths |= {project.root / name for facts in known for name in facts.files}
    return _relative(sorted(paths), root)


def own_files(project: Project, root: Path) -> list[str]:
    """A change to one of these concerns every job."""
    paths = {file for listing in project.matrix.listings.values() for file in listing.files}
    paths |= {script for stack in project.stacks if (script := stack.own_setup_script(project.root))}
    others = sorted({*_relative(paths, root), *training_files(project, root)})
    return list(dict.fromkeys([*_relative([project.matrix.path, baseline.path_of(project)], root), *others]))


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
    """The stack's requirements files, from the top of the repository."""
    root = repository(project.root)
    entries = file_entries(job.stack.levels[0].install)
    files = [file for entry in entries for file in project.matrix.listings[entry].files]
    return [file.relative_to(root).as_posix() for file in files if file.is_relative_to(root)]


def _has_own_workloads(project: Project) -> bool:
    workloads = (project.matrix.workloads[name] for name in project.default_workloads)
    return any(workload.script or workload.module for workload in workloads)


def upgraded_side(project: Project, job: StackJob) -> str:
    """What follows `REF:` in OLD of the job's `upgrade`; empty if it is to have none."""
    workflow = project.matrix.file.ci
    if (workflow and not workflow.upgrade) or all(session.suite for session in project.select(job.sessions)):
        return ""
    if files := requirement_files(project, job):
        return files[0]
    return str(job.stack.id) if _has_own_workloads(project) else ""


def _changed_files(root: Path, base: str, *options: str) -> list[str]:
    return git(root, "diff", "--name-only", "--no-renames", "-z", *options, "--end-of-options", base, "HEAD").split(
        "\0"
    )


def upgraded_since(project: Project, candidates: Sequence[StackJob], base: str) -> list[StackJob]:
    """The jobs whose requirements or training have changed. What is new has nothing to be compared with."""
    root = repository(project.root)
    added = set(_changed_files(root, base, "--diff-filter=A"))
    edited = set(_changed_files(root, base)) - added
    training = training_files(project, root)
    if _has_own_workloads(project):  # it holds their arguments
        training += _relative([project.matrix.path], root)
    is_retrained = any(touches(training, path) for path in edited)
    chosen = []
    for job in candidates:
        side = upgraded_side(project, job)
        if side and side not in added and (is_retrained or edited & set(requirement_files(project, job))):
            chosen.append(job)
    return chosen


def changed_since(
    project: Project, candidates: Sequence[StackJob], base: str, workflows: Sequence[str]
) -> list[StackJob]:
    root = repository(project.root)
    changed = _changed_files(root, base)
    watched = [*workflows, *own_files(project, root)]
    return [
        job
        for job in candidates
        if job.stack.ci.paths is None
        or any(touches([*job.stack.ci.paths, *watched], path) for path in filter(None, changed))
    ]


def plan_text(project: Project, chosen: Sequence[StackJob], base: str | None) -> str:
    """What the plan job tells the others, as lines of NAME=VALUE."""
    upgraded = upgraded_since(project, chosen, base) if base else []
    return (
        f"jobs={json.dumps([job.name for job in chosen])}\n"
        f"upgrades={json.dumps([job.name for job in upgraded])}\n"
        f"sessions={' '.join(name for job in chosen for name in job.sessions)}\n"
    )
