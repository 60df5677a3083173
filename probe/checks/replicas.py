"""Do the ranks hold the same weights? A sample of each is compared at every step, and all of it at the end."""

from __future__ import annotations

import math

import torch

from zeromatrix.protocol.checks import Outcome

from ..audit.watcher import AuditedStep
from ..base.stops import blaming_the_stack
from ..base.wording import some
from ..engines.layout import RowGroups, Weight, holders_of
from ..tensors import ranks
from ..tensors.views import checksum, sample_positions, stored
from ._subject import Training


def run(training: Training) -> Outcome:
    layout = training.audit.layout
    if training.job.ranks == 1:
        return Outcome("skipped", detail="one rank only")
    if layout is None:
        return Outcome("skipped", detail=training.audit.unknown)
    shared = [weight for weight in layout.weights if max(map(ranks.count, weight.holders)) > 1]
    if not ranks.over_ranks(len(shared))[0]:
        return Outcome("skipped", detail="no weight lies on more than one rank, so there are no copies to compare")
    marks = []
    for weight in shared:
        # One at a time, so that no more than one whole tensor is held.
        with blaming_the_stack(), training.audit.engine.weights.gathered(weight.parameter) as part:
            flat = stored(part).data.reshape(-1)
            sample = flat.index_select(0, sample_positions(len(flat)).to(flat.device)).cpu().float()
            marks.append(_marks(weight, checksum(flat), sample))
    at_the_end = _compared(shared, holders_of(shared), marks, f"after step {len(training.audit.trajectory)}")
    earlier = training.over_steps("replicas")
    return earlier if earlier.status == "failed" else at_the_end


def judge_step(step: AuditedStep) -> Outcome | None:
    copies = step.copies
    if copies is None or not copies.replicated:
        return None
    marks = [_marks(weight, checksum(sample), sample) for weight, sample in zip(copies.replicated, copies.samples)]
    return _compared(copies.replicated, copies.holders, marks, f"at step {step.number}")


def _marks(weight: Weight, crc: int, sample: torch.Tensor) -> list[float]:
    """The checksum, in two halves that fp32 holds exactly, and an estimate of the weight's norm."""
    norm = math.sqrt(float(sample.dot(sample)) * weight.part_size / max(sample.numel(), 1))
    return [*divmod(crc, 1 << 16), 0.0 if math.isnan(norm) else norm]


def _compared(weights: list[Weight], holders: list[RowGroups], marks: list[list[float]], when: str) -> Outcome:
    own = torch.tensor(marks, dtype=torch.float32, device="cpu").view(-1, 3)
    both = ranks.on_device(torch.cat([own, -own], dim=1))
    for groups in holders:
        groups.reduce(both, ranks.MAX)
    highest, negated = both.cpu().chunk(2, dim=1)
    lowest = -negated
    differing = (highest != lowest)[:, :2].any(1).nonzero().flatten().tolist()
    if not differing:
        return Outcome("passed", 0, 0)
    differing.sort(key=lambda at: float(lowest[at, 2] / highest[at, 2].clamp(min=1e-30)))
    low, high = lowest[differing[0], 2], highest[differing[0], 2]
    norms = f"the first has a norm of about {low:.6g} on one rank and {high:.6g} on another"
    names = some([weights[at].name for at in differing])
    unmarked = ""
    if weights[differing[0]].mirrors:
        unmarked = "; if it is split over the ranks, set its `tensor_model_parallel`"
    return Outcome(
        "failed", len(differing), 0, f"{when} the ranks hold different weights for {names}; {norms}{unmarked}"
    )
