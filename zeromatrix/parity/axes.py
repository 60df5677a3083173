"""Judges each axis: tries its variants in turn, and asks a further run which side is the odd one out."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from zeromatrix.comparison.compare import Comparison
from zeromatrix.comparison.statements import Difference, NotCompared
from zeromatrix.model.axes import Axis
from zeromatrix.model.differences import Restart
from zeromatrix.parity import variants, wording
from zeromatrix.parity.attempts import Attempt, attempt, judged, unfit
from zeromatrix.parity.runs import OWN, Pairing, Run, Runs
from zeromatrix.parity.variants import NoVariant, Own, Variant
from zeromatrix.protocol.trace import RESUMED
from zeromatrix.protocol.variation import (
    AS_IT_IS,
    LOST_SETTINGS,
    NOT_CONVERTED,
    SHORT_EPOCH,
    Variation,
    needs_shorter_epochs,
)

RESTART_ARGUMENTS = "name the arguments that resume the script with --restart, or `restart` in matrix.yaml"


@dataclass(frozen=True)
class Outcome:
    status: str
    detail: str
    difference: Difference | None = None
    # The variant that decided.
    against: Variation = AS_IT_IS
    # For the answer's pictures, with the names of its two runs.
    comparison: Comparison | None = None
    sides: tuple[str, str] = ("", "")
    # Which of the two is wrong, if they differ.
    at_fault: str = ""


def judge(axis: Axis, runs: Runs, own: Own) -> Outcome:
    try:
        return JUDGES[axis](runs, own)
    except NoVariant as why:
        return Outcome("skipped", str(why))


def _outcome(axis: Axis, lead: str, variant: Variant, found: Attempt, odd_one: str = "") -> Outcome:
    detail = wording.detail(axis, lead, variant, found, odd_one)
    sides, at_fault = wording.sides(axis, variant), wording.at_fault(axis, odd_one)
    return Outcome(found.status, detail, found.difference, variant.variation, found.comparison, sides, at_fault)


def _decided(every: Iterator[Variant], tried: Callable[[Variant], Attempt]) -> tuple[Variant, Attempt]:
    """The first variant that gives a verdict. Without one, an error counts before a skip."""
    undecided = []
    for variant in every:
        found = tried(variant)
        if found.status == "failed" and variant.why_unsure:
            found = Attempt("error", f"NEW differs, but {variant.why_unsure}")
        if found.status in ("passed", "failed"):
            return variant, found
        undecided.append((variant, found))
        if not found.may_retry:
            break
    return min(undecided, key=lambda each: each[1].status != "error")


def _against_own(runs: Runs, own: Own, splits: bool = False) -> Callable[[Variant], Attempt]:
    return lambda variant: attempt(runs, own, Pairing(OWN, Run(variant.variation)), splits)


def _stage(runs: Runs, own: Own) -> Outcome:
    lead, lower, tried = variants.at_stage(own.row.stage), variants.stage(own), _against_own(runs, own)
    variant, found = _decided(lower, tried)
    if found.status != "failed":
        return _outcome("stage", lead, variant, found)
    for other in lower:
        second = tried(other)
        if second.status == "passed":
            odd = f"{variant.name} differs from both, and is the odd one out"
            return _outcome("stage", lead, other, second.remarking(odd))
        if second.status == "failed":
            return _outcome("stage", lead, variant, found, f"it differs from {other.name} too")
    return _outcome("stage", lead, variant, found)


def _accumulation(runs: Runs, own: Own) -> Outcome:
    lead = f"With accumulation {own.accumulation}"
    variant, found = _decided(variants.accumulation(own), _against_own(runs, own, splits=True))
    if found.status == "failed" and (world := own.data_ranks) > 1:
        # Another split also gives each rank other samples, which matters where the ranks' losses are joined wrongly.
        split = variant.variation
        accumulated = Run(own.split(own.micro_batch, own.accumulation * world, ranks=1))
        joined = Run(own.split(split.micro_batch * world, split.accumulation, ranks=1))
        alone = attempt(runs, own, Pairing(accumulated, joined), splits=True)
        if alone.status == "passed" and attempt(runs, own, Pairing(joined, Run(split)), True).status == "failed":
            why = (
                f"that was on one rank; on {world} the ranks make a difference by themselves, which is the axis `ranks`"
            )
            found = alone.remarking(why)
    return _outcome("accumulation", lead, variant, found, variant.why_right)


def _ranks(runs: Runs, own: Own) -> Outcome:
    every, tried = variants.ranks(own), _against_own(runs, own, splits=True)
    variant, found = _decided(every, tried)
    if found.status == "failed" and variant.variation.accumulation != own.accumulation:
        joined = next((each for each in every if each.variation.accumulation == own.accumulation), None)
        if joined and (second := tried(joined)).status == "passed":
            why = "that was in larger micro-batches; more of them make a difference, which is the axis `accumulation`"
            variant, found = joined, second.remarking(why)
    return _outcome("ranks", f"On {own.row.ranks} ranks", variant, found, variant.why_right)


def _compile(runs: Runs, own: Own) -> Outcome:
    """A nudged run is not compiled, so beside the compiled one it would count the compiler's fault as noise."""
    (variant,) = variants.uncompiled(own)
    found = attempt(runs, own, Pairing(Run(variant.variation), OWN))
    if found.status == "passed" and runs.result(Run(variant.variation)).row.compiled:
        found = Attempt("skipped", "the script compiles by other means than torch.compile, which zeromatrix can't undo")
    return _outcome("compile", f"Compiled with {own.row.backend},", variant, found, variant.why_right)


def _device(runs: Runs, own: Own) -> Outcome:
    (variant,) = variants.on_cpu(own)
    pairing = Pairing(OWN.varied(uncompiled=variant.variation.uncompiled), Run(variant.variation))
    on_cpu = runs.result(pairing.new)
    if on_cpu.row.status == "failed" and not on_cpu.steps and own.setup.is_script:
        advice = "have it take its device from the engine, and use no kernel that needs one"
        raise NoVariant(f"the script doesn't run on the CPU: {on_cpu.row.error}; {advice}")
    return _outcome("device", f"On {own.row.accelerator}", variant, attempt(runs, own, pairing), variant.why_right)


def _restart(runs: Runs, own: Own) -> Outcome:
    header, setup = own.trace.header, own.setup
    if not setup.is_script:
        raise NoVariant("a module has no restart of its own; its `resume` check tries the engine's")
    if not setup.may_restart:
        raise NoVariant("the `resume` check is turned off")
    if not (header.trainer or setup.has_restart_arguments):
        raise NoVariant(f"only the engine's state was tried; {RESTART_ARGUMENTS}")
    variant = Variant(AS_IT_IS, "the unbroken run", "the resumed run", "it should go on as if it had never stopped")
    unbroken = OWN
    if header.trainer and not setup.has_restart_arguments:
        plan = header.trainer
        if needs_shorter_epochs(own.row.steps or 0, header.planned_steps or own.row.steps or 0, plan):
            unbroken = OWN.varied(last_step=plan.last_step, epoch_steps=SHORT_EPOCH)
            if found := unfit(runs.result(unbroken), "the run with shorter epochs"):
                return _outcome("restart", "", variant, found)
    header = runs.trace(unbroken).header
    if not (step := header.saved_after):
        if not (header.why_unsaved or setup.has_restart_arguments):
            raise NoVariant("it needs a run of at least two steps")
        why = header.why_unsaved or "the script saved no checkpoint that a step followed; have it save sooner"
        return Outcome("error", why)
    epoch_steps = header.trainer.epoch_steps if header.trainer else 0
    lead = f"Resumed after step {step}{wording.place_in_epoch(step, epoch_steps, unbroken != OWN)},"
    found = _resumed(runs, Pairing(unbroken, unbroken.also(RESUMED)), step)
    if found.status != "passed" or own.row.ranks == 1:
        return _outcome("restart", lead, variant, found, variant.why_right)
    means = " through a universal checkpoint" * (own.row.stage in (1, 2, 3))
    try:
        on_one, caveats = _on_one_rank(runs, own, unbroken, step)
    except NoVariant as why:
        found.comparison.not_compared.append(NotCompared("a resume on another number of ranks", str(why)))
        return _outcome("restart", lead, variant, found)
    if on_one.status == "passed":
        said = f"it is also the same when resumed on one rank{means}"
        return _outcome("restart", lead, variant, found.remarking(", but ".join([said, *caveats])))
    lead = f"Resumed after step {step} on one rank instead of {own.row.ranks}{means},"
    on_one = on_one.remarking(f"on {own.row.ranks} ranks it resumes correctly")
    return _outcome("restart", lead, variant, on_one, variant.why_right)


def _on_one_rank(runs: Runs, own: Own, unbroken: Run, step: int) -> tuple[Attempt, list[str]]:
    """Also gives what a user must do for that. Raises NoVariant, as where one rank is another training anyway."""
    variation = variants.resharded(own)
    if attempt(runs, own, Pairing(OWN, Run(replace(variation, reshards=False))), splits=True).status != "passed":
        raise NoVariant("the run on one rank was not shown to be the same training; see the axis `ranks`")
    resumed = Run(replace(variation, epoch_steps=unbroken.variation.epoch_steps), (RESUMED,))
    row = runs.result(resumed).row
    if NOT_CONVERTED in row.error or (row.status == "failed" and not row.optimizer_steps):
        raise NoVariant(f"this checkpoint doesn't load on one rank: {row.error}")
    found = _resumed(runs, Pairing(unbroken, resumed), step)
    if found.difference and found.difference.kind == "data" and not own.trace.header.trainer:
        raise NoVariant("on one rank the script resumes at different samples")
    if found.status == "error" and found.comparison.doubts:  # as where rounding would hide a fault
        raise NoVariant(found.reason)
    return found, re.findall(f"{LOST_SETTINGS}[^;]*", row.remarks)


def _resumed(runs: Runs, pairing: Pairing, step: int) -> Attempt:
    row = runs.result(pairing.new).row
    if row.status in ("failed", "xfailed"):
        return Attempt("failed", f"the script fails: {row.error}")
    if row.status != "passed":
        return Attempt("error", f"NEW didn't finish: {row.error}")
    return judged(runs.compared(pairing, Restart("new", step)), is_restart=True)


JUDGES: dict[Axis, Callable[[Runs, Own], Outcome]] = {
    "stage": _stage,
    "accumulation": _accumulation,
    "ranks": _ranks,
    "restart": _restart,
    "compile": _compile,
    "device": _device,
}
