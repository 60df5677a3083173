"""Why a run is stopped."""

from __future__ import annotations

from zeromatrix.protocol.sandbox import WRITES_ADVICE


class Refused(Exception):
    """A change that can be neither diverted nor discarded. `action` completes "stopped before it ..."."""

    def __init__(self, action: str, why: str, advice: str = WRITES_ADVICE) -> None:
        super().__init__(f"stopped before it {action}: {why}. {advice}")
