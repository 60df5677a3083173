"""The unit suite: runs a selection of DeepSpeed's tests, and goes on after one crashes or hangs."""

import glob
import re
import shutil
from pathlib import Path

from junitparser import JUnitXml, Skipped

from zeromatrix.base import interrupts
from zeromatrix.base.files import read_json
from zeromatrix.base.text import one_line
from zeromatrix.matrix.schema import Unit
from zeromatrix.model.records import Item, Result, Row
from zeromatrix.probing.cell import row_of
from zeromatrix.probing.rig import Rig
from zeromatrix.probing.supervise import supervise
from zeromatrix.probing.unit_source import version_note

START_TIMEOUT = 600
# `test_zero.py`, alone or followed by `and`: such a term needs only the files of that name.
ONE_FILE = re.compile(r"\(*\s*(\w+\.py)\s*(\)*|and\s+(\([^()]*\)|(not\s+)?\w+)\s*\)*)")


def run(rig: Rig, source: Path) -> Result:
    unit = rig.task.unit
    assert unit is not None
    # A copy of tests/ alone: beside a deepspeed/ folder they would import that, not the installed one.
    tests = rig.scratch / "source" / "tests"
    shutil.copytree(
        source / "tests", tests, ignore=shutil.ignore_patterns("__pycache__"), ignore_dangling_symlinks=True
    )
    with rig.environment.build_cache("unit") as cache:
        with rig.start({"task": "unit", "check_stack": True}, cache.folder) as job:
            row = row_of(rig, supervise(job, START_TIMEOUT, rig.progress))
        cache.finished()
    if row.status != "passed":
        return Result(row)
    row = row.changed(note=version_note(source, rig.environment.versions.get("deepspeed")))
    return _run_selection(rig, unit, tests, row)


def _run_selection(rig: Rig, unit: Unit, tests: Path, row: Row) -> Result:
    targets = {entry: _expand(tests, entry) for entry in unit.paths}
    paths = _narrowed(
        tests, [path for found in targets.values() for path in found] if targets else ["unit"], unit.keywords
    )
    items: dict[str, Item] = {}
    selection = {"tests": [], "idle_keywords": unit.keywords}
    while paths:
        settings = {"task": "unit", "check_stack": False, "tests": str(tests), "keywords": unit.keywords}
        with rig.environment.build_cache("unit") as cache:
            with rig.start({**settings, "paths": paths, "done": list(items)}, cache.folder) as job:
                ending = supervise(job, START_TIMEOUT, rig.progress, unit.timeout)
            if ending.orderly:
                cache.finished()
        items |= {item.name: item for file in sorted(job.folder.glob("case*.xml")) for item in _read_junit(file)}
        selection = read_json(job.folder / "selection.json")
        current = ending.states[0].get("test")
        if current and current not in items and not interrupts.requested():
            # It took pytest with it. DeepSpeed's own time limit does that through pytest.exit().
            status = "failed" if ending.orderly else ending.status
            said = re.findall(r"Exit: (.*?) ?!*$", job.processes[0].output.text(), re.MULTILINE)
            error = f"it ended the pytest run: {said[-1] if said else ending.error}" if ending.orderly else ending.error
            items[current] = Item(workload="unit", name=current, status=status, error=one_line(error))
        elif ending.status != "passed" or not selection:
            said = re.findall(r"^(?:ERROR: |E  )(.*)", job.processes[0].output.text(), re.MULTILINE)
            error = one_line(f"{ending.error}: {said[-1]}" if said and ending.orderly else ending.error)
            stopped = row.changed(
                status=ending.status if ending.error else "error", phase=ending.phase or "import", error=error
            )
            return Result(stopped, items=list(items.values()))
        else:
            break
    unmatched = [
        entry for entry, found in targets.items() if not any(_covers(path, name) for path in found for name in items)
    ]
    faults = [(name, "matches no test") for name in (*unmatched, *selection["idle_keywords"])]
    faults += [(name, "was selected, but has no outcome") for name in selection["tests"] if name not in items]
    if not items and not faults:
        faults = [("unit", "holds no test")]
    return Result(
        row,
        items=[*items.values(), *(Item(workload="unit", name=name, status="error", error=why) for name, why in faults)],
    )


def _expand(tests: Path, entry: str) -> list[str]:
    """As a shell would, but without what pytest would stop at."""
    pattern, separator, inner = entry.removeprefix("tests/").removeprefix("unit/").partition("::")
    found = [
        tests / "unit" / name for name in sorted(glob.glob(pattern or ".", root_dir=tests / "unit", recursive=True))
    ]
    usable = [path for path in found if path.is_dir() or path.suffix == ".py"]
    return [f"{path.relative_to(tests).as_posix()}{separator}{inner}" for path in usable]


def _narrowed(tests: Path, paths: list[str], keywords: list[str]) -> list[str]:
    """Collects only the files that can match: an unrelated one that fails to import would count as a failure."""
    terms = [ONE_FILE.fullmatch(term.strip()) for term in keywords]
    if not terms or not all(terms):
        return paths
    names = [term[1].lower() for term in terms if term]
    files = [
        file
        for path in paths
        for file in (
            [found.relative_to(tests).as_posix() for found in sorted((tests / path).rglob("test_*.py"))]
            if (tests / path).is_dir()
            else [path]
        )
    ]
    return [file for file in files if any(name in file.rpartition("/")[2].lower() for name in names)]


def _covers(path: str, test: str) -> bool:
    return test == path or test.startswith((f"{path}/", f"{path}::", f"{path}[")) or path.startswith(f"{test}::")


def _read_junit(file: Path) -> list[Item]:
    items = []
    for case in (case for suite in JUnitXml.fromfile(str(file)) for case in suite):
        outcome = next(iter(case.result), None)
        items.append(
            Item(
                workload="unit",
                name=case.name,
                status="passed" if outcome is None else "skipped" if isinstance(outcome, Skipped) else "failed",
                error=one_line(outcome.message or "") if outcome is not None else "",
                seconds=case.time,
            )
        )
    return items
