"""Proves that the recorder sees planted breaks, so that a changed Dynamo can't read as 0 breaks."""

from __future__ import annotations

import torch

from .dynamo import DynamoRecorder, own_counts, unreadable


def _breaks(value: torch.Tensor, flag: str) -> torch.Tensor:
    value = value + len(flag)
    torch._dynamo.graph_break()
    return value


def _breaks_in_a_loop(value: torch.Tensor) -> torch.Tensor:
    for _ in range(2):
        torch._dynamo.graph_break()
    return value


def verify(recorder: DynamoRecorder) -> None:
    recorder.events.clear()
    counts, traces, graphs = own_counts(), recorder.traces, recorder.model_graphs
    value = torch.zeros(1)
    compiled = torch.compile(_breaks, backend="eager")
    compiled(value, "a")
    compiled(value, "b")
    torch.compile(_breaks_in_a_loop, backend="eager")(value)

    if recorder.fault:
        raise unreadable(recorder.fault)
    seen = {(event.kind, event.line) for event in recorder.events if event.path == __file__}
    plain, looped = _breaks.__code__.co_firstlineno, _breaks_in_a_loop.__code__.co_firstlineno
    checks = {
        "a planted break": ("break", plain + 2) in seen,
        "a planted recompilation": ("recompile", plain) in seen,
        # A later torch may learn to resume in a loop.
        "a break planted in a loop": bool({("skipped_frame", looped + 2), ("break", looped + 2)} & seen),
        "a compiled graph": recorder.model_graphs > graphs,
        "tracing": recorder.traces > traces,
        **{f"a rise of {name}": count > counts[name] for name, count in own_counts().items()},
    }
    for what, noticed in checks.items():
        if not noticed:
            raise unreadable(f"{what} went unseen")
