"""Did the weights move as the optimizer's settings say, and no others?"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from zeromatrix.protocol.checks import Outcome

from ..audit.masters import Movement
from ..audit.rules import Prediction, rule_of
from ..audit.watcher import AuditedStep
from ..base.wording import some
from ._subject import Training

LIMIT = 1e-3
# The roundings of one step, in units of the last place. What stays within them is no error.
ROUNDINGS = 2
# A tensor whose update happens to cancel is judged against this share of its neighbours'.
TENSOR_FLOOR = 0.01


class Error(NamedTuple):
    figure: float
    name: str
    what: str


def run(training: Training) -> Outcome:
    return training.over_steps("update", training.audit.unknown)


def judge_step(step: AuditedStep) -> Outcome:
    if step.copies and step.copies.frozen_moved:
        names = some([weight.name for weight in step.copies.frozen_moved])
        return Outcome("failed", None, LIMIT, f"at step {step.number} frozen weights moved: {names}")
    if step.left_out:
        detail = (
            f"at step {step.number} the engine doesn't train {some([weight.name for weight in step.left_out])}, which "
            "the optimizer was given and which have a gradient; DeepSpeed ignores a weight that is frozen at start"
        )
        return Outcome("failed", None, LIMIT, detail)
    errors: list[Error] = []
    unknown = ""
    limit = max([LIMIT, *(8 * torch.finfo(movement.master.tensor.dtype).eps for movement in step.movements)])
    for movement, prediction in _predicted(step):
        if prediction:
            errors += _against(movement, prediction)
        else:
            unknown = type(movement.master.group.optimizer).__name__
            errors += _errors(
                movement, "the weight is not finite", movement.change * 0, torch.ones_like(movement.change)
            )
        errors += _stale(movement)
    errors.sort(key=lambda error: -error.figure)
    figure = errors[0].figure if errors else 0.0
    if figure > limit:
        wrong = [
            f"{error.name} ({error.figure:.2g})"
            for error in errors
            if error.figure > limit and error.what == errors[0].what
        ]
        norms = "" if unknown else f"; {_norms_in_words(step)}"
        detail = f"at step {step.number} {errors[0].what}, for {some(wrong)}{norms}"
        return Outcome("failed", figure if math.isfinite(figure) else None, limit, detail)
    if unknown:
        detail = f"the update was not checked: zeromatrix doesn't know the rule of {unknown}"
        return Outcome("skipped", detail=detail, cause="unknown rule")
    return Outcome("passed", figure, limit)


def _predicted(step: AuditedStep) -> Iterator[tuple[Movement, Prediction | None]]:
    for whole in step.movements:
        for movement in whole.in_portions():
            yield movement, _nearest(_predictions(movement, step.skipped), movement)


def _norms_in_words(step: AuditedStep) -> str:
    moved = due = 0.0
    for movement, prediction in _predicted(step):
        assert prediction is not None
        moved += float(movement.norms(movement.change).square().sum())
        due += float(movement.norms(prediction.values - movement.before.values).square().sum())
    return f"the update's norm is {math.sqrt(moved):.3g}, and should be {math.sqrt(due):.3g}"


def _nearest(predictions: list[Prediction], movement: Movement) -> Prediction | None:
    if len(predictions) < 2:
        return next(iter(predictions), None)
    return min(predictions, key=lambda prediction: float(prediction.values.dist(movement.after.values)))


def _predictions(movement: Movement, skipped: bool) -> list[Prediction]:
    rule, before = rule_of(movement.master.group.optimizer), movement.before
    if skipped or (rule and movement.stepped and movement.gradient is None):
        return [
            Prediction(before.values, {key: value for key, value in before.state.items() if torch.is_tensor(value)})
        ]
    if rule is None or (not movement.stepped and movement.change.any()):
        return []
    # A master that the optimizer was never called for should at least have decayed. `gradients` says what it missed.
    gradient = torch.zeros_like(before.values) if movement.gradient is None else movement.gradient
    return rule(before, -gradient if movement.settings.get("maximize") else gradient, movement.settings)


def _against(movement: Movement, prediction: Prediction) -> Iterator[Error]:
    before, after, master = movement.before, movement.after, movement.master
    gap = _beyond_rounding(after.values, prediction.values, master.tensor.dtype)
    if prediction.undecided is not None:
        gap = gap * ~prediction.undecided
    what = "the update is not what the optimizer's settings give"
    yield from _errors(movement, what, gap, prediction.values - before.values, movement.change)
    for key, expected in prediction.state.items():
        actual = after.state[key] if key in after.state else torch.zeros_like(expected)
        gap = _beyond_rounding(actual, expected, getattr(master.state.get(key), "dtype", torch.float32))
        what = f"the optimizer's {key} is not what its settings give"
        yield from _errors(movement, what, gap, expected, before.state.get(key, expected))
    if (
        "step" in after.state
        and movement.gradient is not None
        and after.state["step"] != before.state.get("step", movement.settings.get("step", 0)) + 1
    ):
        for piece in movement.pieces:
            yield Error(1.0, piece.weight.name, "the optimizer's step count did not rise by one")


def _stale(movement: Movement) -> Iterator[Error]:
    """The next forward pass uses the module's copy, which must be the master, rounded."""
    masters, pieces = movement.after.values, movement.pieces
    coarsest = max({piece.weight.parameter.dtype for piece in pieces}, key=lambda dtype: torch.finfo(dtype).eps)
    for copy in movement.in_module:
        gap = _beyond_rounding(copy, masters, coarsest, roundings=1)
        yield from _errors(
            movement, "the model's weights don't match their fp32 master weights", gap, movement.change, gap
        )


def _beyond_rounding(
    actual: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype, roundings: int = ROUNDINGS
) -> torch.Tensor:
    places = torch.finfo(dtype)
    return (actual - expected).abs_().sub_(expected.abs(), alpha=roundings * places.eps).sub_(places.tiny).clamp_(min=0)


def _errors(movement: Movement, what: str, gap: torch.Tensor, *scales: torch.Tensor) -> Iterator[Error]:
    """The worst piece, and any other over the limit. At each coordinate the largest of `scales` counts."""
    if gap.sum() == 0:
        return
    size = scales[0].abs()
    for scale in scales[1:]:
        torch.maximum(size, scale.abs(), out=size)
    floor = TENSOR_FLOOR * float(size.norm()) / math.sqrt(len(size))
    figures = movement.norms(gap) / movement.norms(size.clamp_(min=floor or math.ulp(1)))
    figures = figures.nan_to_num(math.inf, math.inf)
    for at in sorted({int(figures.argmax()), *(figures > LIMIT).nonzero().flatten().tolist()}):
        yield Error(float(figures[at]), movement.pieces[at].weight.name, what)
