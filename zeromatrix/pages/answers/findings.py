"""A verdict's findings and figures, part by part."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from zeromatrix.base.text import counted, some
from zeromatrix.kinds.conditions import CHECKPOINT
from zeromatrix.model.records import Key, Result, Row
from zeromatrix.pages import summary
from zeromatrix.pages.answers.report import ReportSection
from zeromatrix.verdict import cost
from zeromatrix.verdict.facts import PARTS, Finding, Pair, Part
from zeromatrix.verdict.failures import part_of
from zeromatrix.verdict.verdict import Verdict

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


def sections(verdict: Verdict) -> list[ReportSection]:
    return [
        ReportSection(
            part,
            verdict.of_part(part),
            _merged(verdict, [finding for finding in verdict.ranked if finding.part == part]),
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
    for finding in findings:
        rows[finding.level, finding.text] += [row_name(verdict, finding.key)] if finding.key else []
    return [(level, f"{some(row_names)}: {text}" if row_names else text) for (level, text), row_names in rows.items()]


def _figure(value: object) -> str:
    if isinstance(value, float):
        return f"{float(f'{value:.3g}'):g}"
    return "-" if value is None else str(value)


def _moved(was: object, now: object) -> str:
    return _figure(now) if _figure(was) == _figure(now) else f"{_figure(was)} → {_figure(now)}"


def _figures(verdict: Verdict, pair: Pair, part: Part) -> str:
    if not (pair.old and pair.new):
        return ""
    old, new = pair.old.row, pair.new.row
    if part == "cost":
        return "; ".join(_costs(pair, old, new))
    if part == "compile" and (old.breaks, new.breaks) != (None, None):
        return "; ".join(
            f"{title} {_moved(getattr(old, name), getattr(new, name))}" for name, title in COMPILE_FIGURES.items()
        )
    if part == "compile":
        return "neither side compiles" if pair.trained else ""
    texts = [_moved(old.status, new.status)] if part == "training" else []
    if passed := [name for name, status in pair.new.checks.items() if status == "passed" and part_of(name) == part]:
        texts.append(f"NEW passes the checks {', '.join(passed)}")
    if part == "training":
        comparison = verdict.comparisons.get(pair.key)
        if comparison and comparison.evidence and not comparison.differences:
            texts.append(comparison.evidence)
        if new.weight_error is not None:
            texts.append(f"weight error {_moved(old.weight_error, new.weight_error)}")
    elif pair.in_upgrade and pair.trained:
        if pair.trained[1].conditions_of("handover").get(CHECKPOINT) == "passed":
            texts.append("a new engine loads the whole of OLD's checkpoint")
        if pair.key in verdict.restarted:
            texts.append("restarted from OLD's own checkpoint, the script continues as OLD did")
    return "; ".join(texts)


def _costs(pair: Pair, old: Row, new: Row) -> Iterator[str]:
    if not pair.trained:
        if new.step_seconds is not None:
            yield f"a step takes {_moved(old.step_seconds, new.step_seconds)} s"
        return
    if memory := cost.memory(*pair.trained):
        bucket = _of_the_bucket(pair.trained[1], memory.peak[1])
        peak, lasting = _moved(*memory.peak), _moved(*memory.lasting)
        yield f"tensors take {peak} MiB at their peak, and {lasting} between steps{bucket}"
    times = pair.turns or map(cost.settled_seconds, pair.trained)
    how = f", over {counted(len(pair.turns.new), 'run')} in turns" if pair.turns else ", from one run each"
    yield f"a step takes {' → '.join(map(cost.spread, times))}{how}"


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
    for limit in verdict.unchecked:
        rows[limit.what, limit.reason] += [row_name(verdict, limit.key)] if limit.key else []
    lines = [
        f"{what}{f' in {some(names)}' if 0 < len(names) < len(verdict.pairs) else ''}: {why}"
        for (what, why), names in rows.items()
    ]
    return [*summary.not_checked_items(verdict.results), *lines]
