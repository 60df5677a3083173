"""A shell or a command in a stack's environment, with the variables that a cell gets."""

import shlex
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from zeromatrix.actions.building import environment_of
from zeromatrix.base import interrupts, locks
from zeromatrix.base.errors import Exit, UsageError
from zeromatrix.base.log import Log
from zeromatrix.cells.project import Project
from zeromatrix.kinds.script import ScriptTask
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.pages.terminal import Terminal
from zeromatrix.probing.leftovers import clear_node, local_folder
from zeromatrix.probing.nodes import ThisNode, read_state
from zeromatrix.probing.rig import Rig, probe_command
from zeromatrix.protocol.state import state_file
from zeromatrix.tasks.task import Session, Task


@dataclass(frozen=True)
class Inside:
    variables: dict[str, str]
    # Runs the row under the probe once more, and stores nothing. Empty for a suite, and for a command with a launcher.
    repeat: list[str]
    # What the last such run comes to.
    outcome: Callable[[], Exit]


def session_named(project: Project, name: str) -> Session:
    """A stack stands for its first session."""
    own = [each for each in project.sessions if name in (each.stack.name, str(each.stack.id))]
    sessions = own or project.select([name] if name else [])
    if len(stacks := list(dict.fromkeys(str(each.stack.id) for each in sessions))) != 1:
        raise UsageError(f"name one stack or session, such as {' or '.join(stacks[:3]) or 'those of `list`'}")
    return sessions[0]


@contextmanager
def inside(project: Project, task: Task, terminal: Terminal) -> Iterator[Inside]:
    """Provides the task's environment. No device is leased, so a command there sees all that the user does."""
    with ExitStack() as held:
        with interrupts.deferred(), terminal.progress(str(task.stack.id)) as progress:
            environment = held.enter_context(environment_of(project, task, progress))
        scratch = held.enter_context(locks.scratch_folder())
        held.callback(clear_node, local_folder(scratch))
        rig = Rig(task, environment, [], scratch, Log(), lambda _: None)
        repeat = _repeat(rig, task) if isinstance(task, TrainingTask) else []
        yield Inside(rig.variables(scratch), repeat, lambda: _outcome(scratch, task.ranks))


def _outcome(folder: Path, ranks: int) -> Exit:
    """The exit code of a repeated row, from the ranks' records: the probe's own exit code is always 0."""
    states = [read_state(folder / state_file(rank)) for rank in range(ranks)]
    checked = {outcome.status for state in states for outcome in state.checks.values()} - {"skipped"}
    statuses = {*checked, *(state.status for state in states)}
    if "failed" in statuses:
        return Exit.FAILED
    return Exit.PASSED if statuses == {"passed"} else Exit.UNKNOWN


def _repeat(rig: Rig, task: TrainingTask) -> list[str]:
    if task.nodes > 1 or (isinstance(task, ScriptTask) and not task.command.is_python):
        return []
    (rig.scratch / "job.json").write_text(task.job(rig).dumps(), encoding="utf-8")
    python, *probe = probe_command(rig.environment, rig.scratch)
    port, here = ThisNode().free_port(), ["env", "-C", str(task.matrix.root)]
    if task.ranks == 1:  # without a launcher, so that a debugger has the terminal
        place = ["RANK=0", "LOCAL_RANK=0", "WORLD_SIZE=1", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={port}"]
        return [*here, *place, python, *probe]
    launcher = ["-m", "torch.distributed.run", f"--nproc_per_node={task.ranks}", f"--master_port={port}"]
    return [*here, python, *launcher, *probe]


def run(command: Sequence[str], variables: dict[str, str]) -> int:
    """Ctrl-C is the command's to handle; the environment stays in use until it ends."""
    before = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        code = subprocess.run(command, env=variables, check=False).returncode
    except FileNotFoundError:
        raise UsageError(f"no program {shlex.quote(command[0])} in the environment or on PATH") from None
    finally:
        signal.signal(signal.SIGINT, before)
    return code if code >= 0 else 128 - code
