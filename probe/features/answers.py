"""Gets each recipe's right answer from plain torch, where it can in a second process while DeepSpeed trains."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import pickle
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor

import torch

from .program.reference import train_plainly
from .recipe import Recipe

Weights = dict[str, torch.Tensor]


def _pickled_answer(recipe: Recipe, device: torch.device) -> bytes:
    # As tensors they would come back through shared memory, with an open file for each.
    return pickle.dumps(train_plainly(recipe, device))


class RightAnswers:
    """`beside` forks, so it is for a CPU, before the ranks meet."""

    def __init__(self, beside: bool) -> None:
        self._helper = ProcessPoolExecutor(1, multiprocessing.get_context("fork")) if beside else None
        if self._helper:
            self._helper.submit(int).result()  # the first task forks

    def ask(self, recipe: Recipe, device: torch.device) -> Callable[[], Weights]:
        """What waits for the answer. Plain torch's exception comes from this call, or else from that one."""
        if self._helper:
            with contextlib.suppress(BrokenExecutor):
                pending = self._helper.submit(_pickled_answer, recipe, device)
                return functools.partial(_awaited, pending, recipe, device)
        weights = train_plainly(recipe, device)
        return lambda: weights

    def close(self) -> None:
        if self._helper:
            self._helper.shutdown()


def _awaited(pending: Future[bytes], recipe: Recipe, device: torch.device) -> Weights:
    """A failure is repeated here, so that an exception has its traceback and a crash loses only its own case."""
    if pending.exception():
        return train_plainly(recipe, device)
    weights: Weights = pickle.loads(pending.result())
    return weights
