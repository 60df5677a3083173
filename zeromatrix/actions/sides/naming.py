"""What a side stands for: a stack, a file of requirements, such a file at a git ref, or an environment as it is."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from zeromatrix.actions.sides import additions
from zeromatrix.actions.sides.checkout import check_out
from zeromatrix.actions.sides.own_script import likely_stage
from zeromatrix.actions.sides.request import Request, project_at
from zeromatrix.base.errors import Unavailable, UsageError, suggest
from zeromatrix.base.git import top_level
from zeromatrix.cells.project import Project
from zeromatrix.environment import pythons
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.matrix import requirement_files, schema, script
from zeromatrix.matrix.load import Matrix
from zeromatrix.matrix.packages import Steps
from zeromatrix.matrix.requirement_files import Reference
from zeromatrix.model.accelerators import ACCELERATORS, accelerator_here
from zeromatrix.protocol.stages import Stage, is_zero
from zeromatrix.tasks.stack import Stack, file_entries, steps_of
from zeromatrix.tasks.task import Session

# The name of the stack that stands for the Python on PATH.
ON_PATH = "python"


@dataclass(frozen=True)
class ProjectStack:
    project: Project
    stack: Stack

    @property
    def title(self) -> str:
        """For a side that the user has not named."""
        name = self.stack.name.partition("+")[0]
        return "the Python on PATH" if name == ON_PATH and self.stack.trial and not self.stack.base else name

    def task(self, stage: Stage, workload: str) -> TrainingTask | None:
        """This side's task, or None if the workload doesn't run at that stage."""
        if workload not in self.project.matrix.workloads:  # as at a git ref from before it was added
            return None
        tasks = self.project.tasks(Session(self.stack, stage), [workload])
        return next((task for task in tasks if isinstance(task, TrainingTask)), None)


class File(NamedTuple):
    # From the project's root.
    path: str
    ref: str = ""
    extras: tuple[str, ...] = ()


class StackAtRef(NamedTuple):
    stack: Stack
    ref: str


def sides(request: Request, names: Sequence[str], project: Project, scratch: Path) -> list[ProjectStack]:
    """One side, or OLD and NEW."""
    words = [additions.words_of(text) for text in names]
    words[-1] += request.added
    named = [_named(word[0], project) for word in words]
    files = [meaning for meaning in named if isinstance(meaning, File)]
    stacks = [meaning for meaning in named if isinstance(meaning, Stack) and not meaning.levels[0].environment]
    model = stacks[0] if stacks else _stack_that_reads(project, files)
    resolved = []
    for role, meaning, (_, *more) in zip(("old", "new"), named, words, strict=False):
        if isinstance(meaning, Stack):
            side = ProjectStack(project, meaning)
        elif isinstance(meaning, StackAtRef):
            with _at_ref(request, project, meaning.stack, meaning.ref, scratch / role) as (then, stack_then):
                assert stack_then is not None
                side = ProjectStack(then, stack_then.variant(f"{meaning.ref}:{stack_then.name}"))
        elif meaning.ref:
            with _at_ref(request, project, model, meaning.ref, scratch / role) as (then, stack_then):
                path = then.root / meaning.path
                if path.is_symlink() and not path.resolve().is_relative_to((scratch / role).resolve()):
                    raise UsageError(f"no file {meaning.path!r}")  # only the working tree has it
                side = _from_file(then, stack_then, meaning, files)
        else:
            side = _from_file(project, model, meaning, files)
        stack = additions.added(side.stack, more, project.root, side.project.root)
        resolved.append(replace(side, stack=_as_asked(request, stack)))
    if len(resolved) == 1:
        return resolved
    old, new = resolved
    if old.stack.accelerator != new.stack.accelerator:
        raise UsageError("OLD and NEW are on different accelerators; run both, and use `compare`")
    return (
        [old, replace(new, stack=new.stack.variant(f"{new.stack.name}+new"))]
        if old.stack.id == new.stack.id
        else resolved
    )


def default_sides(request: Request, project: Project) -> list[ProjectStack]:
    """The matrix's default stacks that have a device here, or else the Python on PATH, with nothing added to it."""
    stacks = list({session.stack.id: session.stack for session in project.sessions if session.default}.values())
    here = [stack for stack in stacks if stack.accelerator.name in ("cpu", accelerator_here())] or stacks
    chosen = [
        additions.added(stack, request.added, project.root, project.root)
        for stack in here or [_in_use(request, project)]
    ]
    return [ProjectStack(project, _as_asked(request, stack)) for stack in chosen]


def _in_use(request: Request, project: Project) -> Stack:
    """The environment whose program the command names by its path, or else the first on PATH that can train."""
    program = Path(next((word for word in request.script if not script.ASSIGNMENT.fullmatch(word)), ""))
    if program.parent.name == "bin" and (program.parent / "python").exists():
        return _environment(str(program.parents[1]), project)
    needs_deepspeed = not request.script or any(map(is_zero, request.stages or [likely_stage(project.matrix)]))
    needed = ["torch", "deepspeed"] if needs_deepspeed else ["torch"]
    wanted = _bare_stack(project.matrix, ON_PATH, (), schema.StackSection(inherit=needed))
    try:
        python = pythons.find_host(wanted, project.root, os.environ).python.path
    except Unavailable:
        advice = "activate the environment that you train in, or name it or a requirements file as SIDE"
        lacking = "torch and DeepSpeed" if needs_deepspeed else "torch"
        raise UsageError(f"no Python on PATH has {lacking}; {advice}") from None
    return _bare_stack(project.matrix, ON_PATH, (), schema.StackSection(environment=str(python)))


def _environment(path: str, project: Project) -> Stack:
    relative = os.path.relpath(os.path.abspath(path), project.root)
    written = os.path.abspath(path) if relative.startswith("..") else f"./{relative}"
    return _bare_stack(project.matrix, written, (), schema.StackSection(environment=written))


def _as_asked(request: Request, stack: Stack) -> Stack:
    chosen = [f"{name}-{value}" for name in ("ranks", "steps", "python") if (value := getattr(request, name))]
    chosen += [name for name, is_chosen in (("as-is", request.as_is), ("small", request.small)) if is_chosen]
    if chosen or (request.script and not stack.trial):
        stack = stack.variant("+".join([stack.name, *(chosen or ["script"])]))
    if request.python:
        stack = replace(
            stack, levels=(stack.levels[0].model_copy(update={"python": request.python}), *stack.levels[1:])
        )
    return stack


def _named(text: str, project: Project) -> Stack | StackAtRef | File:
    stacks = [stack for stack in project.stacks if text in (stack.name, str(stack.id))]
    if len(stacks) > 1:
        raise UsageError(f"{text!r} is ambiguous; write {' or '.join(str(stack.id) for stack in stacks)}")
    if stacks:
        return stacks[0]
    typed, _, extras = requirement_files.named_file(text)
    place = Path(typed)
    if any((place / "bin" / name).exists() for name in ("python", "python3")) or _is_python(place):
        return _environment(text, project)
    if place.is_file():
        return File(os.path.relpath(place.absolute().parent.resolve() / place.name, project.root), extras=extras)
    ref, colon, path = text.partition(":")
    path, _, extras = requirement_files.named_file(path)
    if not (ref and colon and path):
        if place.is_dir():
            raise UsageError(f"the folder {text!r} is no environment; name a requirements file or pyproject.toml in it")
        near = [*(stack.name for stack in project.stacks), *map(str, place.parent.glob("*.txt"))]
        kinds = "no stack, no file, no environment and no REF:PATH"
        raise UsageError(f"{text!r} is {kinds}{suggest(text, near) if near else ''}")
    repository = top_level(project.root)
    if repository is None:
        raise UsageError(f"{text!r} names a git ref, but {project.root} is in no repository")
    for stack in project.stacks:
        if path in (stack.name, str(stack.id)) and not Path(path).is_file():
            return StackAtRef(stack, ref)
    start = Path.cwd() if path.startswith(("./", "../")) else repository  # as git reads it
    return File(os.path.relpath(start / path, project.root), ref, extras)


def _is_python(path: Path) -> bool:
    return bool(re.fullmatch(r"python[\d.]*", path.name)) and path.is_file()


def _entry_for(project: Project, stack: Stack, file: File) -> str | None:
    """The entry of the stack's `install` through which it reads that file."""
    path = Path(os.path.normpath(project.root / file.path))
    entries = file_entries(stack.levels[0].install)
    return next((entry for entry in entries if path in project.matrix.listings[entry].files), None)


def _stack_that_reads(project: Project, files: Sequence[File]) -> Stack | None:
    """The matrix's stack that installs one of these files. Both sides take their settings from it."""
    stacks = [stack for file in reversed(files) for stack in project.stacks if _entry_for(project, stack, file)]
    return min(stacks, key=lambda stack: stack.accelerator.name != accelerator_here(), default=None)


def _from_file(project: Project, model: Stack | None, file: File, files: Sequence[File]) -> ProjectStack:
    name = f"{file.ref}:{file.path}" if file.ref else f"./{file.path}"
    if file.extras:
        name += f"[{','.join(file.extras)}]"
    if model and _entry_for(project, model, file) and not file.extras:
        return ProjectStack(project, model.variant(name) if file.ref else model)
    matrix = project.matrix
    # This file takes the place of the other side's, if the stack lists that; or else of its whole `install`.
    entry = next(filter(None, (model and _entry_for(project, model, other) for other in files)), None)
    entry = entry or next(file_entries(model.levels[0].install if model else []), None)
    stated = requirement_files.reference(entry) if entry else None
    listing = requirement_files.read(
        Reference(file.path, bool(stated and stated.constraint), file.extras or (stated.extras if stated else ())),
        project.root,
    )
    steps = steps_of(
        model.levels[0].install if model and entry else [name], {**matrix.listings, entry or name: listing}
    )
    if model:
        return ProjectStack(project, replace(model.variant(name), install_steps=steps))
    return ProjectStack(project, _bare_stack(matrix, name, steps, schema.StackSection()))


def _bare_stack(matrix: Matrix, name: str, steps: Steps, written: schema.StackSection) -> Stack:
    """One that matrix.yaml doesn't have, on this machine's accelerator."""
    accelerator = accelerator_here()
    levels = (written, matrix.file.accelerators.get(accelerator) or schema.AcceleratorSection(), matrix.file)
    return Stack(ACCELERATORS[accelerator], name, levels, steps, trial="upgrade")


@contextmanager
def _at_ref(
    request: Request, present: Project, model: Stack | None, ref: str, tree: Path
) -> Iterator[tuple[Project, Stack | None]]:
    """The project as it was at that ref, and its own version of `model`. An error inside says where it is."""
    repository = top_level(present.root)
    assert repository is not None
    check_out(repository, ref, tree, left_out=present.results)
    root = tree.resolve() / present.root.relative_to(repository)
    root.mkdir(parents=True, exist_ok=True)
    path = root / present.matrix.path.name
    try:
        project = project_at(request, path, present.results) if path.exists() else None
        # A pull request may add matrix.yaml itself, a workload or a stack.
        if not (project and _defines(project, present, model, request)):
            path.unlink(missing_ok=True)
            if present.matrix.path.exists():
                shutil.copy(present.matrix.path, path)
            try:
                project = project_at(request, path, present.results)
            except UsageError:  # a new workload's files are new too, but the others can still be compared
                if not (project and _has_stack(project, model)):
                    raise
        yield project, next((stack for stack in project.stacks if model and stack.id == model.id), None)
    except UsageError as error:
        raise UsageError(f"at {ref}: {str(error).replace(f'{root}/', '')}") from None


def _has_stack(project: Project, model: Stack | None) -> bool:
    return model is None or any(stack.id == model.id for stack in project.stacks)


def _defines(project: Project, present: Project, model: Stack | None, request: Request) -> bool:
    wanted = set(request.workloads or present.default_workloads)
    return _has_stack(project, model) and wanted <= project.matrix.workloads.keys()
