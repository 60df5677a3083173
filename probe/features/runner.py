"""Runs trials on all ranks in step, and keeps a journal from which a new job can go on after a crash or a hang."""

from __future__ import annotations

import gc
import json
import logging
import math
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from zeromatrix.protocol.trials import Trial

from ..base.meetings import Meetings
from . import trial
from .answers import RightAnswers
from .cases import PLAIN, Case, name_of, recipe_of, values_of
from .support import lacking

# How long a rank that has raised waits for the others, which may be stuck in a collective.
STRANDED_SECONDS = 10


class OutOfStep(Exception):
    """These processes can't be trusted with another trial."""


class Ranks:
    """Agrees on the outcome of each trial."""

    def __init__(self, folder: Path, rank: int, count: int) -> None:
        self.folder, self.rank, self.count = folder, rank, count
        self.round = 0
        self._meetings = Meetings(folder / "votes", rank, count)

    def agree(self, own: Trial) -> tuple[Trial, bool]:
        """The first exception or else the worst figure, and whether all ranks ended in the same place."""
        self.round += 1
        votes = self._meetings.gather([time.time(), asdict(own)], STRANDED_SECONDS if own.raised else math.inf)
        outcomes = [Trial(**vote[1]) for vote in sorted(votes, key=lambda vote: vote[0])]
        raised = [outcome for outcome in outcomes if outcome.raised]
        if raised:
            return raised[0], len(raised) == self.count and all(map(raised[0].is_like, raised))
        return max(outcomes, key=lambda each: (each.status == "failed", each.figure or 0, each.symptom)), True


class CaseRunner:
    """`announce` is told the name of each trial before it starts, and whether it builds or compiles."""

    def __init__(
        self, ranks: Ranks, journal: Path, backend: str, announce: Callable[[str, bool], None], answers: RightAnswers
    ) -> None:
        self.ranks, self.journal, self.backend, self.announce = ranks, journal, backend, announce
        self.answers = answers
        lines = journal.read_text("utf-8").splitlines() if journal.exists() else []
        self.known = {entry.pop("name"): Trial(**entry) for entry in map(json.loads, lines)}
        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)

    def attempt(self, case: Case) -> Trial:
        for value in values_of(case):
            if value.needs and lacking(value.needs):
                return Trial("unsupported", value.needs, lacking(value.needs))
        for op in (value.op for value in values_of(case) if value.op):
            name = f"building {op.removesuffix('Builder')}"
            if name not in self.known:
                self.announce(name, True)
                self._record(name, *self.ranks.agree(trial.build(op)))
            if self.known[name].status != "passed":
                return self.known[name]
        name = name_of(case)
        if name not in self.known:
            self.announce(name, case["compile"] != PLAIN["compile"])
            self._record(name, *self._run(case))
            if self.known[name].raised:
                self._prove_sound({**PLAIN, "stage": case["stage"]})
        return self.known[name]

    def _run(self, case: Case) -> tuple[Trial, bool]:
        print(f"case: {name_of(case)}", flush=True)
        folder = self.ranks.folder / f"trial{self.ranks.round}"
        own = trial.attempt(recipe_of(case, self.ranks.count, self.backend), folder, self.answers)
        # DeepSpeed collects several times in every start, so what stays is put out of the collector's sight.
        gc.collect()
        gc.freeze()
        agreed = self.ranks.agree(own)
        if self.ranks.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
        return agreed

    def _record(self, name: str, outcome: Trial, in_step: bool) -> None:
        self.known[name] = outcome
        if self.ranks.rank == 0 or not in_step:
            with self.journal.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"name": name, **asdict(outcome)}) + "\n")
        if not in_step:
            raise OutOfStep

    def _prove_sound(self, plain: Case) -> None:
        """An exception may leave DeepSpeed's globals so that right cases fail. Then new processes must go on."""
        before = self.known.get(name_of(plain))
        if before is not None and before.status == "passed" and self._run(plain)[0].status != "passed":
            raise OutOfStep
