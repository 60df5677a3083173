"""Is a model that is being trained left in evaluation mode?"""

from __future__ import annotations

from typing import Any

import torch

from zeromatrix.protocol.checks import Outcome

from ..audit.watcher import Watcher
from ..base.wording import some
from ..engines.protocol import Engine
from ..trace.dropout import module_settings
from ._subject import Training, not_applicable, warning


class ModeWatch(Watcher):
    def __init__(self) -> None:
        # The modules whose mode matters. None before the first pass.
        self.watched: dict[str, torch.nn.Module] | None = None
        self.have_trained: set[str] = set()

    def engine_started(self, engine: Engine) -> None:
        self._model = engine.module

    def forward_starts(self, arguments: dict[Any, Any]) -> None:
        if self.watched is None:
            modules = dict(self._model.named_modules())
            names = [name for name, settings in module_settings(self._model).items() if "training" in settings]
            self.watched = {name: modules[name] for name in names}

    def backward_starts(self) -> None:
        self.forward_starts({})
        assert self.watched is not None
        self.have_trained.update(name for name, module in self.watched.items() if module.training)


WATCHER = ModeWatch


def run(training: Training) -> Outcome:
    watch, layout = training.audit.watcher(ModeWatch), training.audit.layout
    if not watch.watched:
        return not_applicable("the model has no dropout and no batch norm")
    if layout is None:
        return Outcome("skipped", detail=training.audit.unknown)
    weights = {weight.name: weight.optimized and weight.parameter.requires_grad for weight in layout.weights}
    idle = [name for name in watch.watched if name not in watch.have_trained and _is_trained(name, weights)]
    if not idle:
        return Outcome("passed", 0, 0)
    return warning(
        f"dropout or batch norm is in evaluation mode throughout in a part that is trained: "
        f"{some([name or 'the model' for name in idle])}. If that is not meant, call model.train()"
    )


def _is_trained(name: str, weights: dict[str, bool]) -> bool:
    """Whether the nearest module around it that has weights trains any. A frozen backbone may well evaluate."""
    while True:
        inside = [is_trained for weight, is_trained in weights.items() if weight.startswith(f"{name}.".lstrip("."))]
        if inside or not name:
            return any(inside)
        name = name.rpartition(".")[0]
