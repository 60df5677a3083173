"""Puts the audit around a row's workload, with the watchers that its job asks for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Callable

from zeromatrix.protocol.jobs import TrainingJob

from .. import engines
from ..audit.audit import Audit
from ..audit.observer import Observer
from ..audit.watcher import AuditedStep, Watcher
from ..base.reporter import Reporter
from ..checks import check_named
from ..engines.protocol import Engine
from ..engines.weights import NamedWeights
from ..handover.start import SameStart
from ..trace.recorder import Recorder


class _Announcing(Watcher):
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter

    def engine_starts(self, weights: NamedWeights) -> None:
        self._reporter.publish(phase="init", doing="starting the engine")

    def engine_started(self, engine: Engine) -> None:
        if engine.optimizer is not None:
            self._reporter.remark(*engine.advice())

    def step_ends(self, step: AuditedStep) -> None:
        if not self._reporter.state.has_stepped:
            self._reporter.publish(has_stepped=True)


class Judging(Watcher):
    """Has each step judged by those of the checks that do so."""

    def __init__(self, checks: list[str]) -> None:
        modules = {name: check_named(name) for name in checks}
        self._judges = {name: module.judge_step for name, module in modules.items() if hasattr(module, "judge_step")}

    def step_ends(self, step: AuditedStep) -> None:
        for name, judge in self._judges.items() if step.layout else ():
            if outcome := judge(step):
                step.outcomes[name] = outcome


def observe(
    job: TrainingJob,
    reporter: Reporter,
    recorder: Recorder,
    more: Callable[[], list[Watcher]] = list,
    on_step: Callable[[Audit], None] = lambda audit: None,
) -> Observer:
    """`more` gives further watchers for each engine."""

    def watchers(number: int) -> Iterator[Watcher]:
        yield _Announcing(reporter)
        yield SameStart(job, reporter.rank, number, recorder)
        yield from recorder.watchers()
        yield Judging(job.checks)
        yield from (check.WATCHER() for check in map(check_named, job.checks) if hasattr(check, "WATCHER"))
        yield from more()

    # An exception in the probe's own code must not pass for the stack's, or be caught by the workload.
    observer = Observer(watchers, on_step, on_error=reporter.end)
    observer.follow(engines.adapter())
    return observer
