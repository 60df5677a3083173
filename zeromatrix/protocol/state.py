"""The state file through which a rank reports."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import Literal

from zeromatrix.protocol.adaptations import Adapted, Obstacles
from zeromatrix.protocol.blame import StopCause
from zeromatrix.protocol.checks import Outcome
from zeromatrix.protocol.measurements import SampleToken, Trained
from zeromatrix.protocol.stages import Stage

DS_REPORT = "ds_report.txt"
# The topics of notes: how the command was cut short, how its ranks and its stage were set, and what a resume lost.
COMMAND_NOTE, RANKS_NOTE, STAGE_NOTE, RESUME_NOTE = "command", "ranks", "stage", "resume"
# It trained on rows that a real run had cached, perhaps with other packages.
CACHE_NOTE = "cache"
# What became of the loop of a run that is finishing: nothing was done to it, its framework's flag was set, or it was
# still going when its time or its steps were up.
LoopEnd = Literal["untouched", "stopped", "endless"]


@dataclass
class RankState:
    """A rank rewrites its state at every change, so that a crash or a hang still says where it was."""

    beat: int = 0
    phase: str = "import"
    doing: str = "starting"
    status: Literal["passed", "failed", "error"] | None = None
    error: str = ""
    cause: StopCause = ""
    has_stepped: bool = False
    ended: float | None = None
    # The versions and the settings that really ran, by the name of their column.
    facts: dict[str, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    # The remarks that a verdict looks for, by their topic.
    notes: dict[str, str] = field(default_factory=dict)
    adaptations: dict[str, Adapted] = field(default_factory=dict)
    obstacles: Obstacles = field(default_factory=Obstacles)
    # The JIT op that is being built.
    building: str = ""
    devices_seen: int | None = None
    # The digest of each file that was imported from outside the environment.
    imports: dict[str, str] = field(default_factory=dict)
    trained: Trained | None = None
    # The stage of a script's engine, where it is not the cell's.
    other_stage: Stage | None = None
    checks: dict[str, Outcome] = field(default_factory=dict)
    loop: LoopEnd = "untouched"
    # Whether what the script saved is what it trained. None if it saved no model.
    reload: Outcome | None = None
    sample: list[SampleToken] = field(default_factory=list)
    # The checks that this rank has come to the end of, well or not.
    checks_ended: int = 0
    # The running check or test.
    item: str = ""
    # Whether that item may start a compiler, where the task knows.
    compiles: bool | None = None
    # Each op or file of a suite, with what is wrong with it.
    objections: dict[str, str] = field(default_factory=dict)


def state_file(rank: int) -> str:
    return f"rank{rank}.json"


def source_digest(source: bytes) -> str:
    """A hash of a program that ignores a byte-order mark and the kind of line ending."""
    return hashlib.sha256(source.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")).hexdigest()
