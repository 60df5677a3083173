"""Trains a small model with the script's config, driven as the script drives its own, against plain torch."""

from __future__ import annotations

import re
from dataclasses import replace

import torch

from zeromatrix.protocol.checks import WRONG_SCHEDULE, Outcome, worst
from zeromatrix.protocol.trials import Trial

from ..base.stops import CouldNotTell, StackFault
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
    found, in_step = _attempt(twin.recipe, ranks)
    if in_step and found.status == "failed" and not found.raised and "scheduler" in twin.recipe.config:
        config = {key: value for key, value in twin.recipe.config.items() if key != "scheduler"}
        without, in_step = _attempt(replace(twin.recipe, scheduler="none", config=config), ranks)
        found = replace(found, error=f"{WRONG_SCHEDULE}: {found.error}") if without.status == "passed" else found
    small = f"zeromatrix's own test model, trained with this config's features ({twin.features})"
    # The user's model has no tensor of that name.
    found = replace(found, error=re.sub(r" of \S+ is off by ", " of one of its weights is off by ", found.error))
    if found.raised and (reason := ran_out_of_memory(found.error)):
        if not in_step:
            raise Skip(reason)
        return Outcome("skipped", detail=reason)
    if not in_step:
        raise (StackFault if found.status == "failed" else CouldNotTell)(f"in {small}, {found.error}")
    if found.status == "unsupported":
        return Outcome("skipped", detail=f"DeepSpeed refuses {small}: {found.error}")
    detail = f"in {small}, {found.error}" if found.error else small
    return Outcome(found.status, found.figure, twin.recipe.limit, detail, crashed=found.raised)
