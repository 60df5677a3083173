"""Copies what a script has saved, from outside its sandbox: inside, diverted folders read as the real ones."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from ..base.stops import NotMeasured

PROGRAM = """
import shutil, sys
if sys.stdin.readline():
    for source, target in zip(sys.argv[1::2], sys.argv[2::2]):
        shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
"""


class Copier:
    """Make it before the sandbox is entered. Its process waits for `copy`, and ends with this one."""

    def __init__(self, folders: Mapping[str, str], into: Path) -> None:
        places = [place for name, folder in folders.items() for place in (folder, str(into / name))]
        command = [sys.executable, "-I", "-S", "-c", PROGRAM, *places]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def copy(self) -> None:
        error = self._process.communicate("\n")[1].strip()
        if error or self._process.returncode:
            why = error.splitlines()[-1] if error else f"its copying ended with code {self._process.returncode}"
            raise NotMeasured(f"the script's checkpoint can't be kept for the restart: {why}")
