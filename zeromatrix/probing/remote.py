"""A node of an allocation, reached through one `srun` that runs agent.py there for as long as the task lasts."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

from zeromatrix.base import interrupts
from zeromatrix.base.errors import CouldNotTell, Unavailable
from zeromatrix.base.log import Log
from zeromatrix.base.process import last_line
from zeromatrix.devices.leases import Needs
from zeromatrix.probing.allocation import Allocation, address_of
from zeromatrix.probing.nodes import Launch, Node, parse_state
from zeromatrix.protocol.state import RankState

# How long a step may take to start, and how long a started agent may be silent.
START_SECONDS, SILENT_SECONDS = 600, 60
# Any other variable of Slurm's describes the whole job, and srun would ask for all of that on one node.
KEPT_FOR_SRUN = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTER_NAME", "SLURM_WORKING_CLUSTER")


class RemoteRank:
    def __init__(self, log: Log, prefix: str, send_signal: Callable[[signal.Signals], None]) -> None:
        self.output, self.send_signal = Log(), send_signal
        self._log, self._prefix = log, prefix
        self._state = RankState()
        self._code: int | None = None

    def hear(self, news: dict[str, Any]) -> None:
        if "output" in news:
            self.output.write(news["output"])
            self._log.write(self._prefix + news["output"].replace("\n", f"\n{self._prefix}"))
        else:
            self._state = parse_state(news["state"])
            self._code = news["code"]

    def state(self) -> RankState:
        return self._state

    def poll(self) -> int | None:
        return self._code

    def drain(self) -> None:
        """The agent tells of an exit only after all the output."""


class RemoteNode(Node):
    def __init__(self, job: str, name: str, log: Log) -> None:
        self.name, self._log = name, log
        self._ranks: dict[int, RemoteRank] = {}
        self._answers: dict[int, dict[str, Any]] = {}
        self._numbers = itertools.count()
        self._waiting, self._said = "", Log()
        self._due = time.monotonic() + START_SECONDS
        command = ["srun", f"--jobid={job}", f"--nodelist={name}", "--nodes=1", "--ntasks=1", "--whole", "--overlap"]
        command += ["--cpu-bind=none", "--mpi=none", "--export=ALL", "--job-name=zeromatrix"]
        command += [sys.executable, "-m", "zeromatrix.probing.agent"]
        log.write(f"$ {' '.join(command)}")
        self._srun = subprocess.Popen(
            command,
            env={k: v for k, v in os.environ.items() if k in KEPT_FOR_SRUN or not k.startswith(("SLURM_", "SRUN_"))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self._readers = [threading.Thread(target=each, daemon=True) for each in (self._read_news, self._read_errors)]
        for reader in self._readers:
            reader.start()

    def _read_news(self) -> None:
        assert self._srun.stdout is not None
        with self._srun.stdout as pipe:
            for line in pipe:
                try:
                    news = dict(json.loads(line))
                except (ValueError, TypeError):  # a site's prolog may print, and a lost node ends in half a line
                    self._log.write(f"[{self.name}] {line.decode(errors='replace')}")
                    continue
                self._due = time.monotonic() + SILENT_SECONDS
                self._waiting = news.get("waiting", self._waiting)
                if "rank" in news:
                    self._ranks[news["rank"]].hear(news)
                elif "order" in news:
                    self._answers[news["order"]] = news

    def _read_errors(self) -> None:
        assert self._srun.stderr is not None
        with self._srun.stderr as pipe:
            for line in pipe:
                self._said.write(line.decode(errors="replace"))
                self._log.write(f"[{self.name}] {line.decode(errors='replace')}")

    def _send(self, name: str, *arguments: Any) -> int:
        assert self._srun.stdin is not None
        number = next(self._numbers)
        with contextlib.suppress(BrokenPipeError):
            self._srun.stdin.write(
                json.dumps({"number": number, "name": name, "arguments": arguments}).encode() + b"\n"
            )
            self._srun.stdin.flush()
        return number

    def _ask(self, name: str, *arguments: Any, progress: Callable[[str], None] = lambda _: None) -> Any:
        number = self._send(name, *arguments)
        while number not in self._answers:
            if loss := self.loss():
                raise CouldNotTell(loss)
            if self._waiting:
                progress(f"{self._waiting} on {self.name}")
            interrupts.pause(0.01)
        answer = self._answers.pop(number)
        if "error" in answer:
            raise (Unavailable if answer["unavailable"] else CouldNotTell)(f"on {self.name}: {answer['error']}")
        return answer["answer"]

    def survey(self, needs: Needs, variables: Mapping[str, str], settings: Mapping[str, str]) -> dict[str, Any]:
        return {"node": self.name, **self._ask("survey", needs, dict(variables), dict(settings))}

    @contextlib.contextmanager
    def lease(self, progress: Callable[[str], None]) -> Iterator[list[str]]:
        """The agent keeps them until it leaves."""
        yield self._ask("lease", progress=progress)

    def be_reached_by(self, others: Sequence["RemoteNode"]) -> None:
        """Ranks that can't meet would hang until the timeout, which counts against the stack."""
        self.address, port = address_of(self.name), self._ask("listen")
        for other in others:
            try:
                other._ask("reach", self.address, port)
            except CouldNotTell as error:
                raise type(error)(f"{other.name} can't reach {self.name} at {self.address}:{port}, {error}") from error

    def free_port(self) -> int:
        return int(self._ask("free_port"))

    @contextlib.contextmanager
    def start(self, launch: Launch, log: Log) -> Iterator[RemoteRank]:
        number = len(self._ranks)

        def send_signal(signal_number: signal.Signals) -> None:
            self._send("signal", number, int(signal_number))

        self._ranks[number] = RemoteRank(log, launch.prefix, send_signal)
        self._ask("start", number, asdict(replace(launch, prefix="")))
        try:
            yield self._ranks[number]
        finally:
            with contextlib.suppress(CouldNotTell):  # closing the node ends it too
                self._ask("stop", number)

    def loss(self, ask: bool = False) -> str:
        if ask:
            number = self._send("ping")
            while number not in self._answers and not self.loss():
                interrupts.pause(0.01)
        if self._srun.poll() is not None:
            self._readers[1].join(5)
            said = last_line(self._said.text()) or f"srun exited with code {self._srun.returncode}"
            return f"the node {self.name} was lost: {said}"
        return f"the node {self.name} was lost: it doesn't answer" if time.monotonic() > self._due else ""

    def close(self) -> None:
        """The end of its input ends the agent. If that doesn't, a terminated srun has Slurm kill the step."""
        assert self._srun.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._srun.stdin.close()
        for seconds, then in ((0 if self.loss() else 40, self._srun.terminate), (10, self._srun.kill)):
            try:
                self._srun.wait(seconds)
            except subprocess.TimeoutExpired:
                then()
        self._srun.wait()


def open_nodes(allocation: Allocation, log: Log, held: ExitStack) -> list[RemoteNode]:
    nodes = [held.enter_context(contextlib.closing(RemoteNode(allocation.job, name, log))) for name in allocation.nodes]
    if len(nodes) > 1:
        nodes[0].be_reached_by(nodes[1:])
    return nodes
