"""Benchmarks that run real cells."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from bench.timing import STACK, ZEROMATRIX, Figure, medians, timed, write_matrix
from zeromatrix.actions.clean import disk_use
from zeromatrix.base.files import probe_folder
from zeromatrix.base.log import Log
from zeromatrix.cells.project import Project
from zeromatrix.environment import cache
from zeromatrix.environment.recipe import find_site, make_recipe

STAGES = (2, 3)
IPEX_STACK = ["torch==2.8.0", "intel-extension-for-pytorch==2.8.0", "deepspeed==0.18.6"]
TEN_RELEASES = ("0.17.4", "0.17.5", "0.18.3", "0.18.4", "0.18.5", "0.18.6", "0.18.7", "0.19.4", "0.19.5", "0.20.3")


def _plain_recipe(folder: Path) -> float:
    """For each cell: a venv, `pip install`, and the launcher."""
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
        shutil.rmtree(venv, ignore_errors=True)
        commands: list[list[str | Path]] = [
            [sys.executable, "-m", "venv", venv],
            [venv / "bin/pip", "install", *STACK, "setuptools"],
            [venv / "bin/deepspeed", "--num_gpus=1", script, workload, str(stage), "inductor"],
        ]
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
    for caches in ("cold", "warm"):
        ours, theirs = timed([*ZEROMATRIX, "run"], folder, variables).seconds, _plain_recipe(folder)
        yield Figure(
            f"two cells, {caches}",
            f"{ours:.0f} s against {theirs:.0f} s: {ours / theirs:.2f}x",
            "0.5x",
            ours <= theirs / 2,
        )


def python_of(project: Project) -> Path:
    task = project.tasks(project.sessions[0])[0]
    recipe = make_recipe(task, find_site(task), project.contents(), Log(), reuse=True)
    with cache.provide(recipe, Log(), lambda _: None) as environment:
        return environment.python


def cell(folder: Path) -> Iterator[Figure]:
    """In the user's own cache, as it is about warm environments."""
    for name, pins in {"torch2.13": STACK, "ipex2.8": IPEX_STACK}.items():
        write_matrix(folder, {name: pins}, stages=list(STAGES), backend="eager")
        imports: list[str | Path] = [python_of(Project.load(folder / "matrix.yaml")), "-c", "import torch, deepspeed"]
        floor, *times = medians([imports, *([*ZEROMATRIX, "run", f"cpu-zero{stage}"] for stage in STAGES)], folder)
        for stage, seconds in zip(STAGES, times, strict=True):
            measured = f"{seconds:.1f} s against {floor:.1f} s: {seconds / floor:.1f}x"
            yield Figure(f"warm `cpu-zero{stage}({name})`, against the import", measured, "2x", seconds <= 2 * floor)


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
