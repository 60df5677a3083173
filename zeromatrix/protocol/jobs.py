"""What the orchestrator asks of the probe."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

from zeromatrix.protocol.adaptations import Adapting, Room
from zeromatrix.protocol.changes import RESUMED, Changes
from zeromatrix.protocol.sandbox import Sandbox
from zeromatrix.protocol.stages import Stage, is_zero

NO_BACKEND = "none"
# The variable that names a folder in which a job may leave what speeds up later ones in its environment.
BUILD_CACHE = "ZEROMATRIX_BUILD_CACHE"


@dataclass(frozen=True)
class Device:
    name: str
    device_type: str
    comm_backends: list[str]
    imports: list[str]
    hip: bool
    # For a run on the CPU of a stack that has devices: their type, which no library may find.
    hidden: str = ""


@dataclass(frozen=True)
class Job:
    # The module of tasks/ that runs it.
    task: str
    accelerator: Device
    ranks: int

    @property
    def uses_deepspeed(self) -> bool:
        return True

    def dumps(self) -> str:
        return json.dumps({"class": type(self).__name__, **asdict(self)})

    @staticmethod
    def loads(text: str) -> Job:
        fields = json.loads(text)
        for name, kind in (("accelerator", Device), ("changes", Changes), ("adapting", Adapting), ("room", Room)):
            fields |= {name: kind(**fields[name])} if fields.get(name) else {}
        if "sandbox" in fields:
            fields["sandbox"] = Sandbox.from_json(fields["sandbox"])
        job: Job = globals()[fields.pop("class")](**fields)
        return job


@dataclass(frozen=True)
class TrainingJob(Job):
    root: str
    stage: Stage
    steps: int
    backend: str
    checks: list[str]
    # The folder in which it leaves its first weights and its checkpoint, and the one from which it takes another's.
    leave_in: str
    take_from: str
    sandbox: Sandbox
    changes: Changes
    # Where the script's own checkpoint for a restart is left, or for a resumed run found.
    restart_in: str
    # It reports its first sample.
    shows_sample: bool
    adapting: Adapting

    @property
    def uses_deepspeed(self) -> bool:
        return is_zero(self.stage)


@dataclass(frozen=True)
class ModuleJob(TrainingJob):
    module: str
    builtin: bool
    dtype: str
    tolerance: float
    ds_config: dict[str, Any]
    # The keys of `zero_optimization` that were "auto", and follow from the model's hidden size.
    auto_sizes: list[str]


@dataclass(frozen=True)
class ScriptJob(TrainingJob):
    """Its `backend` is used only if the script doesn't compile."""

    # The words after `python`, and the folder that they run in.
    command: list[str]
    folder: str
    variables: dict[str, str]
    # As many as the user's command would start, or 0 if it leaves that open; None if it has not been followed.
    launcher_ranks: int | None
    # What keeps the global batch on fewer.
    accumulation_factor: int
    remarks: list[str]
    # For a script that resumes by its own arguments: the folders that it saves into, by their name under `restart_in`.
    own_saves: dict[str, str]
    # If not, a script whose engine has another stage than `stage` is ended.
    sets_stage: bool
    # How long a run that is finishing may take after its measured steps.
    ending_seconds: float
    # None if nothing is to be estimated.
    room: Room | None
    # The folder of the small copies, which all runs of a command share.
    copies: str
    # The folders in which a run leaves its batches and its generated tokens, or finds another run's.
    batches: str
    generated: str
    generated_by_old: str
    # If not, it gets no adaptation, not even one that the probe makes by itself.
    adapts: bool
    # The script starts its ranks from a function, and all before that is the work of their one parent.
    is_parent_first: bool = False
    # A restart that needs shorter epochs is left to a run that has them.
    may_shorten_epochs: bool = False

    @property
    def saves_for_restart(self) -> bool:
        return bool(self.restart_in) and RESUMED not in self.changes


@dataclass(frozen=True)
class CommandJob(Job):
    command: list[str]
    variables: dict[str, str]
    sandbox: Sandbox
    # Those that hold the stack's own programs, the foremost first.
    program_folders: list[str]
    # It outlives the job, as the ranks may read what the command has left there.
    temporary: str
    adapting: Adapting


@dataclass(frozen=True)
class ForkServerJob(Job):
    # The descriptor of the socket on which it gets its orders.
    channel: int
    backend: str
    with_deepspeed: bool

    @property
    def uses_deepspeed(self) -> bool:
        return self.with_deepspeed


LONGEST_MESSAGE = 1 << 16


@dataclass(frozen=True)
class OpsJob(Job):
    # Empty to list the ops.
    op: str


@dataclass(frozen=True)
class UnitJob(Job):
    tests: str
    paths: list[str]
    keywords: list[str]
    done: list[str]


@dataclass(frozen=True)
class FeaturesJob(Job):
    backend: str
    only: dict[str, list[str]]
    builds: bool
    cases: list[str]
    # A Trial on each line, with its name. It outlives a job that crashes or hangs.
    journal: str
