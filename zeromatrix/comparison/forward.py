"""The first module whose output differs while the activations that enter it agree."""

from typing import NamedTuple

import numpy as np

from zeromatrix.comparison.gaps import MARGIN
from zeromatrix.comparison.statements import Difference, Link, Position, Profile
from zeromatrix.comparison.trace import Array, EngineTrace, percent, rounding
from zeromatrix.protocol.trace import ModuleCall, paired_in_order


class PairedCall(NamedTuple):
    """One call of a module on both sides. Each pair of figures is of its input and of its output."""

    old: ModuleCall
    new: ModuleCall
    sketches: tuple[Array, Array]
    distances: Array
    noise: Array

    @property
    def limits(self) -> Array:
        return np.asarray(np.maximum(MARGIN * self.noise, rounding(self.old.dtype, self.new.dtype)))

    @property
    def input_differs(self) -> bool:
        return self.old.input_shape == self.new.input_shape and bool(self.distances[0] > self.limits[0])

    @property
    def output_differs(self) -> bool:
        return bool(self.distances[1] > self.limits[1])


def _numbered(trace: EngineTrace) -> dict[str, int]:
    return {f"{call.name} {call.call}": at for at, call in enumerate(trace.header.calls)}


def _distances(old: Array, other: Array) -> Array:
    return np.asarray(np.linalg.norm(other - old, axis=1) / np.maximum(np.linalg.norm(old, axis=1), 1e-30))


def _calls(old: EngineTrace, new: EngineTrace, perturbed: EngineTrace) -> list[PairedCall]:
    """In the order in which they returned on NEW. A renamed module is known by its class and its place."""
    was, now, again = map(_numbered, (old, new, perturbed))
    names = {name: name for name in now if name in was}
    for kind in {call.kind for call in new.header.calls}:
        left = [
            {
                name: trace.header.calls[at].output_shape
                for name, at in numbered.items()
                if name not in names.values() and trace.header.calls[at].kind == kind
            }
            for trace, numbered in ((old, was), (new, now))
        ]
        names |= paired_in_order(*left)
    paired = []
    for name, at in now.items():
        if names.get(name) in again:
            before, after = old.header.calls[was[names[name]]], new.header.calls[at]
            sketches = old.tables["calls"][was[names[name]]], new.tables["calls"][at]
            noise = _distances(sketches[0], perturbed.tables["calls"][again[names[name]]])
            if before.output_shape == after.output_shape:
                paired.append(PairedCall(before, after, sketches, _distances(*sketches), noise))
    return paired


def outputs_agree(old: EngineTrace, new: EngineTrace, perturbed: EngineTrace) -> bool:
    """Whether the model's own output was seen on both sides, and is the same."""
    calls = _calls(old, new, perturbed)
    return bool(calls) and not calls[-1].output_differs


def profile(old: EngineTrace, new: EngineTrace, perturbed: EngineTrace) -> Profile:
    calls = _calls(old, new, perturbed)
    return Profile(
        Position(old.first_step, Link.FORWARD),
        [call.new.name for call in calls],
        [float(call.distances[1]) for call in calls],
        [float(call.noise[1]) for call in calls],
        [float(call.limits[1]) for call in calls],
    )


def first_module(old: EngineTrace, new: EngineTrace, perturbed: EngineTrace) -> Difference | None:
    calls = _calls(old, new, perturbed)
    at = next((at for at, call in enumerate(calls) if call.output_differs), None)
    # A release may move a step from one module to the next, which the model's own output doesn't show.
    if at is None or calls[-1].distances[1] <= max(calls[-1].noise[1], rounding()):
        return None
    # If its input differs too, that came about in the code of a module around it.
    around = [call for call in calls[at:] if f"{calls[at].new.name}.".startswith(f"{call.new.name}.".lstrip("."))]
    call = next((outer for outer in around if not outer.input_differs), None)
    if call is None:  # the model itself was given something else, such as other padding
        return None
    name = call.new.name
    old_side, new_side = (
        f"{module.kind}{f' at {module.source}' if module.source else ''} gives a norm of about "
        f"{np.linalg.norm(sketch[1]):.3g} in {module.dtype}"
        for module, sketch in zip((call.old, call.new), call.sketches, strict=True)
    )
    text = (
        f"at step {old.first_step} the output of {f'the module {name}' if name else 'the model'} is off by "
        f"{percent(call.distances[1])} while its input agrees; rounding explains {percent(call.noise[1])}. "
        f"NEW's {new_side}, and OLD's {old_side}"
    )
    position = Position(old.first_step, Link.FORWARD)
    return Difference("forward", name, position, text, float(call.distances[1]), float(call.limits[1]))
