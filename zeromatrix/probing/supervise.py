"""Waits for a probe job, and names the real cause of whatever ends it."""

import re
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from zeromatrix.base import interrupts
from zeromatrix.base.errors import Interrupted
from zeromatrix.base.process import last_line
from zeromatrix.base.text import one_line
from zeromatrix.model.records import Status
from zeromatrix.probing.rig import Ranks

GRACE_SECONDS = 10
PHASES = ("import", "init", "train", "numerics")
# What the other ranks say when one is gone.
LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited|DistNetworkError", re.I)
NOT_THE_STACK = re.compile(
    r"No space left on device|Disk quota exceeded|address already in use|EADDRINUSE|InvalidCxxCompiler"
    r"|No working C\+\+ compiler|Failed to find C compiler|Command '\['which', '[^']*'\]' returned"
    r"|Python\.h: No such file|can't allocate memory|^MemoryError|zeromatrix: can't start|InvalidBackend",
    re.IGNORECASE,
)
# IPEX prints the cause and then dies of something else, or of nothing.
IPEX_MISMATCH = re.compile(r"ERROR! .*needs to work with PyTorch.*")
MISSING_HEADERS = re.compile(r"fatal error: Python\.h: No such file.*|.*No space left on device.*")


@dataclass(frozen=True)
class Ending:
    status: Status
    phase: str = ""
    error: str = ""
    states: list[dict[str, Any]] = field(default_factory=list)
    # Whether every rank ended by itself, so that no compiler was cut off.
    orderly: bool = False


def supervise(job: Ranks, timeout: float, progress: Callable[[str], None], test_timeout: float = 0) -> Ending:
    """With `test_timeout`, that limit takes over at the first test and starts again at each."""
    deadline, decided_at, test = time.monotonic() + timeout, None, None
    while True:
        codes = [process.poll() for process in job.processes]  # first: a result precedes its exit
        states = job.states()
        now = time.monotonic()
        if states[0].get("test") != test:
            test, timeout, deadline = states[0].get("test"), test_timeout, now + test_timeout
        statuses = [state.get("status") for state in states]
        died = any(code is not None and status is None for code, status in zip(codes, statuses, strict=True))
        if decided_at is None and (all(statuses) or {"failed", "error"} & set(statuses)):
            decided_at = now
        if died or None not in codes or (decided_at is not None and now - decided_at > GRACE_SECONDS):
            return _ending(job, states, codes)
        if decided_at is None and now > deadline:
            return _timed_out(job, states, timeout)
        try:
            progress(states[0].get("doing", "starting"))
            interrupts.pause(0.02)
        except Interrupted as interrupt:
            states = job.states()
            return Ending("error", _slowest(states).get("phase", "import"), str(interrupt), states)


def _slowest(states: list[dict[str, Any]]) -> dict[str, Any]:
    unfinished = [state for state in states if "status" not in state] or states
    return min(unfinished, key=lambda state: (PHASES.index(state.get("phase", "import")), state.get("beat", 0)))


def _timed_out(job: Ranks, states: list[dict[str, Any]], timeout: float) -> Ending:
    for process in job.processes:
        process.send_signal(signal.SIGUSR1)
    time.sleep(0.3)  # for the stack dumps to reach the log
    state = _slowest(states)
    error = f"timed out after {timeout:g} s ({state.get('doing', 'starting')}); the log shows where"
    return Ending("failed", state.get("phase", "import"), error, states)


def _ending(job: Ranks, states: list[dict[str, Any]], codes: list[int | None]) -> Ending:
    causes = []
    for rank, (state, code) in enumerate(zip(states, codes, strict=True)):
        if state.get("status") == "passed" or (code is None and "status" not in state):
            continue
        if code is not None:
            job.processes[rank].drain()
        output = job.processes[rank].output.text()
        status, error = (state["status"], state["error"]) if "status" in state else _death(code or 0, state, output)
        phase = state.get("phase", "import")
        if phase == "import" and (mismatch := IPEX_MISMATCH.search(output)):
            status, error = "failed", mismatch[0]
        elif re.search("Compile|Error building", error) and (fault := MISSING_HEADERS.search(output)):
            error = fault[0]
        if NOT_THE_STACK.search(error):
            status = "error"
        error = f"rank {rank}: {error}" if rank else error
        order = (bool(LOST_PEER.search(error)), state.get("ended", float("inf")))
        causes.append((order, Ending(status, phase, one_line(error), states, all("status" in each for each in states))))
    if not causes:
        return Ending("passed", states=states, orderly=True)
    return min(causes, key=lambda cause: cause[0])[1]


def _death(code: int, state: dict[str, Any], output: str) -> tuple[Status, str]:
    doing = state.get("doing", "starting")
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
    return "failed" if state else "error", f"exited with code {code} and no result ({doing}){said}"
