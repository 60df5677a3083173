"""What a run started from and ran under, combined over its ranks; and what an upgrade handed to it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from zeromatrix.base.files import digest
from zeromatrix.base.text import counted, one_line, some
from zeromatrix.model.records import Condition
from zeromatrix.protocol.blame import NOT_THE_STACK
from zeromatrix.protocol.checks import TAKEN_CHECKPOINT, worst
from zeromatrix.protocol.measurements import Conditions
from zeromatrix.protocol.state import RankState

# The names of the conditions of the kind "handover".
GIVER, REPLACED, CHECKPOINT, CHECKPOINT_DETAIL = "giver", "replaced", "checkpoint", "checkpoint detail"
# The setting that is there even where the run stopped because of it.
STAGE = "zero_optimization.stage"


@dataclass(frozen=True)
class Handover:
    leave_in: Path | None = None
    take_from: Path | None = None
    # Stands for the run that this one follows, so that a stored result can be matched to it.
    giver: str = ""


NO_HANDOVER = Handover()


def read(workload: str, states: Sequence[RankState], handover: Handover) -> list[Condition]:
    ranks = [state.trained.conditions for state in states if state.trained]
    found = [*_of_training(ranks)] if len(ranks) == len(states) else []
    found += [("setting", STAGE, str(state.other_stage)) for state in states[:1] if state.other_stage is not None]
    found += [("handover", name, value) for name, value in _of_handover(states, handover) if value]
    return [
        Condition.model_validate({"workload": workload, "kind": kind, "name": name, "value": value})
        for kind, name, value in found
    ]


def _of_training(ranks: Sequence[Conditions]) -> Iterator[tuple[str, str, str]]:
    if all(rank.weights for rank in ranks):
        yield "weights", "", digest([rank.weights for rank in ranks])
    for name in ranks[0].data:
        sums = map(sum, zip(*(rank.data[name] for rank in ranks if name in rank.data), strict=False))
        yield "data", name, " ".join(f"{number:.7g}" for number in sums)
    yield "random", "", " ".join(str(sum(marks)) for marks in zip(*(rank.random for rank in ranks), strict=False))
    yield from (("setting", key, one_line(value)) for key, value in ranks[0].settings.items())


def _of_handover(states: Sequence[RankState], handover: Handover) -> Iterator[tuple[str, str]]:
    yield GIVER, handover.giver
    if replaced := list(dict.fromkeys(name for state in states for name in state.replaced)):
        yield REPLACED, f"{counted(len(replaced), 'tensor')} ({some(replaced)})"
    if all(TAKEN_CHECKPOINT in state.checks for state in states):
        outcome = worst([state.checks[TAKEN_CHECKPOINT] for state in states])
        yield CHECKPOINT, "error" if outcome.crashed and NOT_THE_STACK.search(outcome.detail) else outcome.status
        yield CHECKPOINT_DETAIL, one_line(outcome.detail)
