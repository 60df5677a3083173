"""A script's row, an `upgrade` and one of its trials, against that script run bare. All use the user's own cache."""

import json
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.cells import python_of
from bench.timing import ON_A_CPU, ONE_RANK, STACK, ZEROMATRIX, Figure, against, medians, write_matrix
from zeromatrix.cells.project import Project

COMMAND = ["loop_script.py", "ds.json"]
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 4,
    "gradient_clipping": 1.0,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 5000},
}
# The second gives the optimizer a wrong gradient, which came with 0.17.6.
OLD, NEW = ([STACK[0], f"deepspeed=={release}"] for release in ("0.17.5", "0.18.2"))
FINE_TUNING = ["trainer_script.py", "trainer.json"]
TRAINER_CONFIG = {
    **dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"),
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"},
}
TRAINER_STACKS = {
    "old.txt": ["torch==2.8.0", "deepspeed==0.17.5", "transformers==4.57.1", "accelerate==1.16.0", "peft==0.22.0"],
    "new.txt": [*STACK, "transformers==5.27.1", "accelerate==1.16.0", "peft==0.22.0"],
}


def _bare(folder: Path, stack: list[str]) -> list[str | Path]:
    """Also writes the matrix.yaml that has the script as its workload."""
    shutil.copy(Path(__file__).with_name(COMMAND[0]), folder)
    (folder / "ds.json").write_text(json.dumps(CONFIG))
    workload = {"script": " ".join(COMMAND), "ds_config": "ds.json"}
    write_matrix(folder, {"one": stack}, stages=[2], workloads={"loop": workload})
    return [python_of(Project.load(folder / "matrix.yaml")), *COMMAND]


def row(folder: Path) -> Iterator[Figure]:
    ours, theirs = medians([[*ZEROMATRIX, "run"], _bare(folder, STACK)], folder, ONE_RANK)
    yield against("a script's row with all checks, against the script run bare", ours, theirs, 1.5)


def _trial_seconds(folder: Path) -> list[float]:
    """From each line that announces a trial which then runs, to the line with its judgement."""
    shutil.rmtree(folder / "results", ignore_errors=True)
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    command = [*ZEROMATRIX, "upgrade", "old.txt", "new.txt", "--ranks=1"]
    seconds, start, has_run = [], 0.0, False
    with subprocess.Popen(
        command, cwd=folder, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as upgrade:
        assert upgrade.stderr is not None
        for line in upgrade.stderr:
            if line.startswith("Trying "):
                start, has_run = time.perf_counter(), False
            elif line.strip() in ("good", "bad") and has_run:
                seconds.append(time.perf_counter() - start)
            has_run |= "; skipped checks" in line or ": failed in " in line
    if upgrade.returncode != 1 or not seconds:
        raise SystemExit(f"{command} ended with code {upgrade.returncode} after {len(seconds)} trials")
    return seconds


def trial(folder: Path) -> Iterator[Figure]:
    """The first search builds the environments, and is not counted."""
    for name, pins in (("old.txt", OLD), ("new.txt", NEW)):
        (folder / name).write_text("\n".join(pins))
    bare = _bare(folder, NEW)
    _trial_seconds(folder)
    ours, (theirs,) = statistics.median(_trial_seconds(folder)), medians([bare], folder, ONE_RANK, rounds=3)
    yield against("a search trial, against the script run bare", ours, theirs, 1.3)


def _fine_tuning(folder: Path, name: str) -> Path:
    """Writes the script, its config and the requirements file `name`, and gives the Python of those requirements."""
    shutil.copy(Path(__file__).with_name(FINE_TUNING[0]), folder)
    (folder / "trainer.json").write_text(json.dumps(TRAINER_CONFIG))
    (folder / name).write_text("\n".join(TRAINER_STACKS[name]))
    write_matrix(folder, {"one": TRAINER_STACKS[name]}, stages=[2])
    python = python_of(Project.load(folder / "matrix.yaml"))
    (folder / "matrix.yaml").unlink()
    return python


def upgrade(folder: Path) -> Iterator[Figure]:
    """Every run is on one rank, as the bare ones are. The upgrade also measures the noise, and restarts the script."""
    bare: list[list[str | Path]] = [[_fine_tuning(folder, name), *FINE_TUNING] for name in TRAINER_STACKS]
    ours, *theirs = medians(
        [[*ZEROMATRIX, "upgrade", *TRAINER_STACKS, "--ranks=1", "--", *FINE_TUNING], *bare], folder, ONE_RANK, rounds=3
    )
    yield against("an upgrade that is go, with its restart, against both scripts run bare", ours, sum(theirs), 1)


def parity(folder: Path) -> Iterator[Figure]:
    """The axis `ranks` needs two of them, so the bare run has two as well."""
    python = _fine_tuning(folder, "new.txt")
    torchrun: list[str | Path] = [python, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    for dtype, command in (("fp32", [*FINE_TUNING, "--fp32"]), ("bf16", FINE_TUNING)):
        commands: list[Sequence[str | Path]] = [
            [*ZEROMATRIX, "parity", "new.txt", "--", *command],
            [*torchrun, *command],
        ]
        ours, theirs = medians(commands, folder, ON_A_CPU, rounds=3)
        yield against(f"`parity` in {dtype} with every axis that applies, against the bare script", ours, theirs, 2.5)
