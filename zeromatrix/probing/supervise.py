"""Waits for a probe job, and names the real cause of whatever ends it."""

import re
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from zeromatrix.base import interrupts
from zeromatrix.base.errors import CouldNotTell, Interrupted
from zeromatrix.base.process import last_line
from zeromatrix.base.text import one_line
from zeromatrix.probing.nodes import Node, Rank
from zeromatrix.probing.sandbox import remember_secrets
from zeromatrix.protocol.blame import GROUP_TIMED_OUT, LACKING_FOR_A_BUILD, NOT_THE_STACK, OUT_OF_MEMORY, StopCause
from zeromatrix.protocol.checks import CHECKS, LEFT_CHECKPOINT, TAKEN_CHECKPOINT
from zeromatrix.protocol.state import RankState

GRACE_SECONDS = 10
# JIT builds have this limit of their own, and their time doesn't count against the stack's.
BUILD_SECONDS = 3600
# A script that only prints gets so many times its timeout to reach its first step.
LONGEST_START = 4
PHASES = ("import", "init", "train", "numerics")
# What the other ranks say when one is gone.
LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited|DistNetworkError", re.I)
# IPEX prints the cause and then dies of something else, or of nothing.
IPEX_MISMATCH = re.compile(r"ERROR! .*needs to work with PyTorch.*")


@dataclass(frozen=True)
class RunningJob:
    """The processes of one job, and the nodes that they run on."""

    folder: Path
    processes: Sequence[Rank]
    nodes: Sequence[Node] = ()

    def states(self) -> list[RankState]:
        return [process.state() for process in self.processes]

    def loss(self, ask: bool = False) -> str:
        return next(filter(None, (node.loss(ask) for node in self.nodes)), "")


class NodeLost(CouldNotTell):
    """No ending can be trusted then, as the other ranks fail for want of their peers."""


@dataclass(frozen=True)
class Ending:
    ranks: RunningJob
    states: list[RankState]
    status: Literal["passed", "failed", "error"] = "passed"
    phase: str = ""
    error: str = ""
    cause: StopCause = ""

    @property
    def folder(self) -> Path:
        return self.ranks.folder

    @property
    def orderly(self) -> bool:
        """Whether every rank ended by itself."""
        return all(state.status for state in self.states)

    @property
    def tidy(self) -> bool:
        """Whether no compiler can have been cut off, by a kill or by a full disk."""
        outcomes = [outcome.status for state in self.states for outcome in state.checks.values()]
        no_compiler = all(state.compiles is False and not state.building for state in self.states)
        return no_compiler or (self.orderly and "error" not in (self.status, *outcomes))

    @property
    def output(self) -> str:
        return self.ranks.processes[0].output.unmasked()


def supervise(job: RunningJob, timeout: float, progress: Callable[[str], None], item_timeout: float = 0) -> Ending:
    """With `item_timeout`, that limit takes over at the first item and starts again at each.

    An item that says that it compiles gets `timeout` instead. Without items, the clock starts again at each step and
    at each part of a check. Before the first step, as in a download, it also does at each line of output.
    """
    try:
        ending = _followed(job, timeout, progress, item_timeout)
        loss = job.loss(ask=True)
    except Interrupted as interrupt:
        states = job.states()
        return Ending(job, states, "error", _slowest(states).phase, str(interrupt))
    finally:
        remember_secrets(job.folder)
    if loss:
        raise NodeLost(loss, _slowest(ending.states).phase)
    return ending


def _followed(job: RunningJob, timeout: float, progress: Callable[[str], None], item_timeout: float) -> Ending:
    start = now = time.monotonic()
    longest = max(timeout, item_timeout)
    deadline, decided_at, item, building = now + timeout, None, "", 0.0
    while True:
        codes = [process.poll() for process in job.processes]  # first: a result precedes its exit
        states = job.states()
        before, now = now, time.monotonic()
        if op := next((state.building for state in states if state.building), ""):
            building, deadline = building + now - before, deadline + now - before
            if building > BUILD_SECONDS:
                return Ending(
                    job, states, "error", _slowest(states).phase, f"building {op} had not ended after {BUILD_SECONDS} s"
                )
        if item_timeout and states[0].item != item:
            item, timeout = states[0].item, longest if states[0].compiles else item_timeout
            deadline = now + timeout
        if not item_timeout and (sign := _sign_of_progress(job, states, now - start < LONGEST_START * timeout)) != item:
            item, deadline = sign, now + timeout
        statuses = [state.status for state in states]
        died = any(code is not None and status is None for code, status in zip(codes, statuses, strict=True))
        if decided_at is None and (all(statuses) or {"failed", "error"} & set(statuses)):
            decided_at = now
        if died or None not in codes or (decided_at is not None and now - decided_at > GRACE_SECONDS):
            return _ending(job, states, codes)
        if decided_at is None and now > deadline:
            return _timed_out(job, states, timeout)
        if loss := job.loss():
            raise NodeLost(loss, _slowest(states).phase)
        progress(f"building {op}" if op else states[0].doing)
        interrupts.pause(0.02)


def _sign_of_progress(job: RunningJob, states: list[RankState], may_be_starting: bool) -> str:
    is_starting = may_be_starting and any(
        state.obstacles.script_has_started and not state.has_stepped for state in states
    )
    lines = [process.output.lines for process in job.processes if is_starting]
    return str([[state.doing for state in states], lines])


def _is_checking(state: RankState) -> bool:
    return state.item in (*CHECKS, LEFT_CHECKPOINT, TAKEN_CHECKPOINT)


def _slowest(states: list[RankState]) -> RankState:
    unfinished = [state for state in states if state.status is None] or states
    return min(unfinished, key=lambda state: (PHASES.index(state.phase), state.beat))


def _timed_out(job: RunningJob, states: list[RankState], timeout: float) -> Ending:
    for process in job.processes:
        process.send_signal(signal.SIGUSR1)
    time.sleep(0.3)  # for the stack dumps to reach the log
    state = _slowest(states)
    error = f"timed out after {timeout:g} s ({state.doing}); the log shows where"
    if all(map(_is_checking, states)):  # a slow check can't be told from a hang
        return Ending(job, states, "error", state.phase, f"{error}. If the check is only slow, raise `timeout`", "time")
    return Ending(job, states, "failed", state.phase, error, "time")


def _ending(job: RunningJob, states: list[RankState], codes: list[int | None]) -> Ending:
    remember_secrets(job.folder)
    causes = []
    for rank, (state, code) in enumerate(zip(states, codes, strict=True)):
        if state.status == "passed" or (code is None and state.status is None):
            continue
        if code is not None:
            job.processes[rank].drain()
        output = job.processes[rank].output.unmasked()
        status, error = (state.status, state.error) if state.status else _death(code or 0, state, output)
        if state.phase == "import" and (mismatch := IPEX_MISMATCH.search(output)):
            status, error = "failed", mismatch[0]
        elif re.search("Compile|Error building|CalledProcess", error) and (fault := LACKING_FOR_A_BUILD.search(output)):
            error = fault[0]
        costly = _is_checking(state) and (OUT_OF_MEMORY.search(error) or GROUP_TIMED_OUT.search(f"{error} {output}"))
        if costly or NOT_THE_STACK.search(error):
            status = "error"
        error = f"rank {rank}: {error}" if rank else error
        order = (bool(LOST_PEER.search(error)), state.ended or float("inf"))
        cause = "memory" if code == -signal.SIGKILL and not state.status else state.cause
        causes.append((order, Ending(job, states, status, state.phase, one_line(error), cause)))
    return min(causes, key=lambda cause: cause[0])[1] if causes else Ending(job, states)


def _death(code: int, state: RankState, output: str) -> tuple[Literal["failed", "error"], str]:
    doing = state.doing
    if code == -signal.SIGKILL:
        return "error", f"killed by SIGKILL ({doing}), as by the kernel when memory runs out"
    if -code in interrupts.SIGNALS:
        return "error", f"stopped from outside by {signal.Signals(-code).name} ({doing})"
    if code < 0:
        name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
        place = re.search(r'Current thread .*\n\s+File "(?:.*/)?(.*)", line (\d+)', output)
        said = last_line(output.partition("Fatal Python error")[0]) if code == -signal.SIGABRT else ""
        details = (f" at {place[1]}:{place[2]}" if place else "") + (f": {said}" if said else "")
        return "failed", f"crashed with {name} ({signal.strsignal(-code)}){details}"
    # Without any state the probe never started: the interpreter or the disk is at fault.
    said = f"; last output: {last_line(output)}" if last_line(output) else ""
    return "failed" if state.beat else "error", f"exited with code {code} and no result ({doing}){said}"
