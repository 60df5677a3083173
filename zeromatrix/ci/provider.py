"""What every CI provider's file is made of. It is built as data, so that the user's text is quoted as YAML needs."""

import os
import shlex
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import yaml

from zeromatrix.base.errors import UsageError
from zeromatrix.base.secrets import VARIABLE, with_variables_for_secrets
from zeromatrix.cells.project import Project
from zeromatrix.ci.jobs import StackJob, jobs, own_files
from zeromatrix.matrix.schema import python_specifier

MARK = "# Written by `zeromatrix ci"
PYTHONS = ("3.11", "3.12", "3.10", "3.13", "3.14", "3.9")
DEFAULT_MINUTES = 180


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, style="|" if "\n" in data else None)


_Dumper.add_representer(str, _Dumper.represent_str)


class Provider(ABC):
    """Each has a plan job, a job for each stack, perhaps its `upgrade`, a merge job, and a last one to require."""

    # From the top of the repository.
    path: ClassVar[str]
    # The options of `zeromatrix ci` that write it.
    options: ClassVar[str]
    # Where a job installs zeromatrix, as a shell spells it.
    home: ClassVar[str]
    most_stacks: ClassVar[int]

    def __init__(self, project: Project, root: Path, requirement: str) -> None:
        """`root` is the top of the repository, and `requirement` installs zeromatrix."""
        self.project, self.root, self.jobs = project, root, jobs(project)
        if not 0 < len(self.jobs) <= self.most_stacks:
            raise UsageError(
                f"a workflow takes 1 to {self.most_stacks} stacks, not {len(self.jobs)}; see ci.accelerators"
            )
        self.matrix, self.results = (os.path.relpath(path, root) for path in (project.matrix.path, project.results))
        if self.results.startswith(".."):
            raise UsageError(f"a workflow needs its results folder inside the repository, not {project.results}")
        options = [] if self.matrix == "matrix.yaml" else ["--matrix", self.matrix]
        if project.results != project.root / "results":
            options += ["--results", self.results]
        self.zeromatrix = " ".join([f'"{self.home}/bin/zeromatrix"', *map(shlex.quote, options)])
        requirement = with_variables_for_secrets(requirement, "ZEROMATRIX_INSTALL_TOKEN")
        self.install_secrets = list(dict.fromkeys(VARIABLE.findall(requirement)))
        self.installing = [
            f'python3 -m venv --clear "{self.home}"',
            f'"{self.home}/bin/python" -m pip install {_shell_word(requirement)}',
        ]

    @abstractmethod
    def document(self) -> dict[str, Any]: ...

    def advice(self) -> list[str]:
        """What the user must still do by hand."""
        return [f"Add the secret {name}, for the address that zeromatrix comes from." for name in self.install_secrets]

    def render(self) -> str:
        header = f"{MARK} {self.options}`. Change matrix.yaml and run that again, rather than editing this file.\n"
        return header + yaml.dump(self.document(), Dumper=_Dumper, sort_keys=False, width=1000, allow_unicode=True)

    def run_command(self, job: StackJob) -> str:
        return f"{self.zeromatrix} {shlex.join(['run', '-j', 'auto', *job.sessions])}"

    def watched_paths(self) -> list[str] | None:
        """The union of the jobs' filters, or None if a job has none. The plan job applies each one's own."""
        filters = [job.stack.ci.paths for job in self.jobs]
        if None in filters:
            return None
        paths = [path for patterns in filters for path in patterns or [] if not path.startswith("!")]
        return list(dict.fromkeys([*paths, self.path, *own_files(self.project, self.root)]))


def _shell_word(text: str) -> str:
    """Quoted, but so that the shell fills in each `${VAR}`."""
    parts = VARIABLE.split(text)
    return "".join(f'"${{{part}}}"' if at % 2 else shlex.quote(part) for at, part in enumerate(parts) if part)


def python_for(job: StackJob) -> str:
    wanted = python_specifier(job.stack.settings.python or "3")
    return next((each for each in PYTHONS if wanted.contains(f"{each}.99")), str(job.stack.settings.python))
