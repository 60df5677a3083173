"""Ctrl-C and SIGTERM set a flag that every wait polls, so that no clean-up is cut short."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from zeromatrix.base.errors import Interrupted

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_received: list[str] = []


def requested() -> bool:
    return bool(_received)


def reason() -> str:
    return f"interrupted by {_received[0]}"


def check(phase: str = "") -> None:
    if _received:
        raise Interrupted(reason(), phase)


def pause(seconds: float) -> None:
    end = time.monotonic() + seconds
    check()
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, 0.05))
        check()


def _note(number: int, _: FrameType | None) -> None:
    _received.append("Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name)


@contextmanager
def deferred() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) is _note:
        yield
        return
    # Under nohup SIGHUP is ignored, and must stay so.
    wanted = [number for number in SIGNALS if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, _note) for number in wanted}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        _received.clear()
