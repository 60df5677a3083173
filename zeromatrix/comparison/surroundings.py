"""Do two runs have the same buffers, second models, evaluations and files?"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from zeromatrix.comparison.gaps import MARGIN
from zeromatrix.comparison.statements import Difference, Link, Position
from zeromatrix.comparison.trace import EPS, Array, Trace, percent
from zeromatrix.model.differences import DifferenceKind
from zeromatrix.protocol.trace import Observation, ObservedKind

KINDS: dict[ObservedKind, DifferenceKind] = {
    "buffer": "state",
    "model": "state",
    "evaluation input": "evaluation",
    "evaluation output": "evaluation",
    "file": "saved",
}
# A difference counts from this share on: of how far a state has moved, or of an input's or an output's size.
LEAST_SHARE = 0.05
# A few weights may be found in any file by chance.
LEAST_HELD = 0.5
FP32_ROUNDING = 1e-6
Series = dict[int, Array]


class Subject(NamedTuple):
    kind: ObservedKind
    name: str
    size: int
    holds: str

    @classmethod
    def of(cls, observation: Observation) -> "Subject":
        return cls(observation.kind, observation.name, observation.size, observation.holds)


def _series(trace: Trace, steps_before: int = 0) -> dict[Subject, Series]:
    series: dict[Subject, Series] = {}
    for observation, sketch in zip(trace.header.observations, trace.observed, strict=True):
        series.setdefault(Subject.of(observation), {})[observation.step + steps_before] = sketch
    return series


def differences(
    old: Trace, new: Trace, perturbed: Trace | None, *, resumed_after: int, before: int
) -> list[Difference]:
    """The first of each subject before that step, the earliest first. Without `perturbed` there is no noise."""
    was, now, again = _series(old), _series(new, resumed_after), _series(perturbed) if perturbed else {}
    dtypes = {Subject.of(observation): observation.dtype for observation in old.header.observations}
    by_subject = {}
    for subject in (subject for subject in was if subject in now and _is_comparable(subject, new, resumed_after)):
        # A second model is as it was loaded until the resumed run's first update, whatever that step is given.
        end = max(before, resumed_after + 2) if resumed_after and subject.kind == "model" else before
        steps = [step for step in was[subject] if step in now[subject] and step < end]
        sides = was[subject], now[subject]
        if difference := _first(subject, sides, again.get(subject, {}), steps, dtypes[subject]):
            by_subject[subject] = difference
    # An output means nothing where the two have evaluated other inputs.
    inputs = [subject for subject in was if subject.kind == "evaluation input"]
    has_other_inputs = resumed_after or any(subject not in now or subject in by_subject for subject in inputs)
    listed = [
        difference
        for subject, difference in by_subject.items()
        if not (has_other_inputs and subject.kind == "evaluation output")
    ]
    missing = () if resumed_after else _missing_files(old, new, before)
    return sorted([*listed, *missing], key=lambda difference: difference.position)


def _is_comparable(subject: Subject, new: Trace, resumed_after: int) -> bool:
    """A resumed run may evaluate and save at other steps. A copy of NEW's own first weights was not given OLD's."""
    if resumed_after:
        return subject.kind in ("buffer", "model")
    return not (subject.kind == "model" and new.header.replaced)


def _first(
    subject: Subject, sides: tuple[Series, Series], again: Series, steps: list[int], dtype: str
) -> Difference | None:
    was, now = sides
    if not steps:
        return None
    if subject.kind in ("buffer", "model"):
        scale = max(float(np.linalg.norm(side[step] - side[min(side)])) for side in sides for step in side)
    else:
        scale = max(float(np.linalg.norm(was[step])) for step in steps)
    noise = 0.0
    # What never moves is a start, or shows in the loss. Of a file, only what it has lost counts.
    for step in steps if scale else ():
        if subject.kind == "file" and (was[step][0] < LEAST_HELD or now[step][0] >= was[step][0]):
            continue
        noise = max(noise, float(np.linalg.norm(again.get(step, was[step]) - was[step])))
        distance = float(np.linalg.norm(now[step] - was[step]))
        floor = EPS.get(dtype, FP32_ROUNDING)
        if distance > max(LEAST_SHARE * scale, MARGIN * noise, floor * float(np.linalg.norm(was[step]))):
            text = _described(subject, step, distance / scale, (float(was[step][0]), float(now[step][0])))
            return Difference(KINDS[subject.kind], subject.name, Position(step, Link.UPDATE), text, distance / scale)
    return None


def _described(subject: Subject, step: int, share: float, firsts: tuple[float, float]) -> str:
    name, off = subject.name, percent(share)
    if subject.kind == "file":
        held = f"{percent(firsts[1])} of {subject.holds}, and OLD's {percent(firsts[0])}"
        return f"the file {name}, saved after step {step - 1}, holds {held}"
    if subject.kind in ("buffer", "model"):
        what = "the buffer" if subject.kind == "buffer" else "the second model"
        return f"at step {step} {what} {name} is off by {off} of how far it moves in these steps"
    which = f"input {name}" if subject.kind == "evaluation input" else "output"
    return f"in the evaluation after step {step - 1} the model's {which} is off by {off}"


def _missing_files(old: Trace, new: Trace, before: int) -> Iterator[Difference]:
    """A file may have got another name, so only a run that saves none of its trained weights any more counts."""
    held = [
        [
            observation
            for observation, sketch in zip(side.header.observations, side.observed, strict=True)
            if observation.kind == "file" and sketch[0] >= LEAST_HELD
        ]
        for side in (old, new)
    ]
    if held[0] and not held[1] and new.header.has_ended and held[0][0].step < before:
        first = held[0][0]
        text = f"NEW saves no weights, where OLD saves {first.holds} in {first.name}"
        yield Difference("saved", first.name, Position(first.step, Link.UPDATE), text)
