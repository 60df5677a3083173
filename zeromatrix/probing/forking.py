"""Forks CPU ranks from a process that has imported the stack, and keeps that process for the command's next rows."""

import atexit
import contextlib
import json
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

import psutil

from zeromatrix.base import interrupts
from zeromatrix.base.errors import CouldNotTell
from zeromatrix.base.files import digest
from zeromatrix.base.log import Log
from zeromatrix.base.process import Process, Reader
from zeromatrix.devices.room import rank_cores
from zeromatrix.probing.leftovers import clear_node, clearing
from zeromatrix.probing.nodes import Launch, read_state
from zeromatrix.protocol.jobs import LONGEST_MESSAGE, ForkServerJob
from zeromatrix.protocol.state import DS_REPORT, RankState

# Enough for two sides with a rank on each core. Each idle server holds a few hundred MB.
MOST_IDLE = 2 * len(rank_cores()) + 1
CLEAN_UP_SECONDS = 2
NOT_FORKED = "each rank imports the stack itself, and is not forked"


class ForkedRank(Reader):
    def __init__(self, server: "ForkServer", pid: int, pipe: int, launch: Launch, log: Log) -> None:
        super().__init__(open(pipe, "rb", buffering=0), log, launch.prefix)  # noqa: SIM115  (the reader closes it)
        self._server, self._pid, self._state_file = server, pid, Path(launch.state_file)

    def state(self) -> RankState:
        return read_state(self._state_file)

    def poll(self) -> int | None:
        return self._server.exit_code(self._pid)

    def send_signal(self, number: signal.Signals) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)


class ForkServer:
    """The other end is probe/tasks/fork_server.py. It has one job at a time, so every descendant is that job's."""

    def __init__(self, key: str, launch: Launch, job: ForkServerJob) -> None:
        self.key, self._state_file = key, Path(launch.state_file)
        self._codes: dict[int, int] = {}
        self._pid = 0
        # It takes a second and a half, and is the same for every job.
        self.ds_report = b""
        self._held = ExitStack()
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            Path(launch.command[-1]).write_text(replace(job, channel=theirs.fileno()).dumps(), encoding="utf-8")
            self._process = Process(
                launch.command,
                launch.variables,
                Log(),
                folder=Path(launch.folder),
                open_files=launch.open_files,
                pass_fds=[theirs.fileno()],
            )
        self._held.enter_context(self._process)
        self._held.enter_context(self._channel)

    def _news(self) -> dict[str, int]:
        """Its next message; empty if there is none yet, or if it has ended."""
        with contextlib.suppress(BlockingIOError, ConnectionError):
            return dict(json.loads(self._channel.recv(LONGEST_MESSAGE, socket.MSG_DONTWAIT) or "{}"))
        return {}

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    @property
    def output(self) -> str:
        return self._process.output.unmasked()

    def why_not_ready(self, timeout: float, progress: Callable[[str], None]) -> str:
        """Waits for its imports."""
        if self._pid:
            return ""
        deadline = time.monotonic() + timeout
        while not (news := self._news()):
            has_ended, state = not self.is_alive, read_state(self._state_file)
            if has_ended or time.monotonic() > deadline:
                return state.error or f"it got no further than {state.doing}"
            progress(state.doing)
            interrupts.pause(0.01)
        self._pid = news["pid"]
        return ""

    def fork(self, launch: Launch, place: Mapping[str, str], is_last: bool, log: Log) -> ForkedRank:
        self._process.leave(clearing(launch.local))
        order = json.dumps({"job": launch.command[-1], "place": dict(place), "is_last": is_last}).encode()
        ours, theirs = os.pipe()
        try:
            socket.send_fds(self._channel, [order], [theirs])
            while not (news := self._news()):
                if not self.is_alive:
                    raise CouldNotTell("the process that forks the ranks has ended, as when memory runs out")
                interrupts.pause(0.005)
        except BaseException:
            os.close(ours)
            raise
        finally:
            os.close(theirs)
        return ForkedRank(self, news["pid"], ours, launch, log)

    def exit_code(self, pid: int) -> int | None:
        is_alive = self.is_alive  # first: its last news precedes its exit
        while news := self._news():
            self._codes[news["pid"]] = news["code"]
        return self._codes.get(pid, None if is_alive else -signal.SIGKILL)

    def end_job(self, ranks: Sequence[ForkedRank]) -> bool:
        """Kills whatever the job has left, and says whether the server is fit for another."""
        deadline = time.monotonic() + CLEAN_UP_SECONDS
        while self.is_alive and time.monotonic() < deadline:
            with contextlib.suppress(psutil.Error):
                every = psutil.Process(self._process.pid).children(recursive=True)
                left = [
                    process
                    for process in every
                    if process.pid != self._pid and process.status() != psutil.STATUS_ZOMBIE
                ]
                if not left and all(rank.poll() is not None for rank in ranks):
                    self._codes.clear()
                    return True
                for process in left:
                    process.kill()
            time.sleep(0.01)
        return False

    def close(self) -> None:
        self._held.close()


class _Pool:
    def __init__(self) -> None:
        self._idle: list[ForkServer] = []
        self._lock = threading.Lock()
        # For each key whose server could not be used, why.
        self.obstacles: dict[str, str] = {}
        atexit.register(self._trim, 0)

    def take(self, key: str) -> ForkServer | None:
        with self._lock:
            server = next((idle for idle in self._idle if idle.key == key and idle.is_alive), None)
            self._idle = [idle for idle in self._idle if idle is not server]
        return server

    def keep(self, server: ForkServer) -> None:
        with self._lock:
            self._idle.insert(0, server)
        self._trim(MOST_IDLE)

    def _trim(self, count: int) -> None:
        with self._lock:
            self._idle, surplus = self._idle[:count], self._idle[count:]
        for server in surplus:
            server.close()


_pool = _Pool()


def servers_for(
    launches: Sequence[Launch], job: ForkServerJob, *, timeout: float, log: Log, progress: Callable[[str], None]
) -> list[ForkServer]:
    """The server of each rank: an idle one, or one that its launch starts.

    A fork keeps its parent's hash seed, so only ranks with the same variables share a server. If any can't be used,
    there are none, and fresh ranks will report the import's fault.
    """
    keys = [
        digest([launch.command[0], launch.variables, launch.folder, launch.open_files, asdict(job)])
        for launch in launches
    ]
    obstacle = next((_pool.obstacles[key] for key in keys if key in _pool.obstacles), "")
    servers: dict[str, ForkServer] = {}
    with ExitStack() as unless_ready:
        for key, launch in dict(zip(keys, launches, strict=True)).items() if not obstacle else ():
            server = _pool.take(key) or ForkServer(key, launch, job)
            servers[key] = unless_ready.enter_context(contextlib.closing(server))
        for key, server in servers.items():  # all import side by side
            if obstacle := server.why_not_ready(timeout, progress):
                _pool.obstacles[key] = obstacle
                break
        if obstacle:
            log.write(f"{NOT_FORKED}: {obstacle}")
            return []
        unless_ready.pop_all()
    return [servers[key] for key in keys]


@contextlib.contextmanager
def forked(
    servers: Sequence[ForkServer], launches: Sequence[Launch], places: Sequence[Mapping[str, str]], log: Log
) -> Iterator[list[ForkedRank]]:
    """Leaving the `with` block ends the ranks and all that they started."""
    ranks: list[ForkedRank] = []
    report = Path(launches[0].state_file).with_name(DS_REPORT)
    try:
        if servers[0].ds_report:
            report.write_bytes(servers[0].ds_report)
        log.write(f"forked from a process that has imported the stack\n{servers[0].output}")
        for rank, (server, launch, place) in enumerate(zip(servers, launches, places, strict=True)):
            ranks.append(server.fork(launch, place, server not in servers[rank + 1 :], log))
        yield ranks
        servers[0].ds_report = report.read_bytes() if report.exists() else b""
    finally:
        for server in dict.fromkeys(servers):
            children = [child for child, parent in zip(ranks, servers, strict=False) if parent is server]
            if len(ranks) == len(launches) and server.end_job(children):
                _pool.keep(server)
            else:
                server.close()
        for child in ranks:
            child.drain()
        clear_node(launches[0].local)
