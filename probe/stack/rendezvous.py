"""Spares the ranks torch's pause of up to a second, which follows if one calls before rank 0 listens."""

from __future__ import annotations

import sys
import time
from typing import Any

from ..base.patching import wrap
from ..base.reporter import Reporter
from ..sandbox.own_sockets import OwnSockets

# After that, torch's own attempts lose little.
LONGEST_WAIT, PAUSE = 5, 0.005


def wait_for_rank_0(reporter: Reporter) -> None:
    sockets = OwnSockets(reporter.folder)

    def connecting(connect: Any, host: str, port: int, /, *args: Any, **kwargs: Any) -> Any:
        deadline = time.monotonic() + LONGEST_WAIT
        while not sockets.has_port(port) and time.monotonic() < deadline:
            time.sleep(PAUSE)
        return connect(host, port, *args, **kwargs)

    if reporter.rank:
        wrap(sys.modules.get("torch.distributed.rendezvous"), "_create_c10d_store", connecting)
