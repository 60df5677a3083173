"""What the probe learns as it follows a command to the point where its ranks would start."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

# In a rank's command line, as torchrun writes it.
LOCAL_RANK = "${local_rank}"
# While a command is followed, these variables say which GPUs are the cell's, and that `srun` or `mpirun` was called.
LEASED, SPREADER = "ZEROMATRIX_LEASED", "ZEROMATRIX_SPREADER"
# In a job's folder.
FOLLOWED = "followed.json"
# A command that starts with `python -m` and one of these is no script.
LAUNCHER_MODULES = ("torch.distributed.", "accelerate.commands.", "deepspeed.launcher.")


@dataclass(frozen=True)
class RankCommand:
    """What each rank would be started with."""

    # Those after `python`.
    words: list[str]
    folder: str = ""
    # Those that the command has changed; None for one that it has unset.
    variables: dict[str, str | None] = field(default_factory=dict)
    # Empty if the program starts to train by itself.
    launcher: str = ""
    # On all nodes; 0 if the launcher would take what the machine has.
    ranks: int = 0
    # The user's own scripts that have run on the way.
    files: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    # The ranks are calls of a function, as with mp.spawn, and `words` start their parent.
    from_a_function: bool = False


@dataclass(frozen=True)
class Followed:
    """Either a rank's command, or why there is none."""

    found: RankCommand | None = None
    # Why the probe has stopped it.
    stop: str = ""
    # Of a command that has ended by itself, with the last exception that ended one of its Pythons.
    exit_code: int = 0
    exception: str = ""

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def read(folder: Path) -> Followed | None:
        if not (folder / FOLLOWED).exists():
            return None
        fields = json.loads((folder / FOLLOWED).read_bytes())
        return Followed(**{**fields, "found": fields["found"] and RankCommand(**fields["found"])})


def of_mpirun(rank: int, local_rank: int, world: int, local_world: int) -> dict[str, str]:
    values = {"RANK": rank, "LOCAL_RANK": local_rank, "SIZE": world, "LOCAL_SIZE": local_world}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in values.items()}
