"""Benchmarks that run real cells."""

import os
import shutil
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from bench.timing import STACK, ZEROMATRIX, Figure, against, medians, timed, write_matrix
from zeromatrix.actions.building import environment_of
from zeromatrix.actions.clean import disk_use
from zeromatrix.base.files import probe_folder
from zeromatrix.cells.project import Project

STAGES = (2, 3)
TEN_RELEASES = ("0.17.4", "0.17.5", "0.18.3", "0.18.4", "0.18.5", "0.18.6", "0.18.7", "0.19.4", "0.19.5", "0.20.3")


def _plain_recipe(folder: Path, keep_venv: bool) -> float:
    """For each cell the launcher, and before it a new venv with `pip install` unless that is kept."""
    venv, seconds = folder / "venv", 0.0
    variables = {
        name: str(folder / name)
        for name in ("PIP_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")
    }
    variables["PATH"] = f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}"
    (folder / "TMPDIR").mkdir(exist_ok=True)
    script, workload = Path(__file__).with_name("recipe_script.py"), probe_folder() / "workloads/mlp.py"
    shared_memory = set(Path("/dev/shm").glob("deepspeed_allreduce_buffer*"))
    for stage in STAGES:
        commands: list[list[str | Path]] = [
            [venv / "bin/deepspeed", "--num_gpus=1", script, workload, str(stage), "inductor"]
        ]
        if not keep_venv:
            shutil.rmtree(venv, ignore_errors=True)
            commands[:0] = [[sys.executable, "-m", "venv", venv], [venv / "bin/pip", "install", *STACK, "setuptools"]]
        seconds += sum(timed(command, folder, variables).seconds for command in commands)
    for left in set(Path("/dev/shm").glob("deepspeed_allreduce_buffer*")) - shared_memory:
        left.unlink()
    return seconds


def recipe(folder: Path) -> Iterator[Figure]:
    write_matrix(folder, {"one": STACK}, stages=list(STAGES))
    (folder / "tmp").mkdir()
    variables = {
        "ZEROMATRIX_CACHE": str(folder / "cache"),
        "UV_CACHE_DIR": str(folder / "cache/uv"),
        "TMPDIR": str(folder / "tmp"),
    }

    def both(keep_venv: bool) -> tuple[float, float]:
        return timed([*ZEROMATRIX, "run"], folder, variables).seconds, _plain_recipe(folder, keep_venv)

    yield against("two cells in CI, with empty caches", *both(keep_venv=False), 0.5)
    yield against("two cells in CI, with the caches kept", *both(keep_venv=False), 0.5)
    ours, theirs = map(statistics.median, zip(*(both(keep_venv=True) for _ in range(3)), strict=True))
    yield against("two warm cells, against the kept venv", ours, theirs, 0.5)


def workloads(folder: Path) -> Iterator[Figure]:
    """In the user's own cache."""
    shutil.copy(probe_folder() / "workloads/mlp.py", folder)
    four = {f"mlp{number}": {"module": "mlp.py"} for number in range(4)}
    for backend in ("eager", "inductor"):
        write_matrix(folder, {"one": STACK}, stages=[2], backend=backend, workloads=four)
        all_four, one = medians([[*ZEROMATRIX, "run"], [*ZEROMATRIX, "run", "--workload=mlp0"]], folder, rounds=3)
        yield against(f"four small workloads in a cell, against one ({backend})", all_four, one, 2)


def python_of(project: Project) -> Path:
    with environment_of(project, project.tasks(project.sessions[0])[0]) as environment:
        return environment.python


def disk(folder: Path) -> Iterator[Figure]:
    """Each stack runs a cell first, so that bytecode and build caches count."""
    sizes = []
    for releases in (TEN_RELEASES[-1:], TEN_RELEASES):
        write_matrix(
            folder, {f"ds{each}": [STACK[0], f"deepspeed=={each}"] for each in releases}, stages=[1], backend="eager"
        )
        timed([*ZEROMATRIX, "run", "--resume"], folder, {"ZEROMATRIX_CACHE": str(folder / "cache")})
        sizes.append(disk_use(folder / "cache") / 2**20)
    one, ten = sizes
    yield Figure(
        "disk for ten stacks on one torch",
        f"{ten:.0f} MB against {one:.0f} MB: {ten / one:.2f}x",
        "1.5x",
        ten < 1.5 * one,
    )
