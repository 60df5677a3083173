"""How the Pythons that a workload starts find their job, and tell it what they have come to."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Callable, NoReturn

from zeromatrix.protocol.jobs import CommandJob, Job, TrainingJob
from zeromatrix.protocol.launching import FOLLOWED, Followed, RankCommand

from ..base.imports import is_the_users
from ..base.reporter import Reporter
from .functions import Launch

VARIABLE = "ZEROMATRIX_FOLLOWING"
STARTUP = str(Path(__file__).with_name("startup"))
# In the job's folder.
EXCEPTION = "exception.txt"
OPTIONS_WITH_A_VALUE = ("-W", "-X", "--check-hash-based-pycs")
NO_COMMAND_LINE = (
    "the command trains in code after -c or on standard input, which can't be started again by itself; "
    "put that code into a file"
)


def variables_for_descendants(reporter: Reporter) -> dict[str, str]:
    own = {"folder": str(reporter.folder), "rank": reporter.rank, "process": os.getpid()}
    path = filter(None, [STARTUP, os.environ.get("PYTHONPATH")])
    return {VARIABLE: json.dumps(own), "PYTHONPATH": os.pathsep.join(path)}


class _OfACommand(Reporter):
    def abort(self, message: str) -> NoReturn:
        tell(self.folder, Followed(stop=message))
        wait_to_be_killed()


def own_job() -> tuple[CommandJob | TrainingJob, Reporter] | None:
    """The job that this Python descends from. None on a host of the script's own, which doesn't have its folder."""
    own = json.loads(os.environ[VARIABLE])
    folder = Path(own["folder"])
    if not (folder / "job.json").exists():
        return None
    job = Job.loads((folder / "job.json").read_text("utf-8"))
    assert isinstance(job, (CommandJob, TrainingJob))
    return job, (_OfACommand if isinstance(job, CommandJob) else Reporter)(folder, own["rank"], own["process"])


def descendants(mark: str) -> Iterator[tuple[Path, bytes]]:
    """Each process whose VARIABLE has that value, with all its variables."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.fsencode(mark) in (variables := (process / "environ").read_bytes()):
                yield process, variables


def tell(folder: Path, followed: Followed) -> None:
    """The first process to tell decides."""
    own = folder / f"{FOLLOWED}.{os.getpid()}"
    own.write_text(followed.dumps(), encoding="utf-8")
    with contextlib.suppress(FileExistsError):
        (folder / FOLLOWED).symlink_to(own.name)


def wait_to_be_killed() -> NoReturn:
    """If it ended, the shell would go on with what follows the training."""
    while True:
        with contextlib.suppress(BaseException):
            time.sleep(60)


def own_arguments() -> list[str]:
    """Those after `python`, as this process was started with them."""
    return os.fsdecode(Path("/proc/self/cmdline").read_bytes()).split("\0")[1:-1]


def without_options(arguments: list[str]) -> list[str]:
    """From Python's arguments, the script or module and its own; none for code after -c or on standard input."""
    words = list(arguments)
    while words and words[0].startswith("-") and not words[0].startswith(("-m", "-c")) and words[0] != "-":
        del words[: 2 if words[0] in OPTIONS_WITH_A_VALUE else 1]
    if words and words[0].startswith("-m"):
        return ["-m", *filter(None, [words[0][2:]]), *words[1:]]
    return [] if words and words[0].startswith("-") else words


class Follower:
    """Is told where ranks would start, and never returns from there."""

    def __init__(self, folder: Path, end: Callable[[], NoReturn]) -> None:
        self._folder, self._end = folder, end
        # The ranks will be started as this process was, and do the rest themselves.
        self._at_start = dict(os.environ), os.getcwd()
        self.takes_all_devices = False

    def stop(self, message: str) -> NoReturn:
        tell(self._folder, Followed(stop=message))
        self._end()

    def launches(
        self,
        launcher: str,
        arguments: list[str],
        ranks: int,
        variables: dict[str, str] | None = None,
        folder: str = "",
        *,
        from_a_function: bool = False,
    ) -> NoReturn:
        if not (words := without_options(arguments)):
            self.stop(NO_COMMAND_LINE)
        loaded = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        files = [os.path.abspath(path) for path in loaded if isinstance(path, str) and is_the_users(path)]
        ranks = 0 if self.takes_all_devices else ranks
        found = RankCommand(words, folder or os.getcwd(), {**(variables or os.environ)}, launcher, ranks, files)
        tell(self._folder, Followed(replace(found, from_a_function=from_a_function)))
        self._end()

    def launches_a_function(self, launch: Launch) -> NoReturn:
        self.launches(launch.launcher, own_arguments(), launch.ranks, *self._at_start, from_a_function=True)

    def trains_itself(self, launcher: str = "", ranks: int = 0) -> NoReturn:
        """A launcher that the probe doesn't know may have started it as one of its ranks."""
        variables, folder = self._at_start
        world = variables.get("WORLD_SIZE", "")
        self.launches(launcher, own_arguments(), ranks or (int(world) if world.isdigit() else 0), variables, folder)
