"""Hands out named things in the order in which they were asked for, across processes.

A waiter holds the lock of a numbered ticket, so the ticket of one that died counts for nothing.
"""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.parse import quote

from zeromatrix.base import interrupts, locks
from zeromatrix.base.files import read_json, write_whole
from zeromatrix.base.text import some


def take(
    folder: Path, names: Sequence[str], count: int, held: ExitStack, who: str, on_wait: Callable[[str], None]
) -> list[str]:
    """All `count` at once, so that two cells can't each hold a half. They are given back when `held` closes.

    Others who wait are told `who` holds them, as `on_wait` is told of the others.
    """
    if not count:
        return []
    queue, gate = folder / "queue", folder / "gate"
    with ExitStack() as waiting:
        with locks.locked(gate):
            number = max(_waiters(queue), default=0) + 1
            waiting.enter_context(locks.locked(queue / f"{number}.lock"))
            write_whole(queue / f"{number}.json", json.dumps({"names": list(names)}))
        while True:
            with locks.locked(gate), ExitStack() as trying:
                promised = {name for other, wanted in _waiters(queue).items() if other < number for name in wanted}
                taken = []
                for name in names:
                    if name not in promised and (lock := locks.try_lock(_lock_of(folder, name))):
                        trying.callback(lock.release)
                        taken.append(name)
                    if len(taken) == count:
                        for each in taken:
                            write_whole(_holder_of(folder, each), json.dumps({"who": who, "pid": os.getpid()}))
                        held.enter_context(trying.pop_all())
                        waiting.close()
                        return taken
                holders = _holders(folder, [name for name in names if name not in taken])
            on_wait(f"held by {some(holders)}" if holders else "promised to a run that asked earlier")
            interrupts.pause(0.1)


def is_taken(folder: Path, name: str) -> bool:
    with locks.locked(folder / "gate"):
        return locks.is_held(_lock_of(folder, name))


def _lock_of(folder: Path, name: str) -> Path:
    return folder / f"{quote(name, safe='')}.lock"


def _holder_of(folder: Path, name: str) -> Path:
    return _lock_of(folder, name).with_suffix(".holder")


def _holders(folder: Path, names: Sequence[str]) -> list[str]:
    """Ask only while holding the gate."""
    notes = [read_json(_holder_of(folder, name)) for name in names if locks.is_held(_lock_of(folder, name))]
    return list(dict.fromkeys(map(_described, notes)))


def _described(note: dict[str, Any]) -> str:
    who = note.get("who") or "another run"
    return who if note.get("pid") in (None, os.getpid()) else f"{who} (process {note['pid']})"


def _waiters(queue: Path) -> dict[int, list[str]]:
    """Each living waiter's number, and the names that it could use. Ask only while holding the gate."""
    found = {}
    for ticket in list(queue.glob("[0-9]*.json")):
        if locks.is_held(ticket.with_suffix(".lock")):
            found[int(ticket.stem)] = read_json(ticket).get("names", [])
        else:
            ticket.unlink()
            ticket.with_suffix(".lock").unlink(missing_ok=True)
    return found
