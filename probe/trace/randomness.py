"""Seeds a run, and marks the random numbers that its model draws."""

from __future__ import annotations

import contextlib
import random
import sys
import zlib
from collections.abc import Iterator
from typing import Any, Callable

import torch

from .. import device
from ..audit.watcher import AuditedStep, Watcher
from ..base.patching import when_imported, wrap
from ..tensors.views import checksum

SCRIPT_SEED, RESUMED_SEED, OTHER_SEED = 20_011, 40_009, 7_919
_offset = 0


def seed(value: int) -> None:
    random.seed(value)
    torch.default_generator.manual_seed(value + _offset)
    device.seed(value + _offset)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(value)


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """Leaves the generators as they were, so that the next call draws the same numbers."""
    of_python, of_the_host, of_the_device = random.getstate(), torch.get_rng_state(), device.generator_state()
    numpy = sys.modules.get("numpy.random")
    of_numpy = numpy and numpy.get_state()
    try:
        yield
    finally:
        random.setstate(of_python)
        torch.set_rng_state(of_the_host)
        device.set_generator_state(of_the_device)
        if numpy:
            numpy.set_state(of_numpy)


def seed_script(rank: int, *, is_resumed: bool) -> None:
    """A script that sets no seed then repeats itself. Its ranks and a resumed run draw other numbers, as they would."""
    value = rank + (RESUMED_SEED if is_resumed else SCRIPT_SEED)
    seed(value)
    when_imported("numpy.random", lambda module: module.seed(value))


def change_every_seed() -> None:
    """A generator that the script makes and seeds itself is left alone: what it gives counts as loaded."""
    global _offset
    _offset = OTHER_SEED

    def with_another(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def other(value: Any) -> Any:
            return value + OTHER_SEED if isinstance(value, int) else value

        return original(*map(other, args[:1]), *args[1:], **{name: other(value) for name, value in kwargs.items()})

    for owner, name in ((torch, "manual_seed"), (torch.random, "manual_seed"), (random, "seed")):
        wrap(owner, name, with_another)
    for name in () if device.is_cpu() else ("manual_seed", "manual_seed_all"):
        if hasattr(owner := getattr(torch, device.kind()), name):
            wrap(owner, name, with_another)
    when_imported("numpy.random", lambda module: wrap(module, "seed", with_another))


class DrawWatch(Watcher):
    """For each step, a mark of where the generators stood around each forward pass; 0 if those drew nothing."""

    def __init__(self) -> None:
        self.marks: list[int] = []
        self._running = 0
        self._before: int | None = None

    def forward_starts(self, arguments: dict[Any, Any]) -> None:
        if self._before is None:
            self._before = position()

    def backward_starts(self) -> None:
        before, self._before = self._before, None
        if before != (after := position()) and before is not None:
            self._running = zlib.crc32(b"%d %d" % (before, after), self._running)

    def passes_discarded(self) -> None:
        self._running = 0

    def step_ends(self, step: AuditedStep) -> None:
        self.marks.append(self._running)
        self._running = 0


def position() -> int:
    """A draw from a copy of the CPU's generator, as its state has no fixed form, and the device's own state."""
    copy = torch.Generator()
    copy.set_state(torch.get_rng_state())
    mark = int(torch.randint(1 << 31, (), generator=copy, device="cpu"))
    return mark if device.is_cpu() else mark ^ checksum(device.generator_state())
