"""The runs of one parity row. Each is made once, when a comparison first asks for it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from zeromatrix.comparison.compare import Comparison, compare
from zeromatrix.comparison.excuses import Excuses
from zeromatrix.comparison.trace import Trace, opened
from zeromatrix.model.differences import Restart, Witness
from zeromatrix.model.records import Result
from zeromatrix.protocol.trace import COMPILED, MODULES, RESUMED
from zeromatrix.protocol.variation import AS_IT_IS, Variation


class Run(NamedTuple):
    variation: Variation = AS_IT_IS
    ways: tuple[str, ...] = ()

    def also(self, *ways: str) -> "Run":
        return self._replace(ways=tuple(sorted({*self.ways, *ways})))

    def varied(self, **changes: Any) -> "Run":
        return self._replace(variation=replace(self.variation, **changes))

    @property
    def unbroken(self) -> "Run":
        """For a resumed run, the one whose checkpoint it starts from."""
        own = self.variation
        if own.reshards:
            own = Variation(last_step=own.last_step, epoch_steps=own.epoch_steps) if own.epoch_steps else AS_IT_IS
        return Run(own, tuple(way for way in self.ways if way != RESUMED))


OWN = Run()


@dataclass(frozen=True)
class Pairing:
    """Two runs that should be the same training. The noise is measured on `old`."""

    old: Run
    new: Run

    def also(self, *ways: str) -> "Pairing":
        return Pairing(self.old.also(*ways), self.new.also(*ways))

    def varied(self, **changes: Any) -> "Pairing":
        return Pairing(self.old.varied(**changes), self.new.varied(**changes))

    def witness(self, asked: Witness) -> Run:
        run = (self.old if asked.side == "old" else self.new).also(*asked.ways)
        shows_the_compiler = self.old.variation.uncompiled and not run.variation.uncompiled
        return run.also(COMPILED) if MODULES in asked.ways and shows_the_compiler else run


class Runs:
    def __init__(self, train: Callable[[Run], Result], excuses: Excuses) -> None:
        self._train, self.excuses = train, excuses
        self._made: dict[Run, Result] = {}

    def result(self, run: Run) -> Result:
        if run not in self._made:
            if RESUMED in run.ways:
                self.result(run.unbroken)
            self._made[run] = self._train(run)
        return self._made[run]

    def trace(self, run: Run) -> Trace:
        """Of a run that has left one."""
        file = self.result(run).trace
        assert file is not None
        return opened(file)

    def compared(self, pairing: Pairing, restart: Restart | None = None, split_until: int | None = None) -> Comparison:
        """Makes the further runs that the comparison asks for."""
        old, new = self.result(pairing.old), self.result(pairing.new)
        witnesses: dict[Witness, Result] = {}
        while True:
            found = compare(old, new, self.excuses, witnesses, restart, split_until)
            wanted = next((each.witness for each in found.needs if each.witness not in witnesses), None)
            if wanted is None:
                return found
            witnesses[wanted] = self.result(pairing.witness(wanted))
