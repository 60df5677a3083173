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
from zeromatrix.kinds.conditions import FollowedCommands
from zeromatrix.model.records import Row
from zeromatrix.probing.rig import Rig
from zeromatrix.probing.supervise import Ending
from zeromatrix.protocol.adaptations import Obstacles
from zeromatrix.protocol.blame import MENTIONS_CUDA, NOT_THE_STACK, cause_of, kernel_named
from zeromatrix.protocol.changes import RESUMED
from zeromatrix.protocol.jobs import CommandJob, ScriptJob
from zeromatrix.protocol.launching import Followed, RankCommand

# A shell's codes for a program that is missing or can't be run.
NO_PROGRAM = (126, 127)
OF_TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_RESTART_COUNT": "0", "TORCHELASTIC_MAX_RESTARTS": "0"}


def follow(rig: Rig, job: ScriptJob, timeout: float, known: FollowedCommands) -> RankCommand | Row:
    """Gives the row if the command doesn't get that far. What it has written is in the job's sandbox afterwards."""
    finds_its_saves = job.own_saves and RESUMED in job.changes  # and may do something else for that
    key = repr([job.command, job.variables, job.adapting.device])
    if key in known.found and not finds_its_saves:
        rank_command, written = known.found[key]
        shutil.copytree(written, job.sandbox.upper, symlinks=True, dirs_exist_ok=True)
        return rank_command
    temporary = mkdtemp(dir=known.folder)
    folders = list(map(str, rig.environment.program_folders))
    following = CommandJob(
        task="command",
        accelerator=rig.device,
        ranks=1,
        command=job.command,
        variables=job.variables,
        sandbox=job.sandbox,
        program_folders=folders,
        temporary=temporary,
        adapting=job.adapting,
    )
    ending = rig.run(following, "cell", timeout)
    followed = Followed.read(ending.folder)
    if ending.status != "passed" or followed is None:
        return rig.row(ending).changed(status="error")
    if followed.found is None:
        return _row_without_ranks(rig.row(ending), followed, ending)
    rank_command = replace(followed.found, variables=_for_ranks(followed.found.variables, followed.found.launcher, rig))
    remember_arguments(rank_command.words)
    rig.log.write(f"{rank_command.launcher or 'the command'} would start: python {shlex.join(rank_command.words)}")
    if not finds_its_saves:
        written = Path(mkdtemp(dir=known.folder))
        shutil.copytree(job.sandbox.upper, written, symlinks=True, dirs_exist_ok=True)
        known.found[key] = rank_command, written
    return rank_command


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
    status = "failed" if is_the_stack else "error"
    return row.changed(status=status, phase="init", error=one_line(error), cause=cause_of(said) or "not started")


def obstacles(failure: Row, files: Sequence[Path]) -> Obstacles:
    """Of a command that has ended before its launcher. `files` are those that it names."""
    scripts = [file.read_text("utf-8", "replace") for file in files if file.suffix == ".py"]
    return Obstacles(
        script_has_started=True,
        mentions_cuda=any(map(MENTIONS_CUDA.search, [failure.error, *scripts])),
        kernel=kernel_named(failure.error),
    )


def for_its_ranks(job: ScriptJob, rank_command: RankCommand, restart_words: Sequence[str]) -> ScriptJob:
    """`restart_words` go to the ranks themselves, as a shell script need not pass its arguments on."""
    script = Path(rank_command.words[1] if rank_command.words[0] == "-m" else rank_command.words[0]).name
    start = f"{rank_command.launcher} would start {script}" if rank_command.launcher else f"{script} starts to train"
    remarks = [f"the command was followed to where {start}, and no further", *rank_command.remarks]
    return replace(
        job,
        command=[*rank_command.words, *restart_words],
        folder=rank_command.folder,
        remarks=[] if rank_command.from_a_function else remarks,
        is_parent_first=rank_command.from_a_function,
    )
