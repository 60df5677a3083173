"""Follows Dynamo through the measured steps, and sums up what it did."""

from __future__ import annotations

from zeromatrix.protocol.measurements import SETTLED_STEPS, Compiling

from . import breaks, canary
from .dynamo import DynamoRecorder, own_counts, unreadable


class CompileWatch:
    def __init__(self, places: breaks.Places) -> None:
        self._places = places
        self._recorder = DynamoRecorder()
        self._recorder.install()
        self._traces = [0]

    @property
    def saw_a_frame(self) -> bool:
        return self._recorder.frames > 0

    def step_ended(self) -> None:
        self._traces.append(self._recorder.traces)

    def figures(self) -> Compiling:
        recorder = self._recorder
        if recorder.fault:
            raise unreadable(recorder.fault)
        # The first step always traces, so a run of no more steps than that can't show whether it settles.
        known = len(self._traces) - 1 > SETTLED_STEPS
        return Compiling(
            **own_counts(),
            model_graphs=recorder.model_graphs,
            settled=self._traces[-1] == self._traces[-1 - SETTLED_STEPS] if known else None,
            seconds=round(recorder.seconds, 2),
            breaks=breaks.lines(recorder.events, self._places),
            backend_error=breaks.without_volatile(recorder.backend_error),
        )

    def prove(self) -> None:
        """Call it last: it compiles functions of its own."""
        canary.verify(self._recorder)
