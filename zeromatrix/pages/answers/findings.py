"""A verdict's findings and figures, part by part."""

from collections import defaultdict
from collections.abc import Sequence

from zeromatrix.base.text import counted, some
from zeromatrix.kinds.conditions import CHECKPOINT
from zeromatrix.model.differences import Witness
from zeromatrix.model.records import Key, Result
from zeromatrix.pages import summary
from zeromatrix.pages.answers.report import Section
from zeromatrix.protocol.trace import RESUMED
from zeromatrix.verdict import cost
from zeromatrix.verdict.facts import PARTS, Finding, Pair, Part
from zeromatrix.verdict.failures import part_of
from zeromatrix.verdict.rules import Verdict

BUCKET = "zero_optimization.reduce_bucket_size"
COMPILE_FIGURES = {
    "breaks": "lines with a graph break",
    "dynamo_breaks": "graph breaks by Dynamo's count",
    "graphs": "graphs",
    "compile_seconds": "seconds to compile",
}


def row_name(verdict: Verdict, key: Key) -> str:
    if len({pair.key.stack_id for pair in verdict.pairs if pair.new}) > 1:
        return str(key)
    return key.column if key.is_suite else f"{key.column} {key.workload}"


def said(verdict: Verdict, finding: Finding) -> str:
    return f"{row_name(verdict, finding.key)}: {finding.text}" if finding.key else finding.text


def sections(verdict: Verdict) -> list[Section]:
    return [
        Section(
            part,
            verdict.of_part(part),
            _merged(verdict, [each for each in verdict.ranked if each.part == part]),
            [
                f"{row_name(verdict, pair.key)}: {text}"
                for pair in verdict.pairs
                if (text := _figures(verdict, pair, part))
            ],
        )
        for part in PARTS
    ]


def _merged(verdict: Verdict, findings: Sequence[Finding]) -> list[tuple[str, str]]:
    """One line for the rows that have the same finding."""
    rows: dict[tuple[str, str], list[str]] = defaultdict(list)
    for each in findings:
        rows[each.level, each.text] += [row_name(verdict, each.key)] if each.key else []
    return [(level, f"{some(own)}: {text}" if own else text) for (level, text), own in rows.items()]


def _moved(was: object, now: object) -> str:
    was, now = (
        "-" if each is None else f"{float(f'{each:.3g}'):g}" if isinstance(each, float) else each for each in (was, now)
    )
    return str(now) if was == now else f"{was} → {now}"


def _figures(verdict: Verdict, pair: Pair, part: Part) -> str:
    if not (pair.old and pair.new):
        return ""
    old, new = pair.old.row, pair.new.row
    passed = [name for name, status in pair.new.checks.items() if status == "passed" and part_of(name) == part]
    texts = [f"NEW passes the checks {', '.join(passed)}"] if passed else []
    if part == "training":
        texts.insert(0, _moved(old.status, new.status))
        comparison = verdict.comparisons.get(pair.key)
        texts += [comparison.evidence] if comparison and comparison.evidence and not comparison.differences else []
        texts += [f"weight error {_moved(old.weight_error, new.weight_error)}"] * (new.weight_error is not None)
    elif part == "checkpoints" and pair.in_upgrade and pair.trained:
        loads = pair.trained[1].conditions_of("handover").get(CHECKPOINT) == "passed"
        texts += ["a new engine loads the whole of OLD's checkpoint"] * loads
        objections = [each for each in verdict.findings if (each.key, each.part) == (pair.key, part)]
        if Witness("new", (RESUMED,)) in pair.witnesses and not objections:
            texts.append("restarted from OLD's own checkpoint, the script continues as OLD did")
    elif part == "compile" and (old.breaks, new.breaks) != (None, None):
        texts = [f"{title} {_moved(getattr(old, name), getattr(new, name))}" for name, title in COMPILE_FIGURES.items()]
    elif part == "compile" and pair.trained:
        texts = ["neither side compiles"]
    elif part == "cost" and pair.trained:
        if memory := cost.memory(*pair.trained):
            texts = [
                f"tensors take {_moved(*memory.peak)} MiB at their peak, and {_moved(*memory.lasting)} between steps"
                + _of_the_bucket(pair.trained[1], memory.peak[1])
            ]
        times = pair.turns or map(cost.settled_seconds, pair.trained)
        how = f", over {counted(len(pair.turns.new), 'run')} in turns" if pair.turns else ", from one run each"
        texts.append(f"a step takes {' → '.join(map(cost.spread, times))}{how}")
    elif part == "cost" and new.step_seconds is not None:
        texts = [f"a step takes {_moved(old.step_seconds, new.step_seconds)} s"]
    return "; ".join(texts)


def _of_the_bucket(result: Result, peak_mib: float) -> str:
    """DeepSpeed's default bucket takes a gigabyte or two, however small the model is."""
    elements = float(result.conditions_of("setting").get(BUCKET) or 0)
    size = elements * (4 if result.row.dtype == "fp32" else 2) / 2**20
    if not peak_mib / 3 < size <= peak_mib + 1:
        return ""

    size = float(f"{size:.2g}")
    return f" (about {size:.0f} MiB of the peak is DeepSpeed's reduce bucket: reduce_bucket_size is {elements:g})"


def not_checked(verdict: Verdict) -> list[str]:
    rows: dict[tuple[str, str], list[str]] = defaultdict(list)
    for each in verdict.unchecked:
        rows[each.what, each.reason] += [row_name(verdict, each.key)] if each.key else []
    lines = [
        f"{what}{f' in {some(names)}' if 0 < len(names) < len(verdict.pairs) else ''}: {why}"
        for (what, why), names in rows.items()
    ]
    return [*summary.not_checked_items(verdict.results), *lines]
