"""How far two runs' losses, gradients and updates lie apart, and how far rounding alone would put them."""

import re
from dataclasses import dataclass, replace

import numpy as np

from zeromatrix.comparison.matching import Match, joined_sketch, matched, size_of, trained_on_both, trained_rows
from zeromatrix.comparison.statements import Link
from zeromatrix.comparison.trace import Array, EngineTrace, rounding
from zeromatrix.protocol.trace import SKETCH_WIDTH

# A loss below this is what rounding leaves of terms that cancel, as the advantages of GRPO do.
ZERO_LOSS = 1e-6
TABLES = {Link.AUTOGRAD_GRAD: "autograd_grad", Link.OPTIMIZER_GRAD: "optimizer_grad", Link.UPDATE: "update"}
# A limit is this many times the noise: of the whole model, and of one tensor or figure, which scatters more.
WHOLE_MARGIN, MARGIN = 3, 4
SLACK = 1.5
# Adam turns the last bit of a gradient near zero into a whole step, so an update has wider limits of its own.
UPDATE_FLOORS = {"whole": 0.02, "size": 0.005, "tensor": 0.25}
# A tensor with this much noise, or this small a share of the whole, has no true gradient. It holds only rounding.
ALL_NOISE, NEGLIGIBLE = 0.25, 1e-5
UNMATCHED = "the weights that have no match"


@dataclass(frozen=True)
class Vectors:
    """One link of one run: a sketch for each step and tensor, and its norm."""

    sketches: Array
    norms: Array

    @property
    def whole_norms(self) -> Array:
        return np.asarray(np.linalg.norm(self.norms, axis=1))

    def divided(self, factors: Array) -> "Vectors":
        return Vectors(self.sketches / factors[:, None, None], self.norms / factors[:, None])


@dataclass(frozen=True)
class Aligned:
    """One link of OLD, NEW and OLD's perturbed run, with the same steps and tensors."""

    link: Link
    steps: Array
    names: list[str]
    old: Vectors
    new: Vectors
    perturbed: Vectors | None
    # What storing a master in its dtype may add to a distance.
    allowance: Array
    floor: float

    def only(self, steps: Array | slice = slice(None), tensors: Array | slice = slice(None)) -> "Aligned":
        def narrowed(vectors: Vectors) -> Vectors:
            return Vectors(vectors.sketches[steps][:, tensors], vectors.norms[steps][:, tensors])

        return replace(
            self,
            steps=self.steps[steps],
            names=list(np.array(self.names, dtype=object)[tensors]),
            old=narrowed(self.old),
            new=narrowed(self.new),
            perturbed=self.perturbed and narrowed(self.perturbed),
            allowance=self.allowance[steps][:, tensors],
        )


def aligned(old: EngineTrace, new: EngineTrace, perturbed: EngineTrace | None) -> dict[Link, Aligned]:
    """Each link that both sides have, at the steps that neither skipped."""
    count = min(trace.steps for trace in (old, new, perturbed) if trace)
    taken = ~np.any([trace.header.skipped[:count] for trace in (old, new, perturbed) if trace], axis=0)
    floor, by_link = max(rounding(), old.header.eps, new.header.eps), {}
    only_old, only_new = [*matched(old, new).only_old], [*matched(old, new).only_new]
    if not (trained_rows(old).keys() & {*only_old} and trained_rows(new).keys() & {*only_new}):
        only_old = only_new = []
    for link in (Link.LOSS, *TABLES):
        # A sample of a fused tensor is not made of its parts' samples.
        matches = [match for match in trained_on_both(old, new) if not (match.is_fused and link == Link.UPDATE)]
        before, after = (
            _vectors(old, link, [match.old for match in matches], only_old, count),
            _vectors(new, link, [match.new for match in matches], only_new, count),
        )
        again = _vectors(perturbed, link, [match.old for match in matches], only_old, count) if perturbed else None
        names = [""] if link == Link.LOSS else [*(match.name for match in matches), UNMATCHED][: before.norms.shape[1]]
        allowance = _allowance(old, new, matches, count) if link == Link.UPDATE else np.zeros_like(before.norms)
        every = Aligned(link, old.first_step + np.arange(count), names, before, after, again, allowance, floor)
        known = np.all([np.isfinite(vectors.whole_norms) for vectors in (before, after, again) if vectors], axis=0)
        least = ZERO_LOSS if link == Link.LOSS else 0
        if (usable := taken & known & ((before.whole_norms > least) | (after.whole_norms > least))).any():
            by_link[link] = every.only(usable)
    return by_link


def _vectors(trace: EngineTrace, link: Link, parts: list[tuple[int, ...]], unmatched: list[int], steps: int) -> Vectors:
    if link == Link.LOSS:
        losses = trace.tables["loss"][:steps, None]
        return Vectors(losses[:, :, None], np.abs(losses))
    rows, table = trained_rows(trace), trace.tables[TABLES[link]][:steps]
    sketches = table[:, [rows[part[0]] for part in parts]]
    if link == Link.UPDATE:
        return Vectors(sketches, trace.tables["update_norms"][:steps, [rows[part[0]] for part in parts]])
    for at, tensors in enumerate(parts):
        if len(tensors) > 1:
            sizes = [size_of(trace.header.tensors[tensor]) for tensor in tensors]
            sketches[:, at] = joined_sketch(table[:, [rows[tensor] for tensor in tensors]], sizes)
    if link == Link.OPTIMIZER_GRAD and (rest := [rows[tensor] for tensor in unmatched if tensor in rows]):
        together = np.zeros((len(table), 1, SKETCH_WIDTH))
        together[:, 0, 0] = np.linalg.norm(trace.tables["gradient_norms"][:steps, rest], axis=1)
        sketches = np.concatenate([sketches, together], axis=1)
    return Vectors(sketches, np.linalg.norm(sketches, axis=2))


def _allowance(old: EngineTrace, new: EngineTrace, matches: list[Match], steps: int) -> Array:
    old_rows, new_rows = trained_rows(old), trained_rows(new)
    was = old.tables["master_roundings"][:steps, [old_rows[match.old[0]] for match in matches]]
    now = new.tables["master_roundings"][:steps, [new_rows[match.new[0]] for match in matches]]
    return np.asarray(2 * np.fmax(was, now))


@dataclass(frozen=True)
class Measures:
    """A row for each step. The columns are the model's distance, its change of size, and each tensor's distance."""

    figures: Array
    noise: Array
    limits: Array

    @property
    def ratios(self) -> Array:
        return np.asarray(self.figures / self.limits)


WHOLE, SIZE, FIRST_TENSOR = 0, 1, 2


def with_slack(measured: Measures) -> Measures:
    """For two runs that round in other places."""
    limits = measured.limits * SLACK
    limits[:, SIZE] = np.maximum(limits[:, SIZE], limits[:, WHOLE])
    return replace(measured, limits=limits)


def measures(link: Aligned, least_noise: float = 0.0) -> Measures:
    """Without a perturbed run, the limits are only their floors."""
    sizes = _tensor_sizes(link)
    figures = _figures(link, link.new, sizes)
    noise = _envelope(_figures(link, link.perturbed, sizes)) if link.perturbed else np.zeros_like(figures)
    if link.link == Link.LOSS:  # one number says little of its own noise
        noise[:] = np.maximum(noise.max(axis=0), least_noise)
    noise[:, SIZE] = np.maximum(noise[:, SIZE], noise[:, WHOLE] / (2 * MARGIN))
    noise[:, FIRST_TENSOR:] = np.maximum(_by_family(noise[:, FIRST_TENSOR:], link.names), noise[:, [WHOLE]])
    margins, floors = np.full(figures.shape[1], MARGIN), np.full(figures.shape[1], 2 * link.floor)
    margins[WHOLE], floors[[WHOLE, SIZE]] = WHOLE_MARGIN, link.floor
    if link.link == Link.UPDATE:
        floors[:], floors[WHOLE], floors[SIZE] = UPDATE_FLOORS["tensor"], UPDATE_FLOORS["whole"], UPDATE_FLOORS["size"]
    return Measures(figures, noise, np.maximum(noise * margins, floors))


def _distances(link: Aligned, other: Vectors) -> Array:
    return np.asarray(np.maximum(np.linalg.norm(other.sketches - link.old.sketches, axis=2) - link.allowance, 0))


def _tensor_sizes(link: Aligned) -> Array:
    """What each tensor's distance is a share of. An expert has a usual size even at a step that gives it no token."""
    norms = link.old.norms
    sizes = np.maximum(norms, np.sqrt((norms**2).mean(axis=0)) / 2)
    typical = np.maximum(link.old.whole_norms, 1e-3 * link.new.whole_norms)[:, None] / np.sqrt(norms.shape[1] or 1)
    is_rounding = (sizes <= NEGLIGIBLE * typical).all(axis=0)
    if link.perturbed:
        is_rounding |= np.median(_distances(link, link.perturbed) - ALL_NOISE * sizes, axis=0) > 0
    return np.asarray(np.where(is_rounding, np.maximum(sizes, typical), sizes))


def _figures(link: Aligned, other: Vectors, sizes: Array) -> Array:
    distances, whole = _distances(link, other), link.old.whole_norms
    reference = np.maximum(whole, max((0.1 if link.link == Link.LOSS else 1e-3) * whole.max(), 1e-300))
    growth = np.maximum(np.abs(other.whole_norms - whole) - np.linalg.norm(link.allowance, axis=1) / 4, 0)
    columns = [np.linalg.norm(distances, axis=1) / reference, growth / reference]
    return np.column_stack([*columns, distances / np.maximum(sizes, 1e-300)])


def _envelope(noise: Array) -> Array:
    """Noise grows with the steps, and comes in bursts where a token changes its expert. A quiet step proves little."""
    so_far = np.maximum.accumulate(noise, axis=0)
    return np.asarray(np.maximum(so_far, np.minimum(np.median(noise, axis=0), 3 * so_far)))


def _by_family(noise: Array, names: list[str]) -> Array:
    """The same weight of another layer or expert is one more measurement of this one's noise."""
    families = np.unique([re.sub(r"\.\d+\.", ".*.", name) for name in names], return_inverse=True)[1]
    highest = np.zeros((families.max(initial=0) + 1, len(noise)))
    np.maximum.at(highest, families, noise.T)
    return np.asarray(highest[families].T)
