"""One attempt on an axis: whether a variant is a fit witness, and if so how it compares."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from zeromatrix.comparison import samples
from zeromatrix.comparison.compare import Comparison
from zeromatrix.comparison.statements import Difference, Link, NotCompared, Position, Remark
from zeromatrix.comparison.trace import EngineTrace, percent
from zeromatrix.model.records import STAGE, Result
from zeromatrix.parity.runs import Pairing, Runs
from zeromatrix.parity.variants import PLACEHOLDERS, Own
from zeromatrix.protocol.blame import OUT_OF_MEMORY
from zeromatrix.protocol.trace import NO_DROPOUT, UNCOUPLED
from zeromatrix.protocol.variation import AS_IT_IS

STEADY_LOSS_SCALE = 256
LOGGED_TOLERANCE = 0.02


@dataclass(frozen=True)
class Attempt:
    status: Literal["passed", "failed", "error", "skipped"]
    # Why there is no verdict, for `error` and `skipped`.
    reason: str = ""
    comparison: Comparison = field(default_factory=Comparison)
    # Whether another variant of the axis may do better.
    may_retry: bool = True
    is_only_logged: bool = False

    @property
    def difference(self) -> Difference | None:
        return next(iter(self.comparison.differences), None) if self.status == "failed" else None

    def remarking(self, text: str) -> "Attempt":
        return replace(self, comparison=replace(self.comparison, remarks=[*self.comparison.remarks, Remark(text)]))


def unfit(result: Result, name: str) -> Attempt | None:
    """A run that doesn't train, or fails its own checks, is no witness."""
    row = result.row
    if row.status == "passed" and result.trace:
        return None
    if OUT_OF_MEMORY.search(row.error):
        return Attempt("skipped", f"{name} doesn't fit in memory; try a model with fewer layers")
    if STAGE in result.conditions_of("setting") and not row.optimizer_steps:
        return Attempt("skipped", "the script chooses its engine itself; pass it {stage}, and have it follow that")
    if failed := [check for check in result.checks if check.status in ("failed", "xfailed")]:
        return Attempt("error", f"{name} fails its own `{failed[0].name}` check: {failed[0].detail}")
    return Attempt("error", f"{name} didn't finish: {row.error or 'it left no trace'}")


def _unfit_pairing(runs: Runs, pairing: Pairing) -> Attempt | None:
    """Of the user's own run it is asked only that it has trained: its checks are judged apart."""
    for run, name in ((pairing.new, "NEW"), (pairing.old, "OLD")):
        result = runs.result(run)
        is_own = run.varied(loss_scale=0).variation == AS_IT_IS
        if not (is_own and result.trace) and (found := unfit(result, name)):
            return found
    return None


def _engines(runs: Runs, pairing: Pairing) -> tuple[EngineTrace, EngineTrace]:
    return runs.trace(pairing.old).engines[0], runs.trace(pairing.new).engines[0]


def attempt(runs: Runs, own: Own, pairing: Pairing, splits: bool = False) -> Attempt:
    """With `splits`, the two divide a step's samples otherwise."""
    if splits and own.trace.engines[0].tables["draws"].any():  # another split draws other numbers
        found = _attempt(runs, own, pairing.also(NO_DROPOUT), splits)
        return found.remarking("both ran without dropout")
    return _attempt(runs, own, pairing, splits)


def _attempt(runs: Runs, own: Own, pairing: Pairing, splits: bool) -> Attempt:
    if found := _unfit_pairing(runs, pairing):
        row = runs.result(pairing.new).row
        if own.model_parallelism and row.ranks == 1 and row.status == "failed" and not row.optimizer_steps:
            return Attempt("skipped", f"the script doesn't run on one rank: {row.error}", may_retry=False)
        return found
    old, new = _engines(runs, pairing)
    steps = min(old.steps, new.steps)
    same = samples.steps_with_same_samples(old, new)
    if splits and (found := _without_the_split(own, pairing, old, new, same)):
        return found
    if old.header.skipped[:steps] != new.header.skipped[:steps] and not pairing.old.variation.loss_scale:
        found = _attempt(runs, own, pairing.varied(loss_scale=STEADY_LOSS_SCALE), splits)
        return found.remarking(
            f"both had a fixed loss scale of {STEADY_LOSS_SCALE}, as they overflowed at different steps"
        )
    until = min(steps, same or steps) if splits else None
    found = judged(runs.compared(pairing, split_until=until), same is not None)
    if found.status == "failed" and splits and old.header.couplings and UNCOUPLED not in pairing.old.ways:
        parts = " and ".join(old.header.couplings)
        found = _attempt(runs, own, pairing.also(UNCOUPLED), splits)
        return found.remarking(f"the model depends on the batch split by design, so this was turned off: {parts}")
    if until and until < steps:
        why = f"from step {until + 1} on the two splits have different samples, as at the end of an epoch"
        found.comparison.not_compared.append(NotCompared("the later steps", why))
    return found if runs.excuses.allows("loss") else _with_logged_loss(found, old, new, until or steps)


def _without_the_split(
    own: Own, pairing: Pairing, old: EngineTrace, new: EngineTrace, same: int | None
) -> Attempt | None:
    """Why the second run is not the first one's samples in another split."""
    has_same_ranks = pairing.old.variation.ranks == pairing.new.variation.ranks
    if has_same_ranks and old.header.micro_steps == new.header.micro_steps:
        return Attempt(
            "skipped", f"the script doesn't take its accumulation from the config; {PLACEHOLDERS}", may_retry=False
        )
    if same != 0:
        return None
    if not own.has_handle:
        return Attempt(
            "skipped", f"with another split in its config the script trains on different samples; {PLACEHOLDERS}"
        )
    causes = "as when each rank draws its own, or they are grouped by length or packed; shard one global sample order"
    return Attempt("error", f"the first step of NEW has different samples, {causes}", may_retry=False)


def judged(found: Comparison, saw_samples: bool = True, is_restart: bool = False) -> Attempt:
    """Two runs with other samples say nothing of the training, unless one is the other resumed."""
    first = next(iter(found.differences), None)
    if first and first.kind == "data" and not is_restart:
        return Attempt("error", f"the two have different data: in NEW, {first.text}", found, may_retry=False)
    if first and not saw_samples and first.position.link != Link.INPUT and not is_restart:
        why = f"in NEW, {first.text}; but no input passes through the engine, so the two may have had different samples"
        return Attempt("error", why, found, may_retry=False)
    if first:
        return Attempt("failed", comparison=found)
    if found.doubts or not found.evidence:
        return Attempt("error", next(iter(found.doubts), "the comparison did not finish"), found, False)
    return Attempt("passed", comparison=found)


def _with_logged_loss(found: Attempt, old: EngineTrace, new: EngineTrace, steps: int) -> Attempt:
    """A framework keeps a loss of its own for the log, which may be off while the training is right."""
    count = min(steps, *(len(side.tables.get("logged", ())) for side in (old, new)))
    if found.status != "passed" or not count:
        return found
    with np.errstate(all="ignore"):
        was, now = (side.tables["logged"][:count] / side.tables["loss"][:count] for side in (old, new))
        factor = float(np.median(now / was))
    if not abs(factor - 1) > LOGGED_TOLERANCE:
        return found
    text = (
        f"Trainer logs {new.tables['logged'][0]:.4g} for step 1 against OLD's {old.tables['logged'][0]:.4g}, "
        f"which is {percent(factor)} of it at each step"
    )
    difference = Difference("loss", "", Position(1, Link.LOSS), text, abs(factor - 1), LOGGED_TOLERANCE, factor)
    return Attempt("failed", comparison=replace(found.comparison, differences=[difference]), is_only_logged=True)
