"""The first step at which two runs' losses, gradients or updates differ by more than rounding explains."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from zeromatrix.base.text import counted
from zeromatrix.comparison import gaps
from zeromatrix.comparison.excuses import Excuses
from zeromatrix.comparison.gaps import FIRST_TENSOR, SIZE, WHOLE, Aligned, Measures
from zeromatrix.comparison.statements import Compared, Difference, Gap, Link, Position, Profile, Remark
from zeromatrix.comparison.trace import Array, EngineTrace, percent
from zeromatrix.model.differences import DifferenceKind

KINDS: dict[Link, tuple[DifferenceKind, str]] = {
    Link.LOSS: ("loss", "the loss"),
    Link.AUTOGRAD_GRAD: ("gradient", "autograd's gradient"),
    Link.OPTIMIZER_GRAD: ("gradient", "the optimizer's gradient"),
    Link.UPDATE: ("update", "the update"),
}
SEEN = {Link.LOSS: "losses", Link.AUTOGRAD_GRAD: "gradients", Link.UPDATE: "updates"}
# A difference must last this many steps, unless it is large: a token that changes its expert, or an activation that
# crosses a ReLU's kink, makes one that passes.
LASTING = 3
# A single step counts from this multiple of its limit on, if the whole model or one tensor is off by at least so much.
LARGE_RATIO, LARGE_WHOLE, LARGE_TENSOR = 3, 0.02, 0.5
# A scaling leaves at most this share of a distance to other causes.
MOST_UNEXPLAINED = 0.5


@dataclass
class Effects:
    """`differences` has the first one, and behind one that is allowed by its name the first of another tensor."""

    differences: list[Difference] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)
    measures: dict[Link, Measures] = field(default_factory=dict)
    links: dict[Link, Aligned] = field(default_factory=dict)

    @property
    def nearest(self) -> float:
        """The highest share of its limit that any figure reached."""
        return max((float(measured.ratios.max()) for measured in self.measures.values()), default=0.0)

    @property
    def gradient(self) -> Measures | None:
        return self.measures.get(Link.AUTOGRAD_GRAD) or self.measures.get(Link.UPDATE)

    def gaps(self) -> Iterator[Gap]:
        for link in (Link.AUTOGRAD_GRAD, Link.OPTIMIZER_GRAD, Link.UPDATE):
            if measured := self.measures.get(link):
                differing = _onsets(measured).any(axis=1)
                figure, noise = (
                    float(table[differing.argmax(), WHOLE]) for table in (measured.figures, measured.noise)
                )
                yield Gap(KINDS[link][0], figure, noise, bool(differing.any()))

    def profiles(self) -> Iterator[Compared | Profile]:
        """At the step of the first difference, or else at the first step, which is the sharpest."""
        step = self.differences[0].step if self.differences else 0
        for link, aligned in self.links.items():
            yield Compared(KINDS[link][0])
            if link != Link.LOSS:
                at, measures = max(int((aligned.steps <= step).sum()) - 1, 0), self.measures[link]
                columns = (
                    table[at, FIRST_TENSOR:].tolist() for table in (measures.figures, measures.noise, measures.limits)
                )
                yield Profile(Position(int(aligned.steps[at]), link), aligned.names, *columns)

    def summary(self) -> str:
        *firsts, last = [name for link, name in SEEN.items() if link in self.measures]
        seen = f"{', '.join(firsts)} and {last}" if firsts else last
        if not any(measured.figures.any() for measured in self.measures.values()):
            return f"the {seen} are the same to the last bit that was traced"
        assert self.gradient is not None
        what = "gradients" if Link.AUTOGRAD_GRAD in self.measures else "updates"
        figure, noise = self.gradient.figures[0, WHOLE], self.gradient.noise[0, WHOLE]
        explained = f"rounding explains {percent(noise)}" if noise else "that is within their dtype's rounding"
        return (
            f"the first {what} differ by {percent(figure)}, and {explained}; none of the {seen} "
            f"exceeds {percent(self.nearest)} of its limit"
        )


def effects_of(
    old: EngineTrace,
    new: EngineTrace,
    perturbed: EngineTrace | None,
    horizon: Position,
    excuses: Excuses,
    *,
    has_slack: bool = False,
) -> Effects:
    effects, every = Effects(), gaps.aligned(old, new, perturbed)
    for find in (_other_skip, first_not_finite):
        if difference := find(old, new, horizon):
            effects.differences, horizon = [difference], difference.position
    links = {
        link: aligned.only(before)
        for link, aligned in every.items()
        if (before := np.array([Position(step, link) < horizon for step in aligned.steps])).any()
    }
    # The loss takes its least noise from the gradient's, also where that lies beyond the horizon.
    least_noise = 0.0
    if Link.AUTOGRAD_GRAD in every:
        least_noise = float(gaps.measures(every[Link.AUTOGRAD_GRAD]).noise[0, WHOLE]) / (2 * gaps.MARGIN)
    effects.measures = {link: gaps.measures(aligned, least_noise) for link, aligned in links.items()}
    factor = _shared_factor(links, effects.measures)
    if factor is not None and abs(factor - 1) <= (excuses.gate or 0):
        effects.remarks.append(
            Remark(f"a steady factor of {factor:.3g} in the loss and the gradients", round(factor, 3))
        )
        links = _without_factor(links, factor)
        effects.measures = {
            link: _widened(gaps.measures(aligned, least_noise), link, factor) for link, aligned in links.items()
        }
    if has_slack:
        effects.measures = {link: gaps.with_slack(measured) for link, measured in effects.measures.items()}
    effects.links = links
    # One number has no direction, so the loss counts as scaled only with its gradient.
    is_scaled = {link: _is_scaling(aligned) for link, aligned in every.items()}
    is_scaled[Link.LOSS] = is_scaled.get(Link.AUTOGRAD_GRAD, True)
    each_link = (
        _first(aligned, effects.measures[link], old, new, is_scaling=is_scaled[link]) for link, aligned in links.items()
    )
    if first := min(filter(None, each_link), key=lambda difference: difference.position, default=None):
        effects.differences = [first, *_beside_allowed(first, links[first.position.link], excuses, old, new)]
    return effects


def _other_skip(old: EngineTrace, new: EngineTrace, horizon: Position) -> Difference | None:
    for at, (was, now) in enumerate(zip(old.header.skipped, new.header.skipped, strict=False)):
        if was != now and (position := Position(old.first_step + at, Link.OPTIMIZER_GRAD)) < horizon:
            text = f"only {'NEW' if now else 'OLD'} skips step {position.step}, as its gradient overflows"
            return Difference("gradient", "", position, text)
    return None


def first_not_finite(old: EngineTrace, new: EngineTrace, horizon: Position) -> Difference | None:
    """The first NaN or infinity in a step that was taken. A gradient that was not seen is NaN throughout."""
    for at, skips in enumerate(zip(old.header.skipped, new.header.skipped, strict=False)):
        for link, table in gaps.TABLES.items() if not any(skips) else ():
            position = Position(old.first_step + at, link)
            for side, trace in (("NEW", new), ("OLD", old)):
                sketches = trace.tables[table][at]
                was_seen = link == Link.UPDATE or not np.isnan(sketches).all()
                wrong = np.flatnonzero(~np.isfinite(sketches).all(axis=-1))
                if was_seen and len(wrong) and position < horizon:
                    name = [tensor.name for tensor in trace.header.tensors if tensor.trained][wrong[0]]
                    kind, what = KINDS[link]
                    text = f"at step {position.step} {what} of {name} is not finite on {side}"
                    return Difference(kind, name, position, text)
    return None


def _onsets(measures: Measures) -> Array:
    """Whether a difference that counts begins at each step, for each column."""
    ratios, steps = measures.ratios, len(measures.ratios)
    beyond = ratios > 1
    least = np.where(np.arange(ratios.shape[1]) < FIRST_TENSOR, LARGE_WHOLE, LARGE_TENSOR)
    onsets = (ratios > LARGE_RATIO) & (measures.figures > least)
    onsets |= beyond & (beyond.sum(axis=0) >= max(LASTING, steps / 2))
    for at in range(steps):
        window = ratios[at : at + LASTING]
        # The two have the same weights only at first, so the first steps are the sharpest.
        if len(window) > 1 or at == 0:
            onsets[at] |= window.min(axis=0) > (1 if at < 2 and len(window) == LASTING else 2)
    onsets[0, :FIRST_TENSOR] |= (ratios[0] > 2)[:FIRST_TENSOR] & (measures.figures[0] > LARGE_WHOLE)[:FIRST_TENSOR]
    return np.asarray(onsets)


def _first(
    link: Aligned, measures: Measures, old: EngineTrace, new: EngineTrace, *, is_scaling: bool
) -> Difference | None:
    onsets = _onsets(measures)
    if not onsets.any():
        return None
    at = int(onsets.any(axis=1).argmax())
    (kind, what), step = KINDS[link.link], int(link.steps[at])
    figures, noise, ratios = measures.figures[at], measures.noise[at], measures.ratios[at]
    factor = _steady(link.new.whole_norms, link.old.whole_norms) if is_scaling else None
    steady = f", a steady factor of {factor:.3g}" if factor else ""
    position, rounded = Position(step, link.link), float(f"{factor:.3g}") if factor else None
    if link.link == Link.LOSS:
        now, was = (float(side.sketches[at, 0, 0]) for side in (link.new, link.old))
        text = f"at step {step} the loss is {now:.6g} against OLD's {was:.6g}{steady}{_explained(noise[WHOLE])}"
        return Difference(kind, "", position, text, float(figures[WHOLE]), float(measures.limits[at, WHOLE]), rounded)
    tensor = FIRST_TENSOR + int(ratios[FIRST_TENSOR:].argmax())
    column = tensor if ratios[tensor] > 1 else int(ratios[:FIRST_TENSOR].argmax())
    name, count = link.names[tensor - FIRST_TENSOR], int((ratios[FIRST_TENSOR:] > 1).sum())
    norms = [
        side.norms[at, tensor - FIRST_TENSOR] if column == tensor else side.whole_norms[at]
        for side in (link.new, link.old)
    ]
    sizes = [f"{norm:.3g}{_dtype(side, name)}" for norm, side in zip(norms, (new, old), strict=True)]
    subject = {WHOLE: what, SIZE: f"{what} has a different norm, and"}.get(column, f"{what} of {name}")
    tensors_factor = _steady(*(side.norms[:, tensor - FIRST_TENSOR] for side in (link.new, link.old)))
    is_shared = column != tensor or (
        factor and tensors_factor and abs(tensors_factor / factor - 1) <= min(abs(factor - 1) / 10, 0.05)
    )
    text = (
        f"at step {step} {subject} is off by {percent(figures[column])}, with a norm of about {sizes[0]} against OLD's "
        f"{sizes[1]}{steady if is_shared else ''}{_explained(noise[column])}"
    )
    if count > 1:
        text += (
            f". In all, {counted(count, 'tensor')} differ, and the whole model's is off by {percent(figures[WHOLE])}"
        )
    if factor and not is_shared:
        text += f". The whole model's norm differs by a steady factor of {factor:.3g}"
    return Difference(kind, name, position, text, float(figures[column]), float(measures.limits[at, column]), rounded)


def _explained(noise: float) -> str:
    return f"; rounding explains {percent(noise)}" if noise else ""


def _dtype(trace: EngineTrace, name: str) -> str:
    dtypes = [tensor.dtype for tensor in trace.header.tensors if tensor.name == name]
    return f" in {dtypes[0]}" if dtypes else ""


def _beside_allowed(
    first: Difference, link: Aligned, excuses: Excuses, old: EngineTrace, new: EngineTrace
) -> list[Difference]:
    """What the other tensors get in the same step doesn't follow from the one that is allowed."""
    others = np.array([not excuses.allows(first.kind, name) for name in link.names])
    if not excuses.allows(first.kind, first.name) or not others.any():
        return []
    rest = link.only(link.steps <= first.step, others)
    difference = _first(rest, gaps.measures(rest), old, new, is_scaling=_is_scaling(rest))
    return [difference] if difference else []


def _is_scaling(link: Aligned) -> bool:
    """Whether at the first step NEW points the way that OLD does, so that one factor explains most of the distance."""
    was, now = link.old.sketches[0].ravel(), link.new.sketches[0].ravel()
    if not was.any():
        return False
    unexplained = np.linalg.norm(now - was * (was @ now) / (was @ was))
    noise = np.linalg.norm(link.perturbed.sketches[0].ravel() - was) if link.perturbed else 0
    return bool(unexplained <= MOST_UNEXPLAINED * np.linalg.norm(now - was) + gaps.WHOLE_MARGIN * noise)


def _steady(new: Array, old: Array) -> float | None:
    """NEW over OLD, if that is much the same at every step, and further from 1 than it scatters."""
    if len(old) < 2 or not (np.all(old > 0) and np.all(new > 0)):
        return None
    logs = np.log(new / old)
    middle = float(np.median(logs))
    return (
        float(np.exp(middle))
        if abs(middle) > 1e-3 and np.abs(logs - middle).max() <= min(abs(middle) / 2, 0.2)
        else None
    )


def _shared_factor(links: dict[Link, Aligned], measures: dict[Link, Measures]) -> float | None:
    """The steady factor of the loss, if it is beyond the noise and autograd's gradient has the same."""
    loss, gradient = links.get(Link.LOSS), links.get(Link.AUTOGRAD_GRAD)
    if not (loss and gradient and np.array_equal(loss.steps, gradient.steps) and np.all(gradient.old.whole_norms > 0)):
        return None
    ratios = _factors(loss)
    factor = float(ratios[0]) if len(ratios) == 1 else _steady(loss.new.whole_norms, loss.old.whole_norms)
    if not factor or measures[Link.LOSS].ratios[0, WHOLE] <= 1:
        return None
    first = gradient.new.whole_norms[0] / gradient.old.whole_norms[0]
    limit = measures[Link.AUTOGRAD_GRAD].limits[0, SIZE] + measures[Link.LOSS].limits[0, WHOLE]
    return factor if abs(first / ratios[0] - 1) <= min(limit, abs(factor - 1) / 2) else None


def _factors(link: Aligned) -> Array:
    return np.asarray(link.new.whole_norms / np.maximum(link.old.whole_norms, 1e-300))


def _without_factor(links: dict[Link, Aligned], factor: float) -> dict[Link, Aligned]:
    """Clipping takes the factor out of the optimizer's gradient, wholly or in part."""
    by_step = dict(zip(links[Link.LOSS].steps, _factors(links[Link.LOSS]), strict=True))
    divided = dict(links)
    for link in links.keys() - {Link.UPDATE}:
        aligned = links[link]
        factors = np.array([by_step.get(step, factor) for step in aligned.steps])
        if link == Link.OPTIMIZER_GRAD:
            factors = np.clip(_factors(aligned), np.minimum(factors, 1), np.maximum(factors, 1))
        divided[link] = replace(aligned, new=aligned.new.divided(factors))
    return divided


def _widened(measures: Measures, link: Link, factor: float) -> Measures:
    """Even Adam lets a little of the factor through, and the steps after the first follow from that."""
    limits, share = measures.limits.copy(), abs(factor - 1)
    later = slice(None) if link == Link.UPDATE else slice(1, None)
    limits[later] = np.maximum(limits[later], share)
    if link == Link.UPDATE:
        limits[:, SIZE] = np.maximum(measures.limits[:, SIZE], share / 3)
    return replace(measures, limits=limits)
