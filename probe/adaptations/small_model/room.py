"""Stops a run on a CPU that would not fit its memory or its time, before it fills either.

Each estimate is low, so that a run which would fit is not stopped.
"""

from __future__ import annotations

import time
import weakref
from dataclasses import replace
from typing import Any, Callable, NoReturn

import torch
from torch.nn.modules import module as modules

from zeromatrix.protocol.adaptations import Room
from zeromatrix.protocol.jobs import ScriptJob
from zeromatrix.protocol.stages import DDP

from ...audit.watcher import AuditedStep, Watcher
from ...base.patching import Patches, when_imported, wrap_everywhere
from ...base.reporter import Reporter
from ...base.stops import NotMeasured
from ...base.wording import size
from ...base.wording import weights as in_words
from ...engines.weights import NamedWeights
from ...trace.inputs import named_tensors
from . import estimates, loaders
from .loaders import Wanted
from .sources import SNAPSHOTS

# A loaded weight, with its copies as it is cast and handed over; and what training adds to a weight.
BYTES_TO_LOAD, BYTES_TO_TRAIN = 12, 12
# What a fast core does in a second, and what a weight costs for each token.
CORE_FLOPS, FLOPS_OF_A_WEIGHT = 1e11, 6
FEWEST_TOKENS = 128
# The share of its memory that a rank may fill with weights, before the rest of them are only counted.
MOST_FOR_WEIGHTS = 0.5
# The steps of a small copy's run should take less than this at that speed, as a command makes a dozen runs.
SECONDS_OF_A_COPY = 4


class RoomWatch(Watcher):
    """Make it before the script starts."""

    def __init__(
        self, job: ScriptJob, room: Room, reporter: Reporter, patches: Patches, is_compiled: Callable[[], bool]
    ) -> None:
        self._job, self._room, self._reporter, self._is_compiled = job, room, reporter, is_compiled
        self._first_pass_at = 0.0
        self._made: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._bytes_made = self._tokens = self._weights_of_a_token = 0
        # All weights, once they have filled too much. The later ones are only counted.
        self._counted: list[torch.Tensor] = []
        self._name = ""
        self._hook = modules.register_module_parameter_registration_hook(self._weight_made)
        patches.on_undo(self._hook.remove)
        patches.wrap(torch.optim.Optimizer, "__init__", self._making_optimizer)
        if not job.adapting.small:
            loaders.follow(self._loading, self._building)
            when_imported(SNAPSHOTS, lambda hub: wrap_everywhere(hub, "snapshot_download", self._downloading))

    def _stop(self, message: str) -> NoReturn:
        """At once, as the script may catch an exception."""
        self._reporter.end(NotMeasured(message, cause="too large"))

    def _require_memory(self, what: str, needed: float) -> None:
        if needed > self._room.memory:
            self._stop(_too_large(what, needed, self._job.ranks, self._room))

    def _require_time(self, what: str, count: float, tokens: int, most_seconds: float) -> None:
        seconds = FLOPS_OF_A_WEIGHT * count * tokens * self._job.steps / CORE_FLOPS
        if seconds > most_seconds:
            steps = f"{self._job.steps} steps of {tokens} tokens or more"
            self._stop(f"{what} needs at least {seconds:.0f} s for {steps}, and the limit is {most_seconds:g} s")

    def _downloading(self, download: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A pipeline fetches all of its models before it looks at any."""
        if count := estimates.weights_to_download(download, args, kwargs):
            self._require_room_for(f"a model in {args[0] if args else kwargs['repo_id']}", count)
        return download(*args, **kwargs)

    def _loading(self, wanted: Wanted, load: Callable[..., Any], options: dict[str, Any]) -> Any:
        assert wanted.source is not None
        self._building(wanted)
        return load(wanted.source.place, **options)

    def _building(self, wanted: Wanted) -> dict[str, Any]:
        self._require_room_for(wanted.name, estimates.weights_of(wanted))
        return {}

    def _require_room_for(self, model: str, count: int) -> None:
        self._reporter.publish(obstacles=replace(self._reporter.state.obstacles, can_shrink=True))
        what = f"{model}, with about {in_words(count)} weights,"
        self._require_memory(what, count * BYTES_TO_LOAD)
        self._require_time(what, count, FEWEST_TOKENS, self._room.seconds)

    def _weight_made(self, module: torch.nn.Module, name: str, weight: torch.Tensor | None) -> torch.Tensor | None:
        """Gives what the module gets in its place. A layer fills its weights only after it has registered them."""
        if weight is None:
            return None
        if self._counted:
            self._counted.append(weight)
            return None
        self._made[id(weight)] = weight
        self._bytes_made += _bytes(weight)
        most = MOST_FOR_WEIGHTS * self._room.memory
        if self._bytes_made > most:  # some may have been freed or sharded since
            self._bytes_made = sum(map(_bytes, self._made.values()))
        if self._bytes_made <= most:
            return None
        self._counted = list(self._made.values())
        torch.set_default_device("meta")
        return torch.nn.Parameter(weight.detach().to("meta"), weight.requires_grad)

    def stop_if_only_counting(self) -> None:
        """The model is whole once the script makes an optimizer, or fails for its weights that have no values."""
        if self._counted:
            self._stop(_too_large(_name(self._counted), _bytes_to_train(self._counted), self._job.ranks, self._room))

    def _making_optimizer(self, start: Any, /, *args: Any, **kwargs: Any) -> None:
        self.stop_if_only_counting()
        start(*args, **kwargs)

    def engine_starts(self, weights: NamedWeights) -> None:
        self.stop_if_only_counting()
        self._hook.remove()
        model = weights.module
        every = list(model.parameters())
        self._name = _name(every)
        shards = 1 if self._job.stage in (0, DDP) else self._job.ranks
        self._require_memory(self._name, _bytes_to_train(every) / shards)
        layers = [
            layer
            for name, layer in model.named_modules()
            if not isinstance(layer, torch.nn.Embedding) and "expert" not in name
        ]
        self._weights_of_a_token = sum(_count(weight) for layer in layers for weight in layer.parameters(recurse=False))

    def forward_starts(self, arguments: dict[Any, Any]) -> None:
        if not self._weights_of_a_token:
            return
        self._first_pass_at = self._first_pass_at or time.monotonic()
        tokens = [tensor for _, tensor in named_tensors(arguments) if tensor.dtype == torch.long and tensor.dim() <= 2]
        self._tokens += tokens[0].numel() if tokens else 0
        adapting = self._job.adapting
        can_cut_more = adapting.small and adapting.most_micro_batch > 1
        self._require_time(
            self._name,
            self._weights_of_a_token,
            self._tokens,
            SECONDS_OF_A_COPY if can_cut_more else self._room.seconds,
        )

    def backward_ends(self) -> None:
        """The cost of an image or a sound shows only here. Compiling takes its time only once."""
        if not (self._weights_of_a_token and self._first_pass_at) or self._is_compiled():
            return
        seconds = (time.monotonic() - self._first_pass_at) * self._job.steps
        if seconds > self._room.seconds and self._reporter.state.obstacles.can_shrink:
            self._stop(
                f"{self._name} needs about {seconds:.0f} s for {self._job.steps} steps, "
                f"and the limit is {self._room.seconds:g} s"
            )

    def step_ends(self, step: AuditedStep) -> None:
        self._weights_of_a_token = 0


def _too_large(what: str, needed: float, ranks: int, room: Room) -> str:
    return f"{what} needs about {size(needed * ranks)} on {ranks} rank(s), and {size(room.memory * ranks)} are free"


def _name(every: list[torch.Tensor]) -> str:
    return f"the model, with {in_words(sum(map(_count, _distinct(every))))} weights,"


def _distinct(every: list[torch.Tensor]) -> list[torch.Tensor]:
    return list({id(weight): weight for weight in every}.values())


def _count(weight: torch.Tensor) -> int:
    return int(getattr(weight, "ds_numel", weight.numel()))


def _bytes(weight: torch.Tensor) -> int:
    return 0 if weight.is_meta else weight.numel() * weight.element_size()


def _bytes_to_train(every: list[torch.Tensor]) -> int:
    return sum(
        _count(weight) * (weight.element_size() + BYTES_TO_TRAIN * weight.requires_grad) for weight in _distinct(every)
    )
