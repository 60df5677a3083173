"""The machines that a task's ranks run on. This one is `ThisNode`; remote.py reaches the others through Slurm."""

import functools
import json
import os
import random
import signal
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from pydantic import TypeAdapter, ValidationError

from zeromatrix.base.errors import CouldNotTell
from zeromatrix.base.log import Log
from zeromatrix.base.process import Process
from zeromatrix.devices import leases, occupancy
from zeromatrix.devices.report import machine_report
from zeromatrix.model.accelerators import ACCELERATORS
from zeromatrix.probing.leftovers import clear_abandoned, clear_node, clearing
from zeromatrix.protocol.state import RankState

# Linux gives higher ports to any connection, and so might take one in the seconds before the first rank listens.
RENDEZVOUS_PORTS = range(20_000, 29_000)


@dataclass(frozen=True)
class Launch:
    """How to start one rank."""

    command: list[str]
    variables: dict[str, str]
    folder: str
    state_file: str
    open_files: int | None = None
    prefix: str = ""
    # The local folder of its sandbox, if it has one.
    local: str = ""


class Rank(Protocol):
    """One running process of the probe."""

    output: Log

    def state(self) -> RankState: ...

    def poll(self) -> int | None: ...

    def drain(self) -> None: ...

    def send_signal(self, number: signal.Signals) -> None: ...


class Node(ABC):
    address = "127.0.0.1"

    @abstractmethod
    def survey(self, needs: leases.Needs, variables: Mapping[str, str], settings: Mapping[str, str]) -> dict[str, Any]:
        """Finds its devices, or raises Unavailable; gives its part of the environment report.

        `settings` are the variables that matrix.yaml sets.
        """

    @abstractmethod
    def lease(self, progress: Callable[[str], None]) -> AbstractContextManager[list[str]]:
        """Waits for its cores and devices, and gives the devices."""

    def other_jobs(self) -> str:
        """What other jobs hold of its leased devices, or held as they were leased. Ask once the ranks have ended."""
        return ""  # an allocation's devices are its own

    @abstractmethod
    def free_port(self) -> int: ...

    @abstractmethod
    def start(self, launch: Launch, log: Log) -> AbstractContextManager[Rank]:
        """Leaving the `with` block ends the rank and all that it started."""

    @abstractmethod
    def loss(self, ask: bool = False) -> str:
        """Why it counts as lost, or nothing. With `ask`, only an answer from now on proves that it isn't."""


class LocalRank(Process):
    def __init__(self, launch: Launch, log: Log) -> None:
        folder = Path(launch.folder)
        super().__init__(
            launch.command, launch.variables, log, folder=folder, open_files=launch.open_files, prefix=launch.prefix
        )
        self.state_file, self._local = Path(launch.state_file), launch.local
        self.leave(clearing(launch.local))

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        clear_node(self._local)

    def state(self) -> RankState:
        return read_state(self.state_file)


def state_text(file: Path) -> str:
    try:
        return file.read_text("utf-8")
    except FileNotFoundError:
        return "{}"


@functools.cache
def _state_reader() -> TypeAdapter[RankState]:
    return TypeAdapter(RankState)


def read_state(file: Path) -> RankState:
    return parse_state(state_text(file))


@functools.lru_cache(64)  # the supervisor reads each rank's file fifty times a second
def parse_state(text: str) -> RankState:
    try:
        return _state_reader().validate_json(text)
    except ValidationError:  # as JSON may hold a lone surrogate, which only the standard reader takes
        return _state_reader().validate_python(json.loads(text))


class ThisNode(Node):
    def survey(self, needs: leases.Needs, variables: Mapping[str, str], settings: Mapping[str, str]) -> dict[str, Any]:
        self._needs, self._accelerator = needs, ACCELERATORS[needs.accelerator]
        self._found = leases.usable_devices(needs, variables)
        return {**machine_report(self._accelerator, variables), "devices_found": self._found}

    @contextmanager
    def lease(self, progress: Callable[[str], None]) -> Iterator[list[str]]:
        clear_abandoned()
        with leases.lease(self._needs, self._found, progress) as self._devices:
            self._shared = self._in_use()
            yield self._devices

    def _in_use(self) -> dict[str, float]:
        return occupancy.in_use(self._accelerator.name, self._devices, os.environ)

    def other_jobs(self) -> str:
        return occupancy.described(self._accelerator.name, self._shared or self._in_use())

    def free_port(self) -> int:
        for port in random.sample(RENDEZVOUS_PORTS, len(RENDEZVOUS_PORTS)):
            with suppress(OSError), socket.socket() as listener:
                listener.bind(("", port))
                return port
        raise CouldNotTell(f"no port from {RENDEZVOUS_PORTS[0]} to {RENDEZVOUS_PORTS[-1]} is free for the ranks")

    def start(self, launch: Launch, log: Log) -> LocalRank:
        return LocalRank(replace(launch, variables=self._accelerator.restrict(launch.variables, self._devices)), log)

    def loss(self, ask: bool = False) -> str:
        return ""
