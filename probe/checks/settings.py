"""Trains a small model with the script's config, driven as the script drives its own, against plain torch."""

from __future__ import annotations

import re
from dataclasses import replace

import torch

from zeromatrix.protocol.checks import CheckCause, Outcome, worst
from zeromatrix.protocol.trials import Trial

from ..base.stops import NotMeasured, StackFailed
from ..checkpoints.room import ran_out_of_memory
from ..features import trial
from ..features.answers import RightAnswers
from ..features.recipe import Recipe
from ..features.runner import Ranks
from ..features.twin import Twin
from ._subject import Finished, Skip


def run(finished: Finished) -> Outcome:
    reporter = finished.reporter
    ranks = Ranks(reporter.folder, reporter.rank, finished.job.ranks)
    torch.set_default_dtype(torch.float32)  # the script may have changed it
    _end_default_devices()
    trial.forget_model_parallelism()
    return worst([twin if isinstance(twin, Outcome) else _train(twin, ranks) for twin in finished.twins])


def _end_default_devices() -> None:
    """The script may have set one, or be training inside `with torch.device(...)`. It never runs again."""
    modes = [torch.overrides._pop_mode() for _ in torch.overrides._get_current_function_mode_stack()]
    for mode in reversed(modes):
        if type(mode).__name__ != "DeviceContext":
            torch.overrides._push_mode(mode)


def _attempt(recipe: Recipe, ranks: Ranks) -> tuple[Trial, bool]:
    return ranks.agree(trial.attempt(recipe, ranks.folder / "settings", RightAnswers(beside=False)))


def _train(twin: Twin, ranks: Ranks) -> Outcome:
    attempt, in_step = _attempt(twin.recipe, ranks)
    cause: CheckCause = "stale copy" if attempt.symptom == "16-bit copy" else ""
    if in_step and attempt.status == "failed" and not attempt.raised and "scheduler" in twin.recipe.config:
        config = {key: value for key, value in twin.recipe.config.items() if key != "scheduler"}
        without, in_step = _attempt(replace(twin.recipe, scheduler="none", config=config), ranks)
        if without.status == "passed":
            attempt = replace(attempt, error=f"the scheduler gives a wrong learning rate: {attempt.error}")
            cause = "wrong schedule"
    small = f"zeromatrix's own test model, trained with this config's features ({twin.features})"
    # The user's model has no tensor of that name.
    attempt = replace(attempt, error=re.sub(r" of \S+ is off by ", " of one of its weights is off by ", attempt.error))
    if attempt.raised and (reason := ran_out_of_memory(attempt.error)):
        if not in_step:
            raise Skip(reason)
        return Outcome("skipped", detail=reason)
    if not in_step:
        raise (StackFailed if attempt.status == "failed" else NotMeasured)(f"in {small}, {attempt.error}")
    if attempt.status == "unsupported":
        return Outcome("skipped", detail=f"DeepSpeed refuses {small}: {attempt.error}")
    detail = f"in {small}, {attempt.error}" if attempt.error else small
    return Outcome(attempt.status, attempt.figure, twin.recipe.limit, detail, crashed=attempt.raised, cause=cause)
