"""All terminal output: plain in CI, and never read as markup or as a workflow command."""

import os
import re
import secrets
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from zeromatrix.base.text import displayed, displayed_line

STYLES = {
    **dict.fromkeys(("passed", "go", "gain", "good", "ok"), "green"),
    **dict.fromkeys(("failed", "no-go", "bad", "problem"), "bold red"),
    **dict.fromkeys(("xfailed", "warning"), "yellow"),
    **dict.fromkeys(("error", "could-not-tell", "not judged"), "magenta"),
    **dict.fromkeys(("skipped", "change", "not checked"), "dim"),
}
# For a terminal that can't show Unicode.
IN_ASCII = str.maketrans({"→": "->", **dict(zip("✓✗≈·–▁▂▅▆▇█", "=X~.-_.1234", strict=True))})
WORKFLOW_COMMAND = re.compile(r"^\s*::|##\[", re.MULTILINE)
# In a log, a step that says nothing new is mentioned again this often.
QUIET_SECONDS = 60
REPEATING = ("step", "import", "start", "check", "download")


def in_ci() -> bool:
    return os.environ.get("CI", "").lower() not in ("", "0", "false", "no")


def on_github() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


class Terminal:
    def __init__(self, to_stderr: bool = False) -> None:
        stream = sys.stderr if to_stderr else sys.stdout
        self.plain = in_ci() or on_github() or not stream.isatty()
        self._console = Console(
            file=stream,
            force_terminal=not self.plain,
            width=400 if self.plain else None,
            highlight=False,
            markup=False,
            emoji=False,
        )
        self._lock = threading.RLock()
        self.lines_written = 0
        self._live = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
        )

    def say(self, text: str = "", style: str = "") -> None:
        text = displayed(text)
        if on_github() and WORKFLOW_COMMAND.search(text):
            token = secrets.token_hex(8)
            text = f"::stop-commands::{token}\n{text}\n::{token}::"
        self.raw(text, style)

    def raw(self, text: str, style: str = "") -> None:
        encoding = self._console.encoding
        text = text if encoding.startswith("utf") else text.translate(IN_ASCII)
        text = text.encode(encoding, "backslashreplace").decode(encoding)
        with self._lock:
            self.lines_written += sum(1 + len(line) // self._console.width for line in text.split("\n"))
            try:
                if self.plain:
                    print(text, file=self._console.file, flush=True)
                else:
                    self._console.print(Text(text, STYLES.get(style, style)), soft_wrap=True)
            except OSError:  # a closed pipe or terminal must not cost a result
                with open(os.devnull, "w") as nowhere:
                    os.dup2(nowhere.fileno(), self._console.file.fileno())

    def hanging(self, lead: str, text: str) -> None:
        """On a screen, what doesn't fit goes on under the text's start. A log keeps it on one line."""
        room = self._console.width - len(lead) - 1
        lines = (
            [text]
            if self.plain or room < 30
            else textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False)
        )
        self.say(lead + f"\n{' ' * len(lead)}".join(lines))

    def has_scrolled_past(self, line: int) -> bool:
        """Whether what followed that value of `lines_written` has left the screen."""
        return not self.plain and self.lines_written - line + 3 > self._console.height

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str | tuple[str, str]]]) -> None:
        """A cell is text, or text and style."""
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for name in header:
            table.add_column(Text(displayed_line(name)), overflow="fold")
        for row in rows:
            cells = [(cell, "") if isinstance(cell, str) else cell for cell in row]
            table.add_row(*(Text(displayed_line(text), STYLES.get(style, style)) for text, style in cells))
        if not self.plain:
            self._console.print(table)
            self.lines_written += table.row_count + 2
            return
        table.box = box.MARKDOWN
        with self._console.capture() as captured:
            self._console.print(table)
        self.say("\n".join(line.rstrip() for line in captured.get().splitlines()))

    def folded(self, title: str, text: str) -> None:
        with self._lock:
            self.raw(f"::group::{displayed_line(title)}")
            self.say(text.rstrip("\n"))
            self.raw("::endgroup::")

    @contextmanager
    def progress(self, name: str) -> Iterator[Callable[[str], None]]:
        if self.plain:
            yield self._plain_progress(name)
            return
        with self._lock:
            self._live.start()
            task = self._live.add_task(name)
        try:
            yield lambda doing: self._live.update(task, description=displayed_line(f"{name}: {doing}"))
        finally:
            with self._lock:
                self._live.remove_task(task)
                if not self._live.tasks:
                    self._live.stop()

    def _plain_progress(self, name: str) -> Callable[[str], None]:
        said: dict[str, float] = {}

        def update(doing: str) -> None:
            # One line for all the imports, all the steps, all the checks, all the downloads or all the tests.
            kind = doing.partition(" ")[0] if doing.startswith(REPEATING) else doing
            kind = "test" if "::" in doing else kind
            if time.monotonic() - said.get(kind, float("-inf")) > QUIET_SECONDS:
                said[kind] = time.monotonic()
                self.say(f"{name}: {displayed_line(doing)}")

        return update
