"""What a row depends on beyond its definition.

The definition is the same on every machine, as a merge job needs. So a variable's value, a secret, a file that git
ignores and whatever the probe imported are stored with the run, and compared wherever this machine has them.
"""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from zeromatrix.base.files import digest
from zeromatrix.base.secrets import VARIABLE, is_secret, names_a_secret, slow_digest, without_credentials
from zeromatrix.model.records import Input
from zeromatrix.tasks.sources import Contents
from zeromatrix.tasks.task import PresentInput, Task

# These say where a run is, not what it does, and a merge job has them too.
OF_THE_MACHINE = re.compile(
    r"HOME|USER|LOGNAME|HOSTNAME|PWD|TMPDIR|VIRTUAL_ENV|CONDA_PREFIX|PATH|CPATH|(LD_)?LIBRARY_PATH|PYTHONPATH"
    r"|(XDG|SLURM|RUNNER|GITHUB|CI)_\w+"
)
WORDINGS = {"variable": "${{{}}}", "ignored files": "a git-ignored file under {}", "environment": "a package in {}"}


def _variables(task: Task) -> set[str]:
    # Which password opens an address makes no difference to what comes from it.
    in_addresses = VARIABLE.findall(" ".join(map(without_credentials, task.addresses)))
    settings = [
        *filter(None, task.env.values()),
        task.stack.settings.setup_script or "",
        task.stack.levels[0].environment or "",
        *task.templates(),
    ]
    names = VARIABLE.findall(" ".join(map(without_credentials, settings)))
    names += [name for name in in_addresses if not names_a_secret(name)]
    return {name for name in names if not OF_THE_MACHINE.fullmatch(name)}


def present(task: Task, contents: Contents) -> Iterator[PresentInput]:
    for name in sorted(_variables(task)):
        if value := os.environ.get(name):
            hashed = slow_digest(name, without_credentials(value))
            yield PresentInput(
                Input(workload=task.name, kind="variable", name=name, digest=hashed), not names_a_secret(name)
            )
    for name, written in task.env.items():
        if written and is_secret(name, written):
            yield PresentInput(
                Input(workload=task.name, kind="secret", name=name, digest=slow_digest(name, written)), False
            )
    if (python := task.stack.environments_python(contents.root)) and python.exists():
        name = task.stack.levels[0].environment or ""
        yield PresentInput(Input(workload=task.name, kind="environment", name=name, digest=_packages_digest(python)))
    yield from task.inputs(contents)


def _packages_digest(python: Path) -> str:
    """By the names of their metadata's folders, which is quick. A virtual environment may see its base's too."""
    prefixes = {python.parents[1], python.resolve().parents[1]}
    settings = python.parents[1] / "pyvenv.cfg"
    if settings.exists() and not re.search(rb"system-site-packages\s*=\s*true", settings.read_bytes()):
        prefixes = {python.parents[1]}
    patterns = [f"{local}lib/python3*/*-packages/*.*-info" for local in ("", "local/")]
    return digest(sorted(found.name for prefix in prefixes for each in patterns for found in prefix.glob(each)))


def changed(task: Task, stored: Sequence[Input], contents: Contents) -> str:
    """Names the first input that is not as a run stored it; empty if all are."""
    digests = {(each.kind, each.name): each.digest for each in stored}
    for now, required in present(task, contents):
        if digests.get((now.kind, now.name), None if required else now.digest) != now.digest:
            return WORDINGS.get(now.kind, "{}").format(now.name)
    for each in stored:
        compared = each.kind == "project file" or (each.kind == "local file" and (contents.root / each.name).exists())
        if compared and contents.of(contents.root / each.name) != each.digest:
            return each.name
    return ""
