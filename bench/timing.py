"""Times whole commands, as a user meets them."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

ZEROMATRIX = [sys.executable, "-m", "zeromatrix"]
STACK = ["torch==2.13.0", "deepspeed==0.20.3"]

# As many threads as in a cell.
ON_A_CPU = {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
# What a script needs to run without a launcher.
ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
ONE_RANK |= ON_A_CPU


class Timing(NamedTuple):
    seconds: float
    peak_mb: float
    cpu_seconds: float


class Figure(NamedTuple):
    what: str
    measured: str
    target: str
    met: bool


def against(what: str, ours: float, theirs: float, target: float) -> Figure:
    measured = f"{ours:.1f} s against {theirs:.1f} s: {ours / theirs:.2f}x"
    return Figure(what, measured, f"{target:g}x", ours <= target * theirs)


def timed(
    command: Sequence[str | Path], folder: Path, variables: Mapping[str, str] | None = None, codes: Sequence[int] = (0,)
) -> Timing:
    """A command that fails has measured nothing, and ends the benchmark."""
    # Both sides may keep bytecode, as they do for a user.
    merged = {
        name: value for name, value in {**os.environ, **(variables or {})}.items() if name != "PYTHONDONTWRITEBYTECODE"
    }
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, env=merged, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        if process.returncode not in codes:
            output.seek(0)
            raise SystemExit(f"{command} ended with code {process.returncode}:\n{output.read()[-3000:]}")
    return Timing(seconds, usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime)


def medians(
    commands: Sequence[Sequence[str | Path]],
    folder: Path,
    variables: Mapping[str, str] | None = None,
    rounds: int = 5,
    codes: Sequence[int] = (0,),
) -> list[float]:
    """The commands take turns, after one round that isn't counted."""
    times = [[timed(command, folder, variables, codes).seconds for command in commands] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def write_matrix(folder: Path, stacks: Mapping[str, Sequence[str]], **top: Any) -> None:
    document = {
        **top,
        "accelerators": {"cpu": {"stacks": {name: {"install": list(pins)} for name, pins in stacks.items()}}},
    }
    (folder / "matrix.yaml").write_text(yaml.safe_dump(document))
