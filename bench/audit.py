"""What the audit adds to a step: for many small tensors, on a device, and for a model of real size."""

import csv
import json
import os
import shlex
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from bench.cells import python_of
from bench.timing import ONE_RANK, STACK, ZEROMATRIX, Figure, timed, write_matrix
from tests.support.stand_in import added_waits
from tests.support.workspace import Workspace
from zeromatrix.cells.project import Project
from zeromatrix.protocol.changes import with_stage

ROUNDS = 3
AFTER_THE_STEPS = ("settings", "export", "resume")
# In fp32: most processors emulate bf16, so slowly that any audit would look free beside it.
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 1.0,
    # As Trainer would fill them in. DeepSpeed's defaults would add buffers that dwarf the audit's.
    "zero_optimization": {"reduce_bucket_size": 768 * 768, "stage3_prefetch_bucket_size": 500_000},
}


def _last_run(folder: Path) -> tuple[float, float]:
    """The median step of the script's own log, which holds the audit's time too, and the highest resident size."""
    with (folder / "steps.log").open(newline="") as file:
        steps = [(float(seconds), float(peak)) for seconds, peak in csv.reader(file)]
    return statistics.median(seconds for seconds, _ in steps[1:]), steps[-1][1]


def _medians(runs: list[tuple[float, float]]) -> list[float]:
    return [statistics.median(column) for column in zip(*runs, strict=True)]


def _in_turns(folder: Path, script: str, config: dict[str, Any], steps: int) -> list[tuple[float, float]]:
    """The step and the peak memory of the same script, each as a workload and bare."""
    shutil.copy(Path(__file__).with_name(script), folder)
    (folder / "ds.json").write_text(json.dumps(config))
    line = f"{script} ds.json {steps}"
    workload = {"script": line, "steps": steps + 1, "checks": dict.fromkeys(AFTER_THE_STEPS, False)}
    workload["writes"] = ["steps.log"]
    write_matrix(folder, {"one": STACK}, stages=[config["zero_optimization"]["stage"]], workloads={"own": workload})
    python = python_of(Project.load(folder / "matrix.yaml"))
    bare, audited = [], []
    for _ in range(ROUNDS):  # two runs of the same script differ by more than the audit costs
        timed([python, *shlex.split(line)], folder, ONE_RANK)
        bare.append(_last_run(folder))
        timed([*ZEROMATRIX, "run"], folder)
        audited.append(_last_run(folder))
    return list(zip(_medians(audited), _medians(bare), strict=True))


def _ratio(what: str, unit: str, target: float, ours: float, theirs: float) -> Figure:
    measured = f"{ours:.4g} {unit} against {theirs:.4g} {unit}: {ours / theirs:.2f}x"
    return Figure(what, measured, f"{target}x", ours <= target * theirs)


def small_tensors(folder: Path) -> Iterator[Figure]:
    for stage in (0, 2, 3):
        config = with_stage({**CONFIG, "gradient_accumulation_steps": 1}, stage)
        step, _ = _in_turns(folder, "small_tensors_script.py", config, steps=12)
        yield _ratio(f"a step with the audit, 1,000 small tensors at ZeRO-{stage}", "s", 1.5, *step)


def waits(folder: Path) -> Iterator[Figure]:
    """The tests' stand-in accelerator counts them."""
    with mock.patch.dict(os.environ, ZEROMATRIX_DEVICE_ROOT=str(folder / "machine")):
        for stage, tensors in ((0, 1000), (2, 10), (2, 1000), (3, 1000)):
            added = added_waits(Workspace(folder / f"{stage}-{tensors}"), tensors, stage)
            what = f"waits for the device that the audit adds to a step, {tensors:,} tensors at ZeRO-{stage}"
            yield Figure(what, f"{added:g}", "10", added <= 10)


def large_model(folder: Path) -> Iterator[Figure]:
    for stage in (2, 3):
        step, memory = _in_turns(folder, "audit_script.py", with_stage(CONFIG, stage), steps=4)
        yield _ratio(f"a step with the audit, 110 million weights at ZeRO-{stage}", "s", 1.1, *step)
        yield _ratio(f"peak memory with the audit, 110 million weights at ZeRO-{stage}", "MB", 1.05, *memory)


def audit(folder: Path) -> Iterator[Figure]:
    for part in (small_tensors, waits, large_model):
        (folder / part.__name__).mkdir()
        yield from part(folder / part.__name__)
