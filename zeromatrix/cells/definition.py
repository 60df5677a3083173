"""The definition of a row: a hash of all that it depends on, and of nothing of this machine."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from zeromatrix.base.files import digest
from zeromatrix.base.secrets import is_secret, without_credentials
from zeromatrix.cells.project import Project
from zeromatrix.matrix.packages import Package, options_of
from zeromatrix.matrix.requirements import Requirement
from zeromatrix.tasks.task import Session, Task

# Raise it when the probe measures differently, so that older rows go out of date.
MEASUREMENT = 1


class Definitions:
    """Reads each file once, so make a new one wherever files may have changed since."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self.contents = project.contents()

    def of(self, task: Task) -> str:
        stack = task.stack
        script = stack.own_setup_script(self._project.root)
        options = options_of(task.install_steps).with_addresses(without_credentials).lines()
        facts = {
            "measurement": MEASUREMENT,
            "accelerator": stack.accelerator.name,
            "stage": task.session.stage,
            "ranks": task.as_written().ranks,
            "install": [sorted(map(self._package, step)) for step in task.install_steps],
            "inherit": stack.levels[0].inherit,
            "env": {
                name: value and ("secret" if is_secret(name, value) else without_credentials(value))
                for name, value in task.env.items()
            },
            "python": stack.settings.python,
            "setup_script": stack.settings.setup_script,
            "open_files": stack.settings.open_files,
            **({"environment": written} if (written := stack.levels[0].environment) else {}),
            **({"nodes": task.nodes} if task.nodes > 1 else {}),
            **({"setup_script_content": self.contents.of(script)} if script else {}),
            **({"pip_options": options} if options else {}),
            # Only `upgrade` chooses its held versions. Those of other trials differ from machine to machine.
            **({"held": dict(stack.held)} if stack.held and stack.trial == "upgrade" else {}),
        }
        return digest([facts, task.facts(self.contents)])

    def _package(self, package: Package) -> str:
        wanted = package.requirement
        content = self.contents.of_package(wanted.local(self._project.root)) if wanted.path else ""
        index = self._project.matrix.index(package.index) if package.index else None
        return package.identity(content, [without_credentials(index.url), index.flat] if index else None)

    def trial(
        self, session: Session, swaps: Sequence[Requirement], kind: Literal["with", "bisect"] = "with"
    ) -> Session:
        """`session` on its stack with some requirements swapped."""
        if not swaps:
            return session
        root = self._project.root
        content = "".join(self.contents.of_package(swap.local(root)) for swap in swaps if swap.path)
        return replace(session, stack=session.stack.tried_with(swaps, root, kind, content))

    def of_base(self, task: Task) -> str:
        """A trial's row stays current for as long as the row that it varies keeps this definition."""
        return self.of(task.base()) if task.stack.base else ""
