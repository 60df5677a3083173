"""Trains a small model with the script's config, driven as the script drives its own, against plain torch."""

from __future__ import annotations

import torch

from ..features import trial
from ..features.cases import features_of, spelled
from ..features.driving import driving_of
from ..features.runner import Ranks
from ..features.twin import case_of, twin_of, unlike_torch
from ..protocol import Outcome
from ..stops import CouldNotTell, StackFault
from ..training import Training


def run(training: Training) -> Outcome:
    engine, reporter, ranks = training.engine, training.reporter, training.job.ranks
    if engine.dp_world_size != ranks or engine.pipeline_parallelism or getattr(engine, "sequence_parallel_size", 1) > 1:
        return Outcome("skipped", detail="the script's model is split over the ranks, and the small model is not")
    if key := unlike_torch(engine._config._param_dict):
        return Outcome("skipped", detail=f"plain torch has nothing like the config's {key}")
    driving = driving_of(engine)
    case = case_of(engine, driving.driver, driving.bypasses)
    recipe = twin_of(engine, case, ranks)
    with torch.enable_grad(), torch.autocast(engine.device.type, enabled=False):
        own = trial.attempt(recipe, reporter.folder / "settings")
    found, in_step = Ranks(reporter.folder, reporter.rank, ranks).agree(own)
    twin = f"a small model with {spelled(features_of(case))}"
    if not in_step:
        raise (StackFault if found.status == "failed" else CouldNotTell)(f"in {twin}, {found.error}")
    if found.status == "unsupported":
        return Outcome("skipped", detail=f"DeepSpeed refuses {twin}: {found.error}")
    detail = f"in {twin}, {found.error}" if found.error else twin
    return Outcome(found.status, found.figure, recipe.limit, detail, crashed=found.raised)
