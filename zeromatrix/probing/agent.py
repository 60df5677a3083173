"""Stands for zeromatrix on one node of an allocation. remote.py starts it through srun.

Orders come as lines of JSON on standard input, and answers and news go out the same way. Nothing that decides a row
depends on how soon a shared disk shows a file. When the input closes, the agent ends every rank and leaves.
"""

import contextlib
import json
import os
import queue
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack
from typing import Any

from zeromatrix.base.errors import CouldNotTell, Unavailable
from zeromatrix.base.log import Log
from zeromatrix.devices.leases import Needs
from zeromatrix.model.accelerators import ACCELERATORS
from zeromatrix.probing.nodes import Launch, LocalRank, ThisNode, state_text

BEAT_SECONDS, REACH_SECONDS = 1, 30
NODES_OWN = ("SLURMD_NODENAME", "HOSTNAME")
_writing = threading.Lock()


def tell(**news: Any) -> None:
    with _writing, contextlib.suppress(OSError):
        print(json.dumps(news), flush=True)


class Relay(Log):
    def __init__(self, number: int) -> None:
        super().__init__()
        self._number = number

    def write(self, text: str) -> None:
        tell(rank=self._number, output=text)


class Agent:
    """Each public method is an order."""

    def __init__(self, held: ExitStack, closed: threading.Event) -> None:
        self._node, self._closed = ThisNode(), closed
        self._ranks: dict[int, tuple[LocalRank, ExitStack]] = {}
        self._told: dict[int, tuple[str, int | None]] = {}
        self._listener = held.enter_context(socket.socket())
        self._held = held

    def survey(self, needs: list[Any], variables: dict[str, str], settings: dict[str, str]) -> dict[str, Any]:
        """Slurm tells each node its own devices, so what the submitter's variables say of them doesn't hold here."""
        names = ACCELERATORS[Needs(*needs).accelerator].visibility_names
        own = {name: value for name, value in variables.items() if name not in names}
        own |= {name: os.environ[name] for name in names if name in os.environ} | settings
        return self._node.survey(Needs(*needs), own, settings)

    def lease(self) -> list[str]:
        def waiting(what: str) -> None:
            if self._closed.is_set():
                raise CouldNotTell("the task has ended")
            tell(waiting=what)

        return self._held.enter_context(self._node.lease(waiting))

    def listen(self) -> int:
        self._listener.bind(("", 0))
        self._listener.listen(socket.SOMAXCONN)
        return int(self._listener.getsockname()[1])

    def reach(self, address: str, port: int) -> None:
        socket.create_connection((address, port), REACH_SECONDS).close()

    def free_port(self) -> int:
        self._listener.close()
        return self._node.free_port()

    def start(self, number: int, launch: dict[str, Any]) -> None:
        launch["variables"] |= {name: os.environ[name] for name in NODES_OWN if name in os.environ}
        running = self._held.enter_context(ExitStack())
        self._ranks[number] = running.enter_context(self._node.start(Launch(**launch), Relay(number))), running

    def signal(self, number: int, signal_number: int) -> None:
        self._ranks[number][0].send_signal(signal.Signals(signal_number))

    def stop(self, number: int) -> None:
        self._ranks.pop(number)[1].close()

    def ping(self) -> None:
        """The answer is all that is asked for."""

    def tell_changes(self) -> None:
        for number, (rank, _) in self._ranks.items():
            code = rank.poll()  # first: a result precedes its exit
            now = state_text(rank.state_file), code
            if now != self._told.get(number):
                if code is not None:
                    rank.drain()
                self._told[number] = now
                tell(rank=number, state=now[0], code=code)


def main() -> None:
    orders: queue.Queue[dict[str, Any]] = queue.Queue()
    closed = threading.Event()

    def read() -> None:
        for line in sys.stdin:
            orders.put(json.loads(line))
        closed.set()

    def beat() -> None:
        while True:
            tell(alive=True)
            time.sleep(BEAT_SECONDS)

    for work in (read, beat):
        threading.Thread(target=work, daemon=True).start()
    with ExitStack() as held:
        agent = Agent(held, closed)
        while not closed.is_set():
            agent.tell_changes()
            try:
                order = orders.get(timeout=0.02)
            except queue.Empty:
                continue
            try:
                tell(order=order["number"], answer=getattr(agent, order["name"])(*order["arguments"]))
            except (Unavailable, CouldNotTell, OSError) as error:
                tell(order=order["number"], error=str(error), unavailable=isinstance(error, Unavailable))


if __name__ == "__main__":
    main()
