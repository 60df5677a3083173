"""The batches of a script without a DataLoader: what it passes to its model, and the targets of torch's losses."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from ..audit.watcher import AuditedStep, Watcher
from ..base.patching import wrap
from ..engines.protocol import Engine
from . import rows
from .regrouping import Batch, Epoch, Stream

LOSSES = (
    *("cross_entropy", "nll_loss", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
)


class AtCalls(Watcher):
    """A sample is a row of each call of one pass. All engines share this one watcher.

    Args:
        given: The stream to replay. Without it, it records.
    """

    def __init__(self, given: Stream | None) -> None:
        self.stream = given or Stream([Epoch()])
        self.has_replayed = False
        self._records = given is None
        self._entries: list[torch.nn.Module] = []
        self._passes = self._calls = self._depth = 0
        self._in_backward = False
        for name in LOSSES:
            wrap(functional, name, self._losing)

    def engine_started(self, engine: Engine) -> None:
        if engine.optimizer is not None and engine.entry not in self._entries:
            self._entries.append(engine.entry)
            engine.entry.register_forward_pre_hook(self._enters, with_kwargs=True, prepend=True)
            engine.entry.register_forward_hook(self._returns, always_call=True)

    def _enters(self, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        self._depth += 1
        return self._fed((args, kwargs)) if self._depth == 1 else None

    def _returns(self, *_: Any) -> None:
        self._depth -= 1

    def _losing(self, loss: Any, /, input: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        return loss(input, self._fed(target) if self._calls and not self._depth else target, *args, **kwargs)

    def _fed(self, value: Any) -> Any:
        if self._in_backward or not torch.is_grad_enabled():
            return value
        batches, call = self.stream.epochs[0].batches, self._calls
        self._calls += 1
        if self._records:
            self._record(value, batches, is_first=not call)
        elif self._passes < len(batches) and all(call < len(sample) for sample in batches[self._passes]):
            self.has_replayed = True
            return rows.put_into(value, [sample[call] for sample in batches[self._passes]])
        return value

    @staticmethod
    def _record(value: Any, batches: list[Batch], *, is_first: bool) -> None:
        if is_first:
            batches.append([[] for _ in range(next(map(len, rows.tensors_in(value)), 1))])
        for sample, row in zip(batches[-1], rows.taken_apart(value, len(batches[-1]))):
            sample.append(row)

    def backward_starts(self) -> None:
        self._passes += bool(self._calls)
        self._calls, self._in_backward = 0, True

    def backward_ends(self) -> None:
        self._in_backward = False

    def step_ends(self, step: AuditedStep) -> None:
        self.stream.batches_per_step = self.stream.batches_per_step or self._passes
