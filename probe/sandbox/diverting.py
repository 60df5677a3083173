"""Starts the process that traces a rank and diverts its changes into the overlay."""

from __future__ import annotations

import gc
import os
import platform
import re
import socket
import traceback
from typing import Callable, NoReturn

from ..base.stops import as_stop
from . import tracer
from .calls import ABSENT, CALLS, UNLESS, FileCalls
from .overlay import Overlay, Refused
from .shortcut import stat_the_environment_untraced

# Since then a tracer sees a call after seccomp has, and can follow it to its end.
OLDEST_KERNEL = [4, 8]
ATTACHED = b"attached"


def divert(overlay: Overlay, stop_rank: Callable[[str], None]) -> str:
    """Gives the reason if it can't be done here. It holds for the calling thread and all that it starts."""
    if platform.machine() != "x86_64":
        return f"the processor is {platform.machine()}"
    if list(map(int, re.findall(r"\d+", platform.release())[:2])) < OLDEST_KERNEL:
        return f"the kernel is Linux {platform.release()}"
    rank = os.getpid()
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if (child := os.fork()) == 0:
        try:
            ours.close()
            if os.fork() == 0:  # a script that waits for all its children must not wait for the tracer
                _trace(rank, theirs, overlay, stop_rank)
        finally:
            os._exit(0)
    theirs.close()
    os.waitpid(child, 0)
    with ours:
        tracer.prctl(tracer.PR_SET_PTRACER, int(ours.recv(32)))  # where Yama lets only ancestors trace
        ours.send(b"go")
        if (said := ours.recv(256)) != ATTACHED:
            return f"ptrace is not allowed: {said.decode()}"
    try:
        tracer.filter_calls(CALLS, UNLESS, ABSENT)
    except OSError as error:
        return f"seccomp is not allowed: {error.strerror}"
    stat_the_environment_untraced(overlay.places)
    return ""


def _trace(rank: int, channel: socket.socket, overlay: Overlay, stop_rank: Callable[[str], None]) -> NoReturn:
    os.setsid()
    gc.freeze()  # a collection would copy every page that the rank's imports filled
    gc.enable()
    with channel:
        channel.send(str(os.getpid()).encode())
        channel.recv(32)
        try:
            tracer.attach(rank)
        except OSError as error:
            channel.send(str(error.strerror).encode())
            os._exit(0)
        channel.send(ATTACHED)
    try:
        tracer.Tracer(FileCalls(overlay).answer).run()
    except Refused as refusal:
        stop_rank(str(refusal))
    except BaseException as error:
        traceback.print_exc()
        stop_rank(str(as_stop(error)))
    os._exit(0)
