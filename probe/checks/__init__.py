"""One module for each entry of CHECKS. Each has `run(training) -> Outcome`, which every rank calls.

A check that watches the measured steps also has `judge_step(step) -> Outcome | None`, or names a `Watcher`
class as `WATCHER`. Its `run` finds that engine's instance with `training.audit.watcher`.
"""

from __future__ import annotations

import importlib
from types import ModuleType


def check_named(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")
