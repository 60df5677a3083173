"""Starts the process that traces a rank and keeps its changes inside the run."""

from __future__ import annotations

import functools
import gc
import os
import platform
import socket
import traceback
from typing import Callable, NoReturn

from zeromatrix.protocol.sandbox import Sandbox

from ..base.reporter import Reporter
from ..base.stops import as_stop
from . import kernel, tracer
from .architectures import ARCHITECTURES
from .calls import ABSENT, EXEMPTIONS, TRACED, Calls
from .canary import Canary
from .places import SandboxPlaces
from .refusal import Refused
from .seccomp import filter_calls

ATTACHED = b"attached"


def divert(sandbox: Sandbox, places: SandboxPlaces, reporter: Reporter, spares_the_rank: bool) -> str:
    """Gives the reason if it can't be done here. It holds for the calling thread and all that it starts."""
    if platform.machine() not in ARCHITECTURES:
        return f"the processor is {platform.machine()}"
    canary = Canary(sandbox.local, places)
    calls = functools.partial(Calls, sandbox, places, reporter.folder, os.getpid() if spares_the_rank else None)
    if obstacle := _start_tracer(calls, reporter.abort):
        return obstacle
    try:
        filter_calls(TRACED, EXEMPTIONS, ABSENT)
    except OSError as error:
        return f"seccomp is not allowed: {error.strerror}"
    kernel.give_up_the_machine()
    return canary.obstacle()


def _start_tracer(calls: Callable[[], Calls], stop_rank: Callable[[str], None]) -> str:
    rank = os.getpid()
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if (child := os.fork()) == 0:
        try:
            ours.close()
            if os.fork() == 0:  # a script that waits for all its children must not wait for the tracer
                _trace(rank, theirs, calls, stop_rank)
        finally:
            os._exit(0)
    theirs.close()
    os.waitpid(child, 0)
    with ours:
        kernel.prctl(kernel.PR_SET_PTRACER, int(ours.recv(32)))  # where Yama lets only ancestors trace
        ours.send(b"go")
        said = ours.recv(256)
    return "" if said == ATTACHED else f"ptrace is not allowed: {said.decode()}"


def _trace(rank: int, channel: socket.socket, calls: Callable[[], Calls], stop_rank: Callable[[str], None]) -> NoReturn:
    os.setsid()
    gc.freeze()  # a collection would copy every page that the rank's imports filled
    gc.enable()
    try:
        answer = calls().answer
        if _attach(rank, channel):
            tracer.Tracer(answer).run()
    except Refused as refusal:
        stop_rank(str(refusal))
    except BaseException as error:
        traceback.print_exc()
        stop_rank(str(as_stop(error)))
    os._exit(0)


def _attach(rank: int, channel: socket.socket) -> bool:
    with channel:
        channel.send(str(os.getpid()).encode())
        channel.recv(32)
        try:
            tracer.attach(rank)
        except OSError as error:
            channel.send(str(error.strerror).encode())
            return False
        channel.send(ATTACHED)
    return True
