"""Tells a trial, such as an LR finder or a warm-up pass, from the training that follows it.

That shows only once the trial is undone. The run then ends, and is made again with the trial's line passed over.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch

from ..audit.audit import Audit
from ..audit.watcher import AuditedStep, Watcher
from ..base.patching import Patches
from ..base.reporter import Reporter
from ..base.sites import Site, call_site
from ..base.stops import NotMeasured
from ..engines.protocol import Engine

LEAST_GROWTH = 1.01


class Trials:
    """Make it before the script starts."""

    def __init__(self, reporter: Reporter, patches: Patches) -> None:
        self._reporter = reporter
        self._first_site: Site = ()
        self._site: Site = ()
        # The engines that have gradients, until the first step.
        self._with_gradient: set[int] = set()
        self._has_kept_state = False
        self._first_engine: Engine | None = None
        self._first_weights = torch.empty(0, device="cpu")
        self._moving_steps = 0
        patches.wrap(torch.optim.Optimizer, "state_dict", self._keeping_state)
        patches.wrap(torch.optim.Optimizer, "load_state_dict", self._loading_state)
        patches.wrap(torch.nn.parallel.DistributedDataParallel, "__init__", self._wrapping)

    def _keeping_state(self, keep: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._has_kept_state |= self._first_engine is None
        return keep(*args, **kwargs)

    def _loading_state(self, load: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._has_kept_state = False  # accelerate moves the state so
        return load(*args, **kwargs)

    def _wrapping(self, wrap: Any, /, *args: Any, **kwargs: Any) -> None:
        if self._first_site and self._first_engine is None:
            self._end_if_elsewhere(call_site())
        wrap(*args, **kwargs)

    def may_be_running(self, audit: Audit) -> bool:
        """The script has kept the optimizer's first state to go back to, or multiplies its rate at every step."""
        rates = [step.rates[0] for step in audit.trajectory if step.rates and step.rates[0]]
        factors = [after / before for before, after in zip(rates, rates[1:])]
        is_sweeping = len(factors) > 2 and all(
            math.isclose(factor, factors[-1], rel_tol=1e-3) for factor in factors[1:]
        )
        return self._has_kept_state or (is_sweeping and factors[-1] > LEAST_GROWTH)

    def forward_starts(self) -> None:
        self._site = self._site or call_site()
        self._first_site = self._first_site or self._site

    def gradient_made(self, key: int) -> None:
        self._with_gradient.add(key)
        if self._first_engine is None:
            self._site = ()

    def passes_discarded(self, key: int) -> None:
        self._with_gradient.discard(key)
        if self._first_engine is None and not self._with_gradient:
            self._end_if_elsewhere(self._site)

    def step_ends(self, step: AuditedStep) -> None:
        site, self._site = self._site, ()
        if step.masters_before is None:
            return
        if self._first_engine is None:
            self._first_engine, self._first_weights = step.engine, step.masters_before.clone()
        is_the_first = step.engine is self._first_engine
        # A twin, such as a second critic, starts from the same weights right after the first has stepped.
        if self._moving_steps >= (1 if is_the_first else 2) and step.masters_before.equal(self._first_weights):
            self._end_if_elsewhere(site)
        self._moving_steps += is_the_first and step.update_norm > 0

    def _end_if_elsewhere(self, site: Site) -> None:
        parting = next((at for at, (was, now) in enumerate(zip(self._first_site, site)) if was != now), None)
        if parting is not None:
            trial = self._first_site[: parting + 1]
            self._reporter.publish(obstacles=replace(self._reporter.state.obstacles, trial=" ".join(trial)))
            self._reporter.end(NotMeasured(f"what ran at {trial[-1]} was a trial, and the training begins after it"))


class TrialWatch(Watcher):
    def __init__(self, trials: Trials) -> None:
        self._trials = trials

    def forward_starts(self, arguments: dict[Any, Any]) -> None:
        self._trials.forward_starts()

    def gradient_made(self) -> None:
        self._trials.gradient_made(id(self))

    def passes_discarded(self) -> None:
        self._trials.passes_discarded(id(self))

    def step_ends(self, step: AuditedStep) -> None:
        self._trials.step_ends(step)
