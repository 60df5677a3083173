"""The settings under which a run trained, and what a comparison asked of it and handed to it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from zeromatrix.base.text import one_line
from zeromatrix.kinds.checks import over_ranks
from zeromatrix.model.records import STAGE, Condition
from zeromatrix.protocol.checks import TAKEN_CHECKPOINT
from zeromatrix.protocol.state import RankState

# The names of the conditions of the kind "handover".
LINEAGE, CHECKPOINT, CHECKPOINT_DETAIL = "giver", "checkpoint", "checkpoint detail"
# The script names its own `restart` arguments, so it must save a checkpoint.
RESTART_ASKED = "restart"
# How many ranks the command names.
LAUNCHER_RANKS = "launcher ranks"


@dataclass(frozen=True)
class Handover:
    leave_in: Path | None = None
    take_from: Path | None = None
    # Stands for the runs that this one follows, so that a stored result can be matched to them.
    lineage: str = ""
    # Where the script leaves its own checkpoint, or a resumed run finds it.
    restart_in: Path | None = None
    restart_asked: bool = False


NO_HANDOVER = Handover()


def read(workload: str, states: Sequence[RankState], handover: Handover, launcher_ranks: int) -> list[Condition]:
    first = states[0]
    settings = first.trained.settings if first.trained else {}
    found = [("setting", key, one_line(value)) for key, value in settings.items()]
    found += [("setting", STAGE, str(first.other_stage))] if first.other_stage is not None else []
    found += [("handover", name, value) for name, value in _of_handover(states, handover) if value]
    found += [("handover", LAUNCHER_RANKS, str(launcher_ranks))] if launcher_ranks else []
    return [
        Condition.model_validate({"workload": workload, "kind": kind, "name": name, "value": value})
        for kind, name, value in found
    ]


def _of_handover(states: Sequence[RankState], handover: Handover) -> Iterator[tuple[str, str]]:
    yield LINEAGE, handover.lineage
    yield RESTART_ASKED, "asked" * handover.restart_asked
    if all(TAKEN_CHECKPOINT in state.checks for state in states):
        outcome = over_ranks([state.checks[TAKEN_CHECKPOINT] for state in states])
        yield CHECKPOINT, outcome.status
        yield CHECKPOINT_DETAIL, one_line(outcome.detail)
