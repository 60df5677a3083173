"""Lets a datagram socket be connected to an outside address, and stops the run if anything is sent on it.

Connecting one sends nothing, and programs do it to learn their own address, as the C library does at each name lookup.
What is sent afterwards names no address, so the tracer would not see it. The socket is therefore connected to a trap
on the address that the kernel would have chosen as its own.
"""

from __future__ import annotations

import fcntl
import os
import select
import signal
import socket
from typing import Any, Callable

from .endpoints import Endpoint

# An older trap is closed. What is sent there is lost, and still reaches nobody.
MOST_TRAPS = 100
ANY_PORT = 9


class DatagramTraps:
    def __init__(self, on_datagram: Callable[[Endpoint], None]) -> None:
        self._on_datagram = on_datagram
        self._traps: dict[Endpoint, socket.socket] = {}
        signal.signal(signal.SIGIO, self._look)

    def standing_for(self, endpoint: Endpoint) -> tuple[str, int]:
        """The host and the port of its trap. It raises what the kernel would, as where there is no route."""
        if endpoint not in self._traps:
            family = socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET
            with socket.socket(family, socket.SOCK_DGRAM) as asking:
                asking.connect((endpoint.host, endpoint.port or ANY_PORT))
                own_host = asking.getsockname()[0]
            trap = socket.socket(family, socket.SOCK_DGRAM)
            trap.bind((own_host, 0))
            fcntl.fcntl(trap, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(trap, fcntl.F_SETFL, os.O_ASYNC)
            self._traps[endpoint] = trap
        if len(self._traps) > MOST_TRAPS:
            self._traps.pop(next(iter(self._traps))).close()
        host, port, *_ = self._traps[endpoint].getsockname()
        return host, port

    def _look(self, *_: Any) -> None:
        for endpoint, trap in self._traps.items():
            waiting = select.poll()
            waiting.register(trap, select.POLLIN)
            if waiting.poll(0):
                self._on_datagram(endpoint)
