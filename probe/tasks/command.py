"""Runs a user's command in a sandbox until it would start its ranks, and kills it there."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from zeromatrix.protocol.jobs import CommandJob
from zeromatrix.protocol.launching import FOLLOWED, LEASED, Followed, RankCommand
from zeromatrix.protocol.sandbox import Topic

from .. import frameworks
from ..base.reporter import Reporter
from ..base.stops import NotMeasured
from ..launching import following, programs
from ..sandbox.entry import sandboxed

POLL_SECONDS = 0.1


def run(job: CommandJob, reporter: Reporter) -> None:
    folder = reporter.folder
    reporter.publish(phase="init", doing="following the command to its launcher")
    with sandboxed(job.sandbox, reporter, spares_the_rank=True) as guards:
        frameworks.guard(guards)
        del os.environ["RANK"]
        ours = {**following.variables_for_descendants(reporter), "TMPDIR": job.temporary}
        ours[LEASED] = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        ours |= programs.provide(folder, job.program_folders, ours[following.VARIABLE])
        command = _started(job, {**os.environ, **job.variables, **ours}, folder)
        followed = _outcome(command, folder, ours[following.VARIABLE])
        with contextlib.suppress(ProcessLookupError):
            os.killpg(command.pid, signal.SIGKILL)  # all at once, so that no shell sees its child end
        if followed.found:
            followed = Followed(_for_the_ranks(followed.found, folder))
        (folder / FOLLOWED).unlink(missing_ok=True)
        following.tell(folder, followed)


def _started(job: CommandJob, variables: dict[str, str], folder: Path) -> subprocess.Popen[bytes]:
    program, *arguments = job.command
    named = Path(job.sandbox.project, program)
    if named.parent.name == "bin" and (folder / programs.PROGRAMS / named.name).exists():
        program = named.name  # another environment's
    if "PYTHONPATH" in job.variables:
        variables["PYTHONPATH"] = f"{following.STARTUP}{os.pathsep}{job.variables['PYTHONPATH']}"
    try:
        return subprocess.Popen([program, *arguments], env=variables, cwd=job.sandbox.project, start_new_session=True)
    except FileNotFoundError:
        raise NotMeasured(
            f"the environment has no program {program!r}, and neither has PATH; install its package"
        ) from None
    except OSError as error:
        raise NotMeasured(f"{program} can't be started: {error.strerror}") from None


def _outcome(command: subprocess.Popen[bytes], folder: Path, mark: str) -> Followed:
    """A script may leave its launcher running in the background, and end."""
    while True:
        code, running = command.poll(), dict(following.descendants(mark))
        if followed := Followed.read(folder):
            return followed
        if python := next(filter(None, (_unfollowed_python(*each) for each in running.items())), ""):
            advice = "call `python` or the launcher by its name alone"
            return Followed(
                stop=f"the command starts {python} with a PYTHONPATH of its own, which can't be followed; {advice}"
            )
        if code or (code == 0 and not running):
            raised = folder / following.EXCEPTION
            return Followed(exit_code=code, exception=raised.read_text("utf-8") if raised.exists() else "")
        time.sleep(POLL_SECONDS)


def _unfollowed_python(process: Path, variables: bytes) -> str:
    with contextlib.suppress(OSError):
        if os.fsencode(following.STARTUP) not in variables and b"libtorch" in (process / "maps").read_bytes():
            return os.fsdecode((process / "cmdline").read_bytes().partition(b"\0")[0])
    return ""


def _for_the_ranks(found: RankCommand, folder: Path) -> RankCommand:
    """Without what the probe has added, and with only the variables that the command has changed."""
    theirs = dict(found.variables)
    for name, ours in (("PYTHONPATH", following.STARTUP), ("PATH", str(folder / programs.PROGRAMS))):
        entries = [each for each in (theirs.get(name) or "").split(os.pathsep) if each and each != ours]
        # The packages that the command has added are another environment's. Those of `module load` were there before.
        before = os.environ.get(name, "").split(os.pathsep)
        entries = [entry for entry in entries if entry in before or not entry.rstrip("/").endswith("-packages")]
        theirs[name] = os.pathsep.join(os.path.join(found.folder, each) for each in entries) or None
    changed = {name: theirs.get(name) for name in {*theirs, *os.environ} if theirs.get(name) != os.environ.get(name)}
    return replace(
        found,
        words=[_in_the_stack(found.words[0]), *found.words[1:]],
        variables={name: value for name, value in sorted(changed.items()) if name not in (following.VARIABLE, LEASED)},
        files=[*found.files, *programs.sourced(folder)],
        remarks=Topic.REMARKS.entries(folder),
    )


def _in_the_stack(script: str) -> str:
    """A program of another environment names that environment's copy of its script."""
    _, installed, inner = script.rpartition("-packages/")
    if not installed:
        return script
    for site in sys.path:
        if os.path.isfile(own := os.path.join(site, inner)):
            return own
    raise NotMeasured(f"the command trains with {inner} of another environment, and the one under test doesn't have it")
