"""What the audit adds to the steps and the memory of a model of real size."""

import csv
import json
import shlex
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

from bench.cells import python_of
from bench.timing import ONE_RANK, STACK, ZEROMATRIX, Figure, timed, write_matrix
from zeromatrix.cells.project import Project
from zeromatrix.matrix.ds_config import at_stage

STAGES, STEPS, ROUNDS = (2, 3), 4, 3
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


def audit(folder: Path) -> Iterator[Figure]:
    """The same script, run bare and as a workload in turns."""
    shutil.copy(Path(__file__).with_name("audit_script.py"), folder)
    for stage in STAGES:
        (folder / "ds.json").write_text(json.dumps(at_stage(CONFIG, stage)))
        line = f"audit_script.py ds.json {STEPS}"
        workload = {"script": line, "steps": STEPS + 1, "checks": dict.fromkeys(AFTER_THE_STEPS, False)}
        workload["writes"] = ["steps.log"]
        write_matrix(folder, {"one": STACK}, stages=[stage], workloads={"large": workload})
        python = python_of(Project.load(folder / "matrix.yaml"))
        bare, audited = [], []
        for _ in range(ROUNDS):  # two runs of the same script differ by more than the audit costs
            timed([python, *shlex.split(line)], folder, ONE_RANK)
            bare.append(_last_run(folder))
            timed([*ZEROMATRIX, "run"], folder)
            audited.append(_last_run(folder))
        targets = (("a step", "s", 1.2), ("peak memory", "MB", 1.1))
        for (what, unit, target), theirs, ours in zip(targets, _medians(bare), _medians(audited), strict=True):
            measured = f"{ours:.4g} {unit} against {theirs:.4g} {unit}: {ours / theirs:.2f}x"
            yield Figure(
                f"{what} with the audit, 110 million weights at ZeRO-{stage}",
                measured,
                f"{target}x",
                ours <= target * theirs,
            )
