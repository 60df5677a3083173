"""Does a row train like its workload's CPU row? It is told from what is stored, and nothing runs for it."""

from collections.abc import Sequence
from typing import NamedTuple

from zeromatrix.comparison.trace import percent
from zeromatrix.experiments.experiment import Experiment
from zeromatrix.experiments.judge import judge
from zeromatrix.experiments.runs import Runs
from zeromatrix.experiments.spec import RunSpec, StoredSide
from zeromatrix.matrix.schema import Gates
from zeromatrix.model.records import Key, Result
from zeromatrix.protocol.stages import Stage
from zeromatrix.store.merge import Merged


class Likeness(NamedTuple):
    # For its cell of the matrix; empty where the two have other weights, samples or random numbers.
    distance: str
    sentence: str


def against_the_cpu(merged: Merged, results: Sequence[Result]) -> dict[Key, Likeness]:
    """The reference is the first CPU row of that workload and dtype that passed, at the same stage if there is one."""
    references: dict[tuple[str, str, Stage | None], Result] = {}
    for result in merged.results.values():
        row = result.row
        if result.trace and (row.accelerator, row.status, row.trial) == ("cpu", "passed", ""):
            for stage in (row.stage, None):
                references.setdefault((row.workload, row.dtype, stage), result)
    by_key = {}
    for result in (result for result in results if result.trace):
        row = result.row
        reference = references.get((row.workload, row.dtype, row.stage)) or references.get(
            (row.workload, row.dtype, None)
        )
        if reference and reference.row.key != row.key and (likeness := _likeness(merged, reference, result)):
            by_key[row.key] = likeness
    return by_key


def _likeness(merged: Merged, reference: Result, result: Result) -> Likeness | None:
    old, new = (RunSpec(StoredSide(run, merged)) for run in (reference, result))
    verdict = judge(Experiment(reference=old, candidate=new), Runs(), Gates())
    comparison, name = verdict.comparison, reference.row.key.session
    if not verdict.comparisons:
        return None
    if comparison.differences:
        first = comparison.differences[0]
        sentence = f"It doesn't train like {name}, which is OLD here: {first.kind} differs: {first.text}."
    elif comparison.doubts:
        sentence = f"Against {name}, {comparison.doubts[0].text}."
    else:
        sentence = f"It trains like {name}: {comparison.evidence}."
    distance, stack = comparison.distance, reference.row.key.stack_id
    if distance is None:
        return Likeness("", sentence)
    # The distance is of autograd's first gradient, which may be right where what follows is not.
    return Likeness(
        f"differs from {stack}" if comparison.differences else f"gradient {percent(distance)} from {stack}", sentence
    )
