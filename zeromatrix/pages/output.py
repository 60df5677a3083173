"""Writes and removes the derived files of a results folder, which may hold the user's own files too."""

import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from zeromatrix.base.files import shown, write_whole
from zeromatrix.matrix import requirement_files
from zeromatrix.pages import ownership
from zeromatrix.pages.terminal import Terminal

SPARE = ".zeromatrix"
RESULTS_IGNORE = (
    "# Everything here is output, but for the accepted figures.\n*\n!.gitignore\n!baseline.csv\n!README.md\n"
)


def _with_spare_names(path: Path) -> Iterator[Path]:
    """index.html, index.zeromatrix.html, index.zeromatrix2.html, and so on."""
    yield path
    for number in itertools.count(1):
        yield path.with_name(f"{path.stem}{SPARE}{number if number > 1 else ''}{path.suffix}")


class Output:
    def __init__(self, folder: Path, was_derived: Callable[[Path], bool] = lambda _: False) -> None:
        """`was_derived` knows further files for zeromatrix's own."""
        self._folder, self._was_derived = folder, was_derived
        # Each path that was left alone, with the one that was written in its stead, if any.
        self._kept: dict[Path, Path | None] = {}

    def _may_change(self, path: Path, name: str, text: str = "") -> bool:
        return (ownership.is_ours(path, name, text) or self._was_derived(path)) and not requirement_files.was_read(path)

    def _usual_place(self, name: str) -> Path:
        *folders, file = name.split("/")
        parent = self._folder
        for part in folders:
            wanted = parent / part
            parent = next(each for each in _with_spare_names(wanted) if each.is_dir() or not os.path.lexists(each))
            if parent != wanted:
                self._kept[wanted] = parent
        return parent / file

    def place(self, name: str, text: str = "") -> Path:
        """Where `name` is written: under a spare name if its own is taken."""
        places = _with_spare_names(self._usual_place(name))
        return next(each for each in places if not os.path.lexists(each) or self._may_change(each, name, text))

    def write(self, name: str, text: str) -> Path:
        usual = self._usual_place(name)
        if ownership.read(usual) == ownership.signed(usual, text) and not requirement_files.was_read(usual):
            return usual
        path = self.place(name, text)
        if ownership.read(path) != (stored := ownership.signed(path, text)):
            write_whole(path, stored)
        if path != usual:
            self._kept[usual] = path
        self._remove_spares(name, text, but=path)
        return path

    def remove(self, name: str) -> None:
        path = self._usual_place(name)
        if self._may_change(path, name):
            path.unlink(missing_ok=True)
        elif os.path.lexists(path):
            self._kept[path] = None
        self._remove_spares(name)

    def _remove_spares(self, name: str, text: str = "", but: Path | None = None) -> None:
        if "/" not in name:  # `remove_all_but` clears the folders
            for spare in self._folder.glob(f"{Path(name).stem}{SPARE}*{Path(name).suffix}"):
                if spare != but and self._may_change(spare, name, text):
                    spare.unlink(missing_ok=True)

    def remove_all_but(self, current: set[Path], folder: str, pattern: str) -> None:
        for parent in (self._folder / folder, *self._folder.glob(f"{folder}{SPARE}*")):
            for path in set(parent.glob(pattern)) - current:
                if self._may_change(path, f"{folder}/{path.name}"):
                    path.unlink(missing_ok=True)

    def warn(self) -> None:
        """Names the files that could be taken for this command's output, and are not."""
        terminal = Terminal(to_stderr=True)
        for path, instead in self._kept.items():
            why = "is an input" if requirement_files.was_read(path) else "is not as zeromatrix wrote it"
            where = f"this command's output is in {shown(instead)}" if instead else "it is not this command's output"
            terminal.say(f"warning: {shown(path)} {why}, so it was left as it is; {where}", "warning")
