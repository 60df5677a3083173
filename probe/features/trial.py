"""Runs one recipe on this rank, and leaves the process fit for the next."""

from __future__ import annotations

import contextlib
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import deepspeed
import torch
import torch._dynamo

from zeromatrix.protocol.blame import NOT_THE_STACK
from zeromatrix.protocol.trials import Trial

from ..base.stops import describe
from .answers import RightAnswers, Weights
from .program.judge import worst_finding
from .program.training import train
from .recipe import Recipe
from .support import builder_of, is_refusal


def attempt(recipe: Recipe, folder: Path, answers: RightAnswers) -> Trial:
    """Trains the recipe both ways and compares. `folder` is for checkpoints, and the same on every rank."""
    device = torch.device(deepspeed.get_accelerator().current_device_name())
    try:
        right = answers.ask(recipe, device)
        outcome = _compared(recipe, folder, right)
        if outcome.raised:
            right()  # what plain torch can't do either is not DeepSpeed's fault
    except Exception as error:
        traceback.print_exc()
        return Trial("error", "reference", f"in plain torch, {describe(error)}", raised=True)
    return outcome


def _compared(recipe: Recipe, folder: Path, right: Callable[[], Weights]) -> Trial:
    with _fresh(recipe):
        try:
            engine = train(recipe, str(folder))
            what, figure, sentence = worst_finding(recipe, engine, right(), str(folder))
        except (Exception, SystemExit) as error:
            outcome = _raised(error, is_refusal(error, recipe))
            return replace(outcome, error=outcome.error.replace(f"{folder}/", ""))
        with contextlib.suppress(Exception):  # only to free memory; training has no need of it
            engine.destroy()
    if figure <= recipe.limit:
        return Trial("passed", figure=round(figure, 6))
    return Trial("failed", what, sentence, round(figure, 6) if math.isfinite(figure) else None)


def forget_model_parallelism() -> None:
    """DeepSpeed keeps a split model's groups of ranks for the whole process, and a recipe's model is not split."""
    vars(deepspeed.utils.groups).update(mpu=None, mesh_device=None)
    if recorded := sys.modules.get("deepspeed.runtime.tensor_parallel.init_utils"):
        vars(recorded).update(_TP_MODEL_INIT_ARGS=None)


def build(op: str) -> Trial:
    builder = builder_of(op)
    if builder is None:
        return Trial("unsupported", op, f"this release has no {op.removesuffix('Builder')} op for this device")
    try:
        builder.load(verbose=False)
    except Exception as error:
        return _raised(error, refused=False)
    return Trial("passed")


def _raised(error: BaseException, refused: bool) -> Trial:
    frames = traceback.extract_tb(error.__traceback__)
    symptom = f"{type(error).__name__} in {frames[-1].name}"
    if refused:
        return Trial("unsupported", symptom, describe(error), raised=True)
    traceback.print_exc()
    # The judge reads DeepSpeed's inner state, which a release is free to lay out in another way.
    in_the_judge = frames[-1].filename == worst_finding.__code__.co_filename
    # So small a model fills no device, so an OutOfMemoryError is the machine's too.
    ours = in_the_judge or "MemoryError" in symptom or NOT_THE_STACK.search(f"{error!r} {error}")
    return Trial("error" if ours else "failed", symptom, describe(error), raised=True)


@contextlib.contextmanager
def _fresh(recipe: Recipe) -> Iterator[None]:
    """Undoes what an engine leaves behind in the process."""
    linear = torch.nn.functional.linear
    try:
        # DeepSpeed compiles Muon's arithmetic with Inductor, which would take longer than all other cases.
        with torch._dynamo.config.patch(disable=not recipe.backend):
            yield
    finally:
        torch.nn.functional.linear = linear  # zero.Init replaces it for good
        del getattr(sys.modules.get("deepspeed.runtime.zero.parameter_offload"), "FWD_MODULE_STACK", [])[:]
        if recipe.backend:
            torch._dynamo.reset()
