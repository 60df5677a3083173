"""Looks a side, a matrix's cells or an upgrade's runs up in the catalogue of known faults. It installs nothing."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from zeromatrix.actions.sides import additions
from zeromatrix.actions.sides.naming import sides
from zeromatrix.actions.sides.request import Request
from zeromatrix.base import locks
from zeromatrix.base.errors import Unavailable, UsageError
from zeromatrix.cells.project import Project
from zeromatrix.environment import pythons
from zeromatrix.experiments.spec import Measured
from zeromatrix.faults import catalogue, matching, versions
from zeromatrix.faults.matching import FaultChange, FaultReport
from zeromatrix.faults.training import STAGE, TrainingTraits
from zeromatrix.faults.versions import Held
from zeromatrix.kinds.module import ModuleTask
from zeromatrix.kinds.script import ScriptTask
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.matrix import ds_config, requirements
from zeromatrix.matrix.load import Matrix, load, read_config
from zeromatrix.matrix.packages import Package, Steps
from zeromatrix.protocol.stages import is_zero
from zeromatrix.tasks.stack import Stack

BARE_RELEASE = re.compile(r"v?\d+\.\d+[\w.+]*")


def of_side(side: str, config: Path | None, matrix: Path) -> FaultReport:
    if Path(side).suffix.lower() in ds_config.SUFFIXES:
        raise UsageError(f"name the releases before the config, as in: zeromatrix faults requirements.txt {side}")
    written = None if config is None else _config(config)
    held = _held_by_side(side, matrix)
    training = (
        TrainingTraits() if written is None else TrainingTraits.of_config(written, accelerate="accelerate" in held)
    )
    return matching.report(catalogue.shipped(), held, training)


def of_tasks(project: Project, tasks: Sequence[TrainingTask]) -> list[tuple[TrainingTask, FaultReport]]:
    """For the cells of one stack that train with DeepSpeed, if the stack names anything that the catalogue knows."""
    reports, held = [], dict[Steps, dict[str, Held]]()
    for task in (task for task in tasks if is_zero(task.stage)):
        if task.install_steps not in held:
            held[task.install_steps] = _held(task.stack, task.install_steps, project.root)
        if releases := held[task.install_steps]:
            reports.append((task, matching.report(catalogue.shipped(), releases, _planned(task, releases))))
    return reports


def of_upgrade(olds: Sequence[Measured], news: Sequence[Measured]) -> list[FaultChange]:
    """A fault that several rows meet is given once, from a row in which it is certain if there is one."""
    known, fault_changes = catalogue.shipped(), list[FaultChange]()
    for both in zip(olds, news, strict=True):
        held = [versions.installed(known, side.packages) for side in both]
        # A side that crashed has no settings, and the other's show the same training.
        ran = next((side for side in reversed(both) if len(side.result.conditions_of("setting")) > 1), None)
        settings = ran.result.conditions_of("setting") if ran else {}
        if not is_zero(both[0].task.stage):
            training = TrainingTraits.without_deepspeed()
        elif ran and STAGE in settings:
            training = TrainingTraits.of_run(settings, ran.result.row.ranks)
        else:
            training = _planned(both[0].task, held[0])
        fault_changes += matching.changes(*(matching.report(known, releases, training) for releases in held))
    fault_changes.sort(key=lambda change: (change.hit.applies != "yes", change.change))
    first: dict[object, FaultChange] = {}
    for change in fault_changes:
        first.setdefault((change.change, change.hit.fault), change)
    return list(first.values())


def _config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UsageError(f"{path}: no such file")
    config, _ = read_config(path, Path.cwd(), for_script=True)
    # Any other JSON would pass for ZeRO-0 in fp32, which has few faults.
    if not config.keys() & {*ds_config.TELLING_KEYS, "bf16", "fp16"}:
        raise UsageError(f"{path} is no DeepSpeed config: it has no zero_optimization, batch size, bf16 or fp16")
    return config


def _planned(task: TrainingTask, held: Mapping[str, Held]) -> TrainingTraits:
    assert isinstance(task, ModuleTask | ScriptTask)
    if isinstance(task, ModuleTask):
        return TrainingTraits.of_config(task.ds_config, task.world)
    # A script's command, or the script itself, may name a config that matrix.yaml doesn't.
    if task.ds_config is None:
        return TrainingTraits(stage=task.stage if isinstance(task.stage, int) else None)
    return TrainingTraits.of_config(task.ds_config, accelerate="accelerate" in held)


def _held_by_side(side: str, matrix: Path) -> dict[str, Held]:
    project = Project.of(load(matrix) if matrix.exists() else Matrix.bare(matrix), None)
    words = additions.words_of(side)
    is_named = os.path.exists(words[0]) or any(words[0] in (stack.name, str(stack.id)) for stack in project.stacks)
    if not is_named and (typed := _typed([side]) or _typed(words)):
        return versions.required(catalogue.shipped(), (typed,), Path.cwd())
    with locks.scratch_folder() as scratch:
        (stacks,) = sides(Request(matrix), [side], project, scratch)
        return _held(stacks.stack, stacks.stack.install_steps, stacks.project.root)


def _typed(words: Sequence[str]) -> tuple[Package, ...]:
    """The requirements that SIDE spells out, if it does. A bare release is DeepSpeed's."""
    try:
        typed = [requirements.parse(f"deepspeed=={word}" if BARE_RELEASE.fullmatch(word) else word) for word in words]
    except ValueError as error:
        if words[0].lower().startswith("deepspeed=") and len(words[0].split()) == 1:
            raise UsageError(str(error)) from None
        return ()
    known = catalogue.shipped().packages
    # A misspelt file or stack also reads as the name of a package.
    is_meant = all(word.name in known or word.specifier for word in typed) and any(word.name in known for word in typed)
    return tuple(map(Package, typed)) if is_meant else ()


def _held(stack: Stack, steps: Steps, root: Path) -> dict[str, Held]:
    """What is installed over an environment replaces its own, unless the environment meets that requirement."""
    known = catalogue.shipped()
    wanted = versions.required(known, (tuple(map(Package, stack.inherit or [])), *steps), root)
    if stack.inherit is None:
        return wanted
    try:
        host = pythons.find_host(stack, root, os.environ).versions
    except Unavailable:
        if stack.levels[0].environment:
            raise
        return wanted  # an image that is not this machine
    asked = [package.requirement for step in steps for package in step]
    kept = {
        name: version
        for name, version in host.items()
        if all(not package.location and package.allows(version) for package in asked if package.package(root) == name)
    }
    return wanted | versions.installed(known, kept)
