"""Shows how far uv's downloads are, from the lines that it prints for each file of a MiB or more."""

import re
from collections.abc import Callable

from zeromatrix.base.log import Log

EVENT = re.compile(r"^ ?Download(?:ing (\S+) \(([\d.]+)([KMG])iB\)|ed (\S+))$", re.MULTILINE)
MIB = {"K": 1 / 1024, "M": 1, "G": 1024}


class DownloadLog(Log):
    """Passes everything on to `log`."""

    def __init__(self, log: Log, progress: Callable[[str], None]) -> None:
        super().__init__()
        self._log, self._progress = log, progress
        self._running: dict[str, float] = {}
        self._done = 0.0

    def write(self, text: str) -> None:
        self._log.write(text)
        events = EVENT.findall(text)
        for started, size, unit, ended in events:
            if started:
                self._running[started] = float(size) * MIB[unit]
            else:
                self._done += self._running.pop(ended, 0)
        if events and self._running:
            whole, largest = self._done + sum(self._running.values()), max(self._running, key=self._running.__getitem__)
            self._progress(f"downloading {largest}; {self._done:.0f} of {whole:.0f} MiB are here")
        elif events:
            self._progress("installing")
