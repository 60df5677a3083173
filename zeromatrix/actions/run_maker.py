"""Makes and stores the runs that experiments ask for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from zeromatrix.actions.recording import say_result, store
from zeromatrix.actions.task_run import Installing, TaskRun
from zeromatrix.base import interrupts, locks
from zeromatrix.base.log import Log
from zeromatrix.base.text import counted
from zeromatrix.experiments.runs import Order, Packages, Runs
from zeromatrix.experiments.spec import Side
from zeromatrix.model.records import Result
from zeromatrix.pages import names
from zeromatrix.pages.terminal import Terminal, on_github
from zeromatrix.store import runs as run_folders


@dataclass
class RunMaker:
    terminal: Terminal
    installing: Installing = field(default_factory=Installing)
    # The sides for which the indexes are asked whether what is unpinned has newer releases.
    resolving: set[Side] = field(default_factory=set)

    def __call__(self, order: Order) -> tuple[Result, Packages]:
        project, task, terminal = order.side.project, order.task, self.terminal
        installing = replace(self.installing, resolve=order.side in self.resolving)
        if task.changes:  # it must have the very packages of the run that it is compared with
            installing = Installing(reuse=True)
        name = names.run(order.side.task.key, order.side.task.stack.trial, task.changes)
        left = f" (at least {counted(order.runs_left, 'run')} left)" if order.runs_left else ""
        start, log = run_folders.Start.beginning(project.results), Log()
        with terminal.progress(name + left) as progress:
            running = TaskRun(project, task, installing, log, progress)
            result = running.run()
        self.resolving.discard(order.side)
        say_result(terminal, result, name)
        if result.row.status != "skipped":
            if on_github():
                terminal.folded(f"Log of {name}", log.text())
            (row,) = store(project, start, [result], {task.name: running.report}, log, terminal)
            result = result._replace(row=row)
        interrupts.check()
        return result, running.report.get("packages", {})


@contextmanager
def command_runs(
    maker: RunMaker, *, resume: bool = False, hastens_products: bool = False
) -> Iterator[tuple[Runs, Path]]:
    """The runs of one command, with the scratch folder that holds what they hand each other."""
    with locks.scratch_folder() as scratch:
        yield Runs(maker, scratch, resume=resume, hastens_products=hastens_products), scratch
