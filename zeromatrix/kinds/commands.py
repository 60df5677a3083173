"""Follows a script's command to its launcher, and gives the job that starts the launcher's ranks."""

import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

from zeromatrix.base.process import last_line
from zeromatrix.base.secrets import remember_arguments, remember_variables
from zeromatrix.base.text import one_line
from zeromatrix.environment.variables import is_for_ranks
from zeromatrix.model.records import Row
from zeromatrix.probing.rig import Rig
from zeromatrix.probing.supervise import Ending
from zeromatrix.protocol.blame import NOT_THE_STACK
from zeromatrix.protocol.jobs import CommandJob, ScriptJob
from zeromatrix.protocol.launching import Followed, RankCommand
from zeromatrix.protocol.trace import RESUMED

# A shell's codes for a program that is missing or can't be run.
NO_PROGRAM = (126, 127)
OF_TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_RESTART_COUNT": "0", "TORCHELASTIC_MAX_RESTARTS": "0"}


def follow(rig: Rig, job: ScriptJob, timeout: float) -> RankCommand | Row:
    """Gives the row if the command doesn't get that far. What it has written is in the job's sandbox afterwards."""
    finds_its_saves = job.own_saves and RESUMED in job.ways  # and may do something else for that
    key = repr([job.command, job.variables])
    if key in rig.followed and not finds_its_saves:
        found, written = rig.followed[key]
        shutil.copytree(written, job.sandbox.upper, symlinks=True, dirs_exist_ok=True)
        return found
    temporary = mkdtemp(dir=rig.scratch)
    folders = list(map(str, rig.environment.program_folders))
    own = CommandJob("command", rig.device, 1, job.command, job.variables, job.sandbox, folders, temporary)
    ending = rig.run(own, "cell", timeout)
    followed = Followed.read(ending.folder)
    if ending.status != "passed" or followed is None:
        return rig.row(ending).changed(status="error")
    if followed.found is None:
        return _row_without_ranks(rig.row(ending), followed, ending)
    found = replace(followed.found, variables=_for_ranks(followed.found.variables, followed.found.launcher, rig))
    remember_arguments(found.words)
    rig.log.write(f"{found.launcher or 'the command'} would start: python {shlex.join(found.words)}")
    if not finds_its_saves:
        written = Path(mkdtemp(dir=rig.scratch))
        shutil.copytree(job.sandbox.upper, written, symlinks=True, dirs_exist_ok=True)
        rig.followed[key] = found, written
    return found


def _for_ranks(changed: Mapping[str, str | None], launcher: str, rig: Rig) -> dict[str, str | None]:
    remember_variables({name: value for name, value in changed.items() if value})
    kept = {name: value for name, value in changed.items() if is_for_ranks(name)}
    kept |= OF_TORCHRUN if launcher == "torchrun" else {}
    if kept.get("PATH"):
        kept["PATH"] = os.pathsep.join(map(str, [*rig.environment.program_folders, kept["PATH"]]))
    return kept


def _row_without_ranks(row: Row, followed: Followed, ending: Ending) -> Row:
    said = followed.exception or last_line(ending.output)
    if followed.stop or not (followed.exit_code or followed.exception):
        error = followed.stop or f"the command ended without starting a launcher or a training; its last output: {said}"
        return row.changed(status="error", phase="init", error=one_line(error))
    is_the_stack = followed.exit_code not in NO_PROGRAM and not NOT_THE_STACK.search(said)
    error = f"the command failed before its launcher, with exit code {followed.exit_code}: {said or 'it said nothing'}"
    return row.changed(status="failed" if is_the_stack else "error", phase="init", error=one_line(error))


def for_its_ranks(job: ScriptJob, found: RankCommand, restart_words: Sequence[str]) -> ScriptJob:
    """`restart_words` go to the ranks themselves, as a shell script need not pass its arguments on."""
    script = Path(found.words[1] if found.words[0] == "-m" else found.words[0]).name
    start = f"{found.launcher} would start {script}" if found.launcher else f"{script} starts to train"
    remarks = [f"the command was followed to where {start}, and no further", *found.remarks]
    return replace(job, command=[*found.words, *restart_words], folder=found.folder, remarks=remarks)
