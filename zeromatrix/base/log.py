"""A run's log: masked, and bounded so that a flood of output fills neither memory nor disk."""

import threading
from collections import deque

from zeromatrix.base.text import CONTROL, printable

KEPT_AT_EACH_END = 1 << 20


class Log:
    def __init__(self) -> None:
        self._head: list[str] = []
        self._tail: deque[str] = deque()
        self._head_size = self._tail_size = self._dropped = 0
        self.lines = 0
        self._lock = threading.Lock()

    def write(self, text: str) -> None:
        text = text if text.endswith("\n") else text + "\n"
        with self._lock:
            self.lines += 1
            if self._head_size < KEPT_AT_EACH_END:
                self._head.append(text)
                self._head_size += len(text)
                return
            self._tail.append(text)
            self._tail_size += len(text)
            while self._tail_size > KEPT_AT_EACH_END and len(self._tail) > 1:
                size = len(self._tail.popleft())
                self._tail_size -= size
                self._dropped += size

    def text(self) -> str:
        return printable(self.unmasked())

    def unmasked(self) -> str:
        """To be parsed: a password may be the same word as a version or a branch."""
        with self._lock:
            gap = [f"[... {self._dropped} characters left out ...]\n"] if self._dropped else []
            return CONTROL.sub("", "".join([*self._head, *gap, *self._tail]))
