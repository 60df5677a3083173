"""Do the ranks hold the same weights? A sample of each is compared at every step, and all of it at the end."""

from __future__ import annotations

import deepspeed
import torch
from torch import distributed

from zeromatrix.protocol.checks import Outcome

from ..audit.engine_audit import AuditedStep
from ..audit.layout import Weight
from ..audit.ranks import MAX, MIN, over_peers
from ..audit.views import checksum, sample, sample_positions
from ..base.stops import blaming_the_stack
from ..base.wording import some
from ..training import Training


def run(training: Training) -> Outcome:
    layout = training.audit.layout
    if training.job.ranks == 1:
        return Outcome("skipped", detail="one rank only")
    outcome = training.over_steps("replicas", training.audit.unknown)
    if layout is None or outcome.status == "failed":
        return outcome
    marks = []
    for weight in layout.weights:
        # One at a time, so that no more than one whole tensor is held.
        with blaming_the_stack(), deepspeed.zero.GatheredParameters([weight.parameter]):
            marks.append(_marks(weight.parameter.data))
    return _compared(layout.weights, marks, f"after step {len(training.audit.trajectory)}")


def judge_step(step: AuditedStep) -> Outcome | None:
    if distributed.get_world_size() == 1:
        return None
    # What ZeRO-3 has gathered for the moment may differ between ranks; what is persistent doesn't.
    weights = [weight for weight in step.layout.weights if getattr(weight.parameter, "ds_persist", True)]
    wholes = [weight.whole() for weight in weights]
    marks = [
        [0.0] * 3 if whole is None else _marks(sample(whole, sample_positions(whole.numel())), whole.numel())
        for whole in wholes
    ]
    return _compared(weights, marks, f"at step {step.number}") if weights else None


def _marks(values: torch.Tensor, size: int | None = None) -> list[float]:
    """A checksum, in two halves that fp32 holds exactly, and the norm of the tensor that has this `size`."""
    few = sample(values, sample_positions(values.numel()))
    norm = float((few.square().mean() * (size or values.numel())).sqrt().nan_to_num())
    return [*divmod(checksum(values), 1 << 16), norm]


def _compared(weights: list[Weight], marks: list[list[float]], when: str) -> Outcome:
    rows = torch.tensor(marks, dtype=torch.float32, device="cpu")
    highest, lowest = over_peers(rows, weights, MAX), over_peers(rows, weights, MIN)
    differing = [at for at in range(len(weights)) if not torch.equal(highest[at, :2], lowest[at, :2])]
    if not differing:
        return Outcome("passed", 0, 0)
    differing.sort(key=lambda at: float(lowest[at, 2] / highest[at, 2].clamp(min=1e-30)))
    low, high = lowest[differing[0], 2], highest[differing[0], 2]
    norms = f"the first has a norm of about {low:.6g} on one rank and {high:.6g} on another"
    names = some([weights[at].name for at in differing])
    return Outcome("failed", len(differing), 0, f"{when} the ranks hold different weights for {names}; {norms}")
