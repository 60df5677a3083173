"""Combines what the ranks measured: counts are the highest of any rank, and breaks the union."""

from collections.abc import Sequence
from dataclasses import asdict

from zeromatrix.base.text import one_line
from zeromatrix.model.records import Break, Result, Row, Step, breaking_lines
from zeromatrix.protocol import measurements
from zeromatrix.protocol.measurements import BreakLine, Compiling
from zeromatrix.protocol.state import RankState

FREE_TEXT = ("reason", "source", "hint")


def read(row: Row, states: Sequence[RankState]) -> Result:
    ranks = [state.trained for state in states if state.trained]
    if len(ranks) < len(states):
        return Result(row)
    row = row.changed(
        optimizer_steps=min(len(rank.trajectory) for rank in ranks),
        step_seconds=max(rank.step_seconds for rank in ranks),
        peak_memory_mb=max(rank.peak_memory_mb for rank in ranks),
    )
    compiling = [rank.compiling for rank in ranks if rank.compiling]
    steps = [_step(row.workload, each) for each in zip(*(rank.trajectory for rank in ranks), strict=False)]
    return (_with_breaks(row, compiling) if compiling else Result(row))._replace(steps=steps)


def _step(workload: str, ranks: Sequence[measurements.RankStep]) -> Step:
    """The ranks have agreed on the loss and the norms."""
    figures = {name: getattr(ranks[0], name) for name in ("loss", "grad_norm", "used_norm", "update_norm")}
    return Step(
        workload=workload,
        step=ranks[0].number,
        **{name: value and float(f"{value:.6g}") for name, value in figures.items()},
        lr=" ".join(f"{rate:.6g}" for rate in ranks[0].rates),
        seconds=max(rank.seconds for rank in ranks),
        memory_mb=max(rank.memory_mb for rank in ranks),
        held_mb=max(rank.held_mb or 0 for rank in ranks),
    )


def _with_breaks(row: Row, ranks: Sequence[Compiling]) -> Result:
    def highest_total(kind: str) -> int:
        return max(sum(line.count for line in rank.breaks if line.kind == kind) for rank in ranks)

    breaks = _union(row.workload, [line for rank in ranks for line in rank.breaks])
    settled = {rank.settled for rank in ranks}
    row = row.changed(
        breaks=len(breaking_lines(breaks)),
        dynamo_breaks=max(rank.dynamo_breaks for rank in ranks),
        graphs=max(rank.graphs for rank in ranks),
        model_graphs=max(rank.model_graphs for rank in ranks),
        recompiles=highest_total("recompile"),
        skipped_frames=highest_total("skipped_frame"),
        settled=None if None in settled else all(settled),
        compile_seconds=max(rank.seconds for rank in ranks),
        compile_error=one_line(max(rank.backend_error for rank in ranks)),
    )
    return Result(row, breaks)


def _union(workload: str, lines: Sequence[BreakLine]) -> list[Break]:
    highest = {
        (line.kind, line.owner, line.file, line.line, line.function, line.reason): line
        for line in sorted(lines, key=lambda line: line.count)
    }
    # Only the free text is masked: the other fields say which break it is.
    return [
        Break(workload=workload, **asdict(line) | {name: one_line(getattr(line, name)) for name in FREE_TEXT})
        for _, line in sorted(highest.items())
    ]
