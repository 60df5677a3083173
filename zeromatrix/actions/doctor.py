"""Says what this machine can run and how to fix the rest. It downloads nothing."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from packaging.version import Version

from zeromatrix.actions import faults
from zeromatrix.base.errors import CouldNotTell, Exit, Unavailable
from zeromatrix.base.files import cache_folder
from zeromatrix.base.text import counted
from zeromatrix.cells.project import Project
from zeromatrix.devices import leases, occupancy, toolkits
from zeromatrix.environment import compatibility, indexes
from zeromatrix.environment.recipe import find_site
from zeromatrix.environment.variables import compiler, with_settings
from zeromatrix.faults import wording
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.matrix.packages import options_of
from zeromatrix.tasks.task import Session, Task

# A CUDA build of torch with its libraries, which is what the default index serves.
GB_FOR_A_STACK = 7
KNOWN_FAULTS = ", known faults"
Status = Literal["ok", "skipped", "warning", "error", "problem"]


@dataclass(frozen=True)
class Diagnosis:
    subject: str
    status: Status
    text: str


def diagnose(project: Project, names: Sequence[str] = ()) -> list[Diagnosis]:
    by_stack: dict[str, list[Session]] = {}
    for session in project.select(names) if names else project.sessions:
        by_stack.setdefault(f"{session.stack.accelerator.name}/{session.stack.name}", []).append(session)
    found = list(_machine())
    for subject, sessions in by_stack.items():
        tasks = [task for session in sessions for task in project.tasks(session)]
        found += _stack(project, subject, tasks)
        found += _known_faults(project, subject, [task for task in tasks if isinstance(task, TrainingTask)])
    return found


def exit_code(found: Sequence[Diagnosis]) -> Exit:
    """Pins that can't work are a failure; a machine that can run no stack is could-not-tell."""
    if any(each.status == "problem" for each in found):
        return Exit.FAILED
    stacks = [each for each in found if "/" in each.subject and not each.subject.endswith(KNOWN_FAULTS)]
    return Exit.PASSED if any(each.status == "ok" for each in stacks) else Exit.UNKNOWN


def _machine() -> Iterator[Diagnosis]:
    for subject, program, advice in (
        (
            "compiler",
            compiler(os.environ),
            "Inductor and the ops need one: install g++, or use `backend: eager`",
        ),
        ("git", "git", "git requirements and the unit suite need it: install git"),
    ):
        path = shutil.which(program)
        yield (
            Diagnosis(subject, "ok", path) if path else Diagnosis(subject, "warning", f"no {program} on PATH; {advice}")
        )
    cache = cache_folder()
    existing = next(folder for folder in (cache, *cache.parents) if folder.exists())
    free = shutil.disk_usage(existing).free / 2**30
    if not os.access(existing, os.W_OK):
        yield Diagnosis("disk", "warning", f"{cache} can't be written; set ZEROMATRIX_CACHE to another folder")
    elif free < GB_FOR_A_STACK:
        advice = f"a stack can take {GB_FOR_A_STACK} GB: run `zeromatrix clean`, or set ZEROMATRIX_CACHE"
        yield Diagnosis("disk", "warning", f"{free:.1f} GB free in {cache}; {advice}")
    else:
        yield Diagnosis("disk", "ok", f"{free:.0f} GB free in {cache}")


def _stack(project: Project, subject: str, tasks: Sequence[Task]) -> list[Diagnosis]:
    if not tasks:
        return []
    task = max(tasks, key=lambda each: each.devices)
    found = [Diagnosis(subject, "problem", conflict) for conflict in compatibility.conflicts(task.stack, project.root)]
    facts, nodes, accelerator = [], max(each.nodes for each in tasks), task.stack.accelerator.name
    if nodes > 1 and not shutil.which("srun"):
        return [*found, Diagnosis(subject, "skipped", f"it needs {nodes} nodes, and Slurm's srun is not on PATH")]
    try:
        if nodes > 1:  # whose devices can't be seen from here
            facts.append(f"on {nodes} nodes, with --slurm")
        elif devices := leases.usable_devices(leases.Needs.of(task), os.environ):
            facts.append(f"devices {', '.join(devices)}")
            if others := occupancy.in_use(accelerator, devices, os.environ):
                found.append(Diagnosis(subject, "warning", occupancy.described(accelerator, others)))
    except Unavailable as reason:
        return [
            *found,
            Diagnosis(subject, "skipped", f"{reason}; load the driver, and pass the device into any container"),
        ]
    try:
        site = find_site(task)
        python, variables = site.python, with_settings(site.variables, task.env)
        facts.append(f"Python {python.version}")
        for index in {package.index for step in task.install_steps for package in step if package.index}:
            indexes.complete(indexes.address(project.matrix, index), f"the index {index}")
    except (Unavailable, CouldNotTell) as reason:
        return [*found, Diagnosis(subject, "skipped" if isinstance(reason, Unavailable) else "error", str(reason))]
    if not any(
        Path(python.path).resolve().parents[1].glob(f"include/python{python.version.rpartition('.')[0]}*/Python.h")
    ):
        found.append(
            Diagnosis(
                subject, "warning", "its Python has no headers, which Inductor and the ops need: install python3-dev"
            )
        )
    if nodes == 1:
        lacks = toolkits.lacks(accelerator, *_pins(project, task), variables, task.stack.uses_deepspeed)
        found += [Diagnosis(subject, "error" if lack.is_fatal else "warning", lack.text) for lack in lacks]
    can_run = not any(each.status in ("problem", "error") for each in found)
    return [*found, Diagnosis(subject, "ok", f"can run: {', '.join(facts)}")] if can_run else found


def _known_faults(project: Project, stack: str, tasks: Sequence[TrainingTask]) -> list[Diagnosis]:
    """One line for each fault that a cell's config meets, and one for the rest. None of them stops a run."""
    try:
        reports = faults.of_tasks(project, tasks)
    except (Unavailable, CouldNotTell):  # the stack's own line says why
        return []
    if not reports:
        return []
    subject, texts = stack + KNOWN_FAULTS, dict[str, list[str]]()
    for task, report in reports:
        for hit in report.certain:
            text = f"{hit.fault.entry.effect} It takes {', '.join(hit.settings)}. {wording.releases(hit)}"
            texts.setdefault(text, []).append(task.name)
    found = [Diagnosis(subject, "warning", f"{', '.join(names)}: {text}") for text, names in texts.items()]
    possible = {hit.fault for _, report in reports for hit in report.hits}
    possible -= {hit.fault for _, report in reports for hit in report.certain}
    first = reports[0][1]
    status: Status = "warning" if found else "ok"
    rest = [] if found else [f"None is certain in {wording.side(first)}."]
    if not first.is_covered:
        status, rest = "skipped", [wording.doubt(first)]
    if possible:
        rest.append(f"{counted(len(possible), 'other' if found else 'fault')} may apply: see `zeromatrix faults`.")
    return [*found, Diagnosis(subject, status, " ".join(rest))] if rest else found


def _pins(project: Project, task: Task) -> tuple[Version | None, Version | None]:
    """The stated torch and DeepSpeed. Where torch's pin names no build, its index may; a host's could be any."""
    versions = compatibility.stated_versions(task.stack, project.root)
    torch, package = versions.get("torch"), task.stack.find("torch", project.root)
    if torch and not torch.local:
        tied = [project.matrix.index(package.index).url] if package and package.index else []
        addresses = tied or options_of(task.install_steps).addresses
        if build := re.search(r"/(cu\d{3})\b", " ".join(addresses)):
            torch = Version(f"{torch}+{build[1]}")
        elif addresses or not package:
            torch = None
    return torch, versions.get("deepspeed")
