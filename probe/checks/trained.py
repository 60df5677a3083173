"""Do the weights that are meant to learn do so?"""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.nn import Module

from zeromatrix.protocol.checks import Outcome, worst

from ..audit.audit import Audit
from ..audit.watcher import AuditedStep, Watcher
from ..base.models import models_beside, name_of
from ..base.objects import live_objects
from ..base.wording import some
from ..engines.protocol import Engine
from ..inspection import cuts
from ..inspection.language import why_hidden
from ..inspection.origins import Origins
from ..tensors import ranks
from ..tensors.views import SAMPLE_SIZE
from ._subject import Training, skipping_if_it_fails, warning

ADAPTER = re.compile(r"lora|adapter|ia3|prompt_encoder", re.IGNORECASE)
# Parts that by design learn in another way than through the loss, or not at all.
WITHOUT_GRADIENT = re.compile(r"indexer|router|codebook|quantiz|teacher|target|momentum|(?<![a-z])ema(?![a-z])")
CUTS = {
    "detached": "the gradient is cut off on its way there, as by detach()",
    "in a checkpoint": "they lie in a reentrant checkpoint whose inputs need no gradient; pass use_reentrant=False",
    "under no_grad": "they run under no_grad",
}
# These add a step to the weight and round once. Others may keep what is rounded away, or round at random.
PLAIN_OPTIMIZERS = ("Adam", "AdamW", "FusedAdam", "SGD", "RMSprop")


@dataclass
class Stray:
    """A weight that has had a gradient, and that its engine's optimizer doesn't have."""

    name: str
    owner: weakref.ref[Module]
    attribute: str
    # What its values added up to at that time.
    total: float

    @property
    def weight(self) -> torch.Tensor | None:
        return getattr(self.owner(), self.attribute, None)


class TrainedWatch(Watcher):
    def __init__(self) -> None:
        self.strays: dict[str, Stray] = {}
        self.not_a_number: list[str] = []
        # The share of the coordinates with a gradient that a step at the peak rate is too small to move, and that rate.
        self.rounded_away = self.peak_rate = 0.0
        self._steps = 0
        self._start_as_nan: dict[str, torch.Tensor] = {}
        self._has_looked_for_strays = False

    def engine_started(self, engine: Engine) -> None:
        self._engine = engine

    def backward_starts(self) -> None:
        if not (self._steps or self._start_as_nan):
            weights = self._engine.weights
            names = [name for name, weight in weights.module.named_parameters() if weight.is_floating_point()]
            self._start_as_nan = {name: weights.local(name).isnan().any() for name in names}

    def optimizer_starts(self) -> None:
        if self._has_looked_for_strays:
            return
        self._has_looked_for_strays = True
        model = self._engine.module
        given = {id(weight) for group in self._engine.optimizer.param_groups for weight in group["params"]}
        # A teacher or a perceptual loss says by its mode that it is not meant to learn.
        beside = {f"{name_of(other)}.": other for other in models_beside(model) if other.training}
        for prefix, outermost in {"": model, **beside}.items():
            for path, owner in outermost.named_modules():
                for attribute, weight in owner.named_parameters(recurse=False):
                    if weight.grad is not None and id(weight) not in given:
                        name = prefix + f"{path}.{attribute}".lstrip(".")
                        self.strays[name] = Stray(name, weakref.ref(owner), attribute, _total(weight))

    def step_ends(self, step: AuditedStep) -> None:
        self._steps += 1
        if self._steps == 1 and (flags := self._start_as_nan):
            are_nan = torch.stack([flag.to(self._engine.device) for flag in flags.values()]).tolist()
            self.not_a_number = [name for name, is_nan in zip(flags, are_nan) if is_nan]
        if not step.skipped and type(step.engine.optimizer).__name__ in PLAIN_OPTIMIZERS:
            self._note_rounding(step)

    def _note_rounding(self, step: AuditedStep) -> None:
        if all(movement.master.tensor.element_size() > 2 for movement in step.movements):
            return
        lost = counted = 0.0
        for movement in step.movements:
            eps = torch.finfo(movement.master.tensor.dtype).eps
            if movement.gradient is None:
                continue
            rates = [float(movement.settings.get(name) or 0) for name in ("lr", "initial_lr", "max_lr")]
            self.peak_rate = max(self.peak_rate, *rates)
            has_gradient = movement.gradient != 0
            # Adam moves a coordinate by at most about its rate, and momentum makes SGD's step longer.
            is_sgd = type(step.engine.optimizer).__name__ == "SGD"
            length = movement.gradient.abs() / (1 - movement.settings.get("momentum", 0)) if is_sgd else 1.0
            is_lost = has_gradient & (max(rates) * length < movement.before.values.abs() * eps / 4)
            sizes = torch.tensor([max(1, piece.size / SAMPLE_SIZE) for piece in movement.pieces], device="cpu")
            counted += float(sizes[movement.owners][has_gradient].sum())
            lost += float(sizes[movement.owners][is_lost].sum()) if eps > torch.finfo(torch.float32).eps else 0
        self.rounded_away = lost / counted if counted else 0.0


WATCHER = TrainedWatch


def _total(weight: torch.Tensor) -> float:
    stored = getattr(weight, "ds_tensor", getattr(weight, "_local_tensor", weight))
    return float(stored.detach().abs().sum(dtype=torch.float32))


def of_the_start(audit: Audit) -> Outcome | None:
    """It is asked by itself where the loss is not finite, as the run then never comes to its checks."""
    if not (names := audit.watcher(TrainedWatch).not_a_number):
        return None
    detail = f"these weights start as NaN: {some(names)}. They may never have been initialized or loaded"
    return Outcome("failed", len(names), 0, detail)


def run(training: Training) -> Outcome:
    audit, origins = training.audit, training.origins
    assert origins is not None
    if audit.layout is None:
        return Outcome("skipped", detail=audit.unknown)
    watch = audit.watcher(TrainedWatch)
    outcomes = [*filter(None, [of_the_start(audit)]), *_in_no_optimizer(audit, origins)]
    if watch.rounded_away > 0.5:
        outcomes.append(
            warning(
                f"the optimizer steps 16-bit weights, and even at the peak rate of {watch.peak_rate:g} the update of "
                f"{watch.rounded_away:.0%} of them is rounded away. Keep the weights in fp32, and use autocast"
            )
        )
    return worst([*outcomes, *_without_gradient(audit, origins), Outcome("passed", 0, 0)])


def _in_no_optimizer(audit: Audit, origins: Origins) -> Iterator[Outcome]:
    assert audit.layout is not None
    strays = audit.watcher(TrainedWatch).strays.values()
    optimizers = live_objects(lambda kind: issubclass(kind, torch.optim.Optimizer)) if strays else []
    groups = [group for optimizer in optimizers for group in vars(optimizer).get("param_groups", ())]
    taken = {id(weight) for group in groups for weight in group["params"]}
    taken |= {id(weight.parameter) for weight in audit.layout.weights if weight.given or weight.optimized}
    fresh: list[str] = []
    loaded: list[str] = []
    for stray in strays:
        owner, weight = stray.owner(), stray.weight
        # One that has moved is updated in some way of the script's own.
        if owner is not None and weight is not None and id(weight) not in taken and _total(weight) == stray.total:
            (fresh if origins.is_fresh(owner, stray.attribute) else loaded).append(stray.name)
    if fresh:
        detail = f"these weights are freshly initialized and get gradients, but are in no optimizer: {some(fresh)}"
        yield Outcome("failed", len(fresh), 0, f"{detail}. They keep their random values")
    if loaded:
        yield warning(
            f"these loaded weights get gradients, but are in no optimizer: {some(loaded)}. "
            "If they are meant to stay as they are, set requires_grad=False"
        )


def _without_gradient(audit: Audit, origins: Origins) -> Iterator[Outcome]:
    assert audit.layout is not None
    if audit.gradients is None or audit.gradients_unknown or audit.engine.mesh.degrees:
        return
    reached = set().union(*ranks.gathered(audit.gradients.ever_reached, ranks.world()))
    unreached = {id(weight.parameter) for at, weight in enumerate(audit.layout.optimized) if at not in reached}
    layers = {
        name: module
        for name, module in audit.engine.module.named_modules()
        if _is_layer_of(module, unreached) and not WITHOUT_GRADIENT.search(name)
    }
    if not layers:
        return
    if why := why_hidden(audit):
        yield Outcome("skipped", detail=f"{some(list(layers))} got no gradient, and {why}")
        return
    with skipping_if_it_fails():
        cut_off = cuts.cut_off(audit, layers)
    for cut, why in CUTS.items():
        names = [name for name in cut_off if cut_off[name] == cut]
        adapters = [name for name in names if ADAPTER.search(name)]
        fresh = [name for name in names if any(origins.is_fresh(layers[name], own) for own in layers[name]._parameters)]
        if cut == "under no_grad":  # that is how a backbone is frozen, but nobody freezes an adapter so
            if adapters:
                yield warning(_never_reached(adapters, why))
        elif adapters or fresh:
            yield Outcome("failed", len(adapters or fresh), 0, _never_reached(adapters or fresh, why))
        elif names:
            yield warning(_never_reached(names, why))


def _is_layer_of(module: Module, weights: set[int]) -> bool:
    """Whether it is a single layer, all of whose trainable weights are among these."""
    trainable = [weight for weight in module.parameters(recurse=False) if weight.requires_grad]
    if not trainable or not weights.issuperset(map(id, trainable)):
        return False
    return not any(next(child.parameters(), None) is not None for child in module.children())


def _never_reached(names: Sequence[str], why: str) -> str:
    return f"these modules run and are in the optimizer, but never get a gradient: {some(names)}. The cause: {why}"
