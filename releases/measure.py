"""Runs the features suite over DeepSpeed's releases. What is stored is reused, so an interrupted run goes on."""

import os
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from packaging.version import Version

from probe.features.cases import VALUES
from releases.entries import blocked
from zeromatrix.actions.building import environment_of
from zeromatrix.base.errors import CouldNotTell
from zeromatrix.cells.project import Project
from zeromatrix.environment import indexes
from zeromatrix.environment.recipe import find_site
from zeromatrix.model.features import axes
from zeromatrix.model.records import Item, Result
from zeromatrix.pages.features import script_path
from zeromatrix.protocol.features import features_in
from zeromatrix.store.merge import merge

TORCH, OLDEST, RANKS = "2.8.0", Version("0.16.0"), 2
# Neither compiled cases nor C++ builds: each would take minutes on every release.
SEARCH: dict[str, Any] = {"ranks": RANKS, "builds": False, "only": {"compile": []}}


@dataclass(frozen=True)
class Sighting:
    """One case on one release."""

    release: str
    item: Item
    project: Project
    result: Result


def _project(folder: Path, suites: Mapping[str, Mapping[str, Any]]) -> Project:
    stacks = {
        f"ds{release}": {"install": [f"torch=={TORCH}", f"deepspeed=={release}"], "features": dict(features)}
        for release, features in suites.items()
    }
    document = {"python": ">=3.10,<3.14", "stages": [], "accelerators": {"cpu": {"stacks": stacks}}}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "matrix.yaml").write_text(yaml.safe_dump(document, sort_keys=False), encoding="utf-8")
    return Project.load(folder / "matrix.yaml")


def _run(folder: Path, suites: Mapping[str, Mapping[str, Any]]) -> list[Sighting]:
    project = _project(folder, suites)
    subprocess.run(
        [sys.executable, "-m", "zeromatrix", "run", "cpu-features", "--resume", "-j", "auto"], cwd=folder, check=False
    )
    results = {key.stack: result for key, result in merge(project).results.items() if key.column == "features"}
    sightings = []
    for release in suites:
        result = results[f"ds{release}"]
        if not result.items or any(item.status == "error" for item in result.items):
            raise CouldNotTell(f"DeepSpeed {release} was not measured: {result.row.error}")
        sightings += [Sighting(release, item, project, result) for item in result.items]
    return sightings


def released(work: Path) -> list[str]:
    project = _project(work / "search", {str(OLDEST): SEARCH})
    python = find_site(project.all_tasks()[0]).python.version
    versions = indexes.released_versions(project.matrix, "deepspeed", None, python)
    return [str(version) for version in sorted(versions) if version >= OLDEST and not version.is_prerelease]


def searched(work: Path, releases: Sequence[str]) -> set[str]:
    causes = {sighting.item.cause for sighting in _run(work / "search", dict.fromkeys(releases, SEARCH))}
    return set(filter(_is_quick, causes - {""}))


def _is_quick(cause: str) -> bool:
    return not any(VALUES[each].op or each[0] == "compile" for each in features_in(cause).items())


def swept(work: Path, releases: Sequence[str], cases: Collection[str]) -> list[Sighting]:
    """Where a whole stage fails on several ranks, its cases are tried on one, so that it hides no other fault."""
    every = [*(f"stage={stage}" for stage in axes()["stage"]), *sorted(cases)]
    found = _run(work / "sweep", {release: {"ranks": RANKS, "cases": every} for release in releases})
    again = {release: blocked(each.item for each in found if each.release == release) for release in releases}
    suites = {release: {"ranks": 1, "cases": sorted(names)} for release, names in again.items() if names}
    kept = [each for each in found if each.item.name not in again[each.release]]
    return [*kept, *(_run(work / "one-rank", suites) if suites else ())]


def confirm(sighting: Sighting) -> None:
    """Runs the cause's script in that release's environment, with nothing of zeromatrix."""
    project, key = sighting.project, sighting.result.row.key
    task = next(task for task in project.all_tasks() if task.key == key)
    script = project.results / script_path(key, sighting.item.cause)
    with environment_of(project, task) as environment:
        variables = {"PATH": os.environ["PATH"], "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
        done = subprocess.run([environment.python, script], env=variables, capture_output=True, text=True, timeout=600)
    said = next((line for line in done.stdout.splitlines() if line.startswith("WRONG: ")), None)
    if done.returncode != 1 or said is None:
        raise CouldNotTell(f"{script} doesn't confirm its cause:\n{done.stdout[-1000:]}{done.stderr[-1000:]}")
    print(f"{sighting.release}, {sighting.item.cause}: {said}", flush=True)
