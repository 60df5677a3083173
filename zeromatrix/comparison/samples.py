"""Do two runs give their models the same samples?"""

from dataclasses import dataclass

import numpy as np

from zeromatrix.comparison.statements import Difference, Doubt, Link, Position
from zeromatrix.comparison.trace import Array, EngineTrace, trace_of
from zeromatrix.model.reasons import Reason
from zeromatrix.model.records import Result
from zeromatrix.protocol.trace import DESCRIBING

# Values that only round differently stay within this.
VALUES_TOLERANCE = 5e-3
# Edited samples have much the same tokens as before, and other samples don't.
LEAST_CORRELATION = 0.7


@dataclass(frozen=True)
class OtherInput:
    name: str
    step: int
    # They are other samples, and not the same ones edited.
    is_reordered: bool
    # The same tensors hold other tokens, which no change of form explains.
    is_certain: bool

    @property
    def position(self) -> Position:
        return Position(self.step, Link.INPUT)

    def as_difference(self) -> Difference:
        what = "different samples" if self.is_reordered else "different values for the same samples"
        return Difference("data", self.name, self.position, f"at step {self.step} the input {self.name} has {what}")

    def as_doubt(self) -> Doubt:
        text = (
            f"from step {self.step} on the input {self.name} has different samples, as when two releases shuffle "
            "differently; turn shuffling off to compare them"
        )
        return Doubt("data", text, self.position, Reason.OTHER_SAMPLES)


def common_inputs(old: EngineTrace, new: EngineTrace) -> list[str]:
    """The one that holds the samples themselves comes first."""
    names = [name for name, are_tokens in old.header.inputs.items() if new.header.inputs.get(name) == are_tokens]
    return sorted(names, key=lambda name: (name != "input_ids", _describes(name), "label" in name))


def _describes(name: str) -> bool:
    return any(word in name for word in DESCRIBING)


def _table(trace: EngineTrace, field: str, name: str, steps: int) -> Array:
    return trace.tables[f"input_{field}"][:steps, list(trace.header.inputs).index(name)]


def first_other_input(old: EngineTrace, new: EngineTrace, *, across_splits: bool = False) -> OtherInput | None:
    steps, names = min(old.steps, new.steps), common_inputs(old, new)
    if across_splits:  # such as where each sample of a flattened batch begins
        names = [name for name in names if not _describes(name)] or names
    differing = {name: _differing_steps(old, new, name, steps) for name in names}
    name = min((name for name in names if differing[name].any()), key=lambda name: differing[name].argmax(), default="")
    if not name:
        return None
    at, main = int(differing[name].argmax()), names[0]
    bags = [_table(side, "bags", main, steps) for side in (old, new)]
    is_reordered = bool(differing[main][at]) and _correlation(bags[0], bags[1], differing[main]) < LEAST_CORRELATION
    sizes, own_bags = ([_table(side, field, name, steps)[at] for side in (old, new)] for field in ("sizes", "bags"))
    has_same_form = old.header.inputs == new.header.inputs and sizes[0] == sizes[1]
    has_other_tokens = old.header.inputs[name] and not _describes(name) and not np.array_equal(*own_bags)
    return OtherInput(name, old.first_step + at, is_reordered, bool(has_same_form and has_other_tokens))


def steps_with_same_samples(old: EngineTrace, new: EngineTrace) -> int | None:
    """From the first on. None where no input was seen."""
    steps, names = min(old.steps, new.steps), common_inputs(old, new)
    return int(np.append(_differing_steps(old, new, names[0], steps), True).argmax()) if names else None


def follow_other_draws(old: EngineTrace, new: EngineTrace) -> bool:
    """Whether the samples differ only once the two models have drawn different random numbers."""
    same = steps_with_same_samples(old, new)
    if not same or same == min(old.steps, new.steps):
        return False
    return bool((old.tables["draws"][:same] != new.tables["draws"][:same]).any())


def _differing_steps(old: EngineTrace, new: EngineTrace, name: str, steps: int) -> Array:
    if old.header.inputs[name]:
        return np.asarray(_table(old, "checksums", name, steps) != _table(new, "checksums", name, steps))
    was, now = (_table(side, "bags", name, steps) for side in (old, new))
    return np.asarray(np.linalg.norm(now - was, axis=1) > VALUES_TOLERANCE * np.linalg.norm(was, axis=1).mean())


def _correlation(old: Array, new: Array, steps: Array) -> float:
    """Of what sets these steps' bags apart from their run's usual one."""
    was, now = ((bags - bags.mean(axis=0))[steps].ravel() for bags in (old, new))
    size = np.linalg.norm(was) * np.linalg.norm(now)
    return float(was @ now / size) if size else 0.0


def differ_in_split(old: Result, new: Result) -> bool:
    """Whether they divide a step's samples otherwise over ranks and micro-batches."""
    micro_steps = {trace.engines[0].header.micro_steps for trace in map(trace_of, (old, new)) if trace}
    return old.row.ranks != new.row.ranks or len(micro_steps) > 1
