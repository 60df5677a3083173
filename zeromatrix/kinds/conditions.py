"""The settings under which a run trained, and what a comparison asked of it and handed to it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from zeromatrix.base.text import one_line
from zeromatrix.kinds.checks import over_ranks
from zeromatrix.model.records import STAGE, Condition, Result
from zeromatrix.protocol.adaptations import ADAPTATIONS, AS_IS, KERNELS, Adapted, Adapting
from zeromatrix.protocol.checks import TAKEN_CHECKPOINT
from zeromatrix.protocol.launching import RankCommand
from zeromatrix.protocol.state import RankState

# The names of the conditions of the kind "handover".
LINEAGE, CHECKPOINT, CHECKPOINT_DETAIL = "giver", "checkpoint", "checkpoint detail"
# How many ranks the command names.
LAUNCHER_RANKS = "launcher ranks"
# How the script was started, and whether it has a model of which there can be a small copy.
ADAPTING, CAN_SHRINK = "adapting", "can shrink"
# The names of the conditions of the kind "ending": a `LoopEnd`, and the outcome of loading what the script saved.
LOOP, RELOAD, RELOAD_DETAIL = "loop", "reload", "reload detail"


@dataclass(frozen=True)
class FollowedCommands:
    folder: Path
    # For each command line, what its ranks are started with, and a copy of what it wrote on its way there.
    found: dict[str, tuple[RankCommand, Path]] = field(default_factory=dict)


@dataclass(frozen=True)
class Handover:
    """What a run leaves for later ones of its command, and takes from earlier ones."""

    # The folders of its first weights and its engine's checkpoint.
    leave_in: Path | None = None
    take_from: Path | None = None
    # Stands for the runs that this one follows, so that a stored result can be matched to them.
    lineage: str = ""
    # Where the script leaves its own checkpoint, or a resumed run finds it.
    restart_in: Path | None = None
    may_shorten_epochs: bool = False
    # Shared by the runs of one side, so that its command is followed to its launcher only once.
    commands: FollowedCommands | None = None
    # Shared by all runs of a command, so that both sides get the same small copies.
    copies: Path | None = None
    # Where it leaves its batches and its generated tokens, or finds those that it is to replay.
    batches: Path | None = None
    generated: Path | None = None
    generated_by_old: Path | None = None


NO_HANDOVER = Handover()


def read(
    workload: str, states: Sequence[RankState], handover: Handover, *, launcher_ranks: int, adapting: Adapting
) -> list[Condition]:
    first = states[0]
    settings = first.trained.settings if first.trained else {}
    triples = [("setting", key, one_line(value)) for key, value in settings.items()]
    triples += [("setting", STAGE, str(first.other_stage))] if first.other_stage is not None else []
    triples += [("handover", name, value) for name, value in _of_handover(states, handover) if value]
    triples += [("handover", LAUNCHER_RANKS, str(launcher_ranks))] if launcher_ranks else []
    triples += [("handover", ADAPTING, adapting.dumps())] if adapting != AS_IS else []
    triples += [("handover", CAN_SHRINK, "yes")] if first.obstacles.can_shrink else []
    adapted = {name: adaptation for state in reversed(states) for name, adaptation in state.adaptations.items()}
    triples += [("adaptation", name, json.dumps(asdict(adaptation))) for name, adaptation in adapted.items()]
    triples += [("note", topic, one_line(note)) for topic, note in first.notes.items()]
    triples += [("ending", LOOP, first.loop)] if first.loop != "untouched" else []
    if first.reload:
        triples += [("ending", RELOAD, first.reload.status), ("ending", RELOAD_DETAIL, one_line(first.reload.detail))]
    return [
        Condition.model_validate({"workload": workload, "kind": kind, "name": name, "value": value})
        for kind, name, value in triples
    ]


def adapting_of(result: Result) -> Adapting:
    return Adapting.loads(result.conditions_of("handover").get(ADAPTING, "{}"))


def adaptations_of(result: Result) -> dict[str, Adapted]:
    stored = result.conditions_of("adaptation")
    return {name: Adapted(**json.loads(stored[name])) for name in ADAPTATIONS if name in stored}


def with_kernel_releases(result: Result, releases: Mapping[str, str]) -> Result:
    """Adds the release of each package that was replaced, which the probe can't know of one that was left out."""
    if not (adapted := adaptations_of(result).get(KERNELS)):
        return result
    replaced = {f"the release of {name}": releases.get(name, "none") for name in adapting_of(result).kernels}
    value = json.dumps(asdict(replace(adapted, originals=replaced)))
    return result._replace(
        conditions=[
            one.changed(value=value) if (one.kind, one.name) == ("adaptation", KERNELS) else one
            for one in result.conditions
        ]
    )


def _of_handover(states: Sequence[RankState], handover: Handover) -> Iterator[tuple[str, str]]:
    yield LINEAGE, handover.lineage
    if all(TAKEN_CHECKPOINT in state.checks for state in states):
        outcome = over_ranks([state.checks[TAKEN_CHECKPOINT] for state in states])
        yield CHECKPOINT, outcome.status
        yield CHECKPOINT_DETAIL, one_line(outcome.detail)
