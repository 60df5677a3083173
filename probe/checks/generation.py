"""In RL, does the training pass give the sampled tokens the probabilities with which they were sampled?"""

from __future__ import annotations

import statistics

import torch

from zeromatrix.protocol.checks import Outcome

from ..inspection.generation import GenerationWatch
from ._subject import Training, not_applicable

# The mean gap, as a share of the logits' standard deviation. A cache rounds otherwise than one whole pass.
LIMIT_32_BITS, LIMIT_16_BITS = 0.002, 0.05


def run(training: Training) -> Outcome:
    watch, engine = training.audit.watcher(GenerationWatch), training.audit.engine
    if watch.is_blind:
        return Outcome("skipped", detail="the model is compiled, and zeromatrix puts no hook into it")
    if not watch.gaps:
        return not_applicable("no step trains on tokens that the model has just sampled")
    size = statistics.fmean(gap.size for gap in watch.gaps)
    figure = size / max(statistics.fmean(gap.spread for gap in watch.gaps), 1e-12)
    limit = LIMIT_32_BITS if engine.arithmetic().eps <= torch.finfo(torch.float32).eps else LIMIT_16_BITS
    if figure <= limit:
        return Outcome("passed", figure, limit)
    detail = (
        f"the training pass gives {len(watch.gaps)} sampled tokens other log-probabilities than the sampler did, by "
        f"{size:.2g} on average; look for dropout, a missing mask, other positions or another temperature"
    )
    return Outcome("warning", figure, limit, detail, cause="warning")
