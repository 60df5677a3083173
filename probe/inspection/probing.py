"""Asks a model what its outputs depend on, on all ranks together: a sharded model needs them for every pass."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ..audit.audit import Audit
from ..tensors import ranks
from . import reach
from .language import look_inside
from .passes import PassWatch
from .reach import Layer, Question, Reach
from .replay import replaying, without_checkpointing


class Prober:
    """Every rank must make the same calls."""

    def __init__(self, audit: Audit) -> None:
        self._audit, self._watch = audit, audit.watcher(PassWatch)
        self._names = {module: name for name, module in audit.engine.module.named_modules()}

    def spread(self, count: int) -> list[Question]:
        """Questions on the kept micro-batches in turn. There are none unless every rank has some."""
        by_pass = [reach.questions(self._watch, one, count) for one in self._watch.kept]
        by_rank = ranks.gathered([bool(questions) for questions in by_pass], ranks.world())
        common = [questions for questions, *have in zip(by_pass, *by_rank) if all(have)]
        return [common[at % len(common)][at] for at in range(count)] if common else []

    def along(self, question: Question, count: int) -> list[Question]:
        """Further positions of that question's row."""
        one = next(one for one in self._watch.kept if any(call is question.call for call in one.calls))
        return reach.questions(self._watch, one, count)

    def ask(self, question: Question, layer: Layer | None = None) -> Reach | None:
        return reach.answer(self._watch, question, self._names, layer)


@contextlib.contextmanager
def probing(audit: Audit) -> Iterator[Prober]:
    look_inside(audit)
    with replaying(audit.engine, audit.watcher(PassWatch).modes), without_checkpointing():
        yield Prober(audit)
