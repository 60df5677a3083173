"""The unit suite: runs a selection of DeepSpeed's tests, and goes on after one crashes or hangs."""

import glob
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from zeromatrix.base import interrupts
from zeromatrix.base.files import read_json
from zeromatrix.base.log import Log
from zeromatrix.base.secrets import without_credentials
from zeromatrix.base.text import one_line
from zeromatrix.kinds.suite import Suite, matches
from zeromatrix.matrix.requirements import is_address
from zeromatrix.matrix.schema import KnownFailure, Unit
from zeromatrix.model.records import Item, Result, Row
from zeromatrix.protocol.jobs import Job, UnitJob
from zeromatrix.tasks.sources import Contents
from zeromatrix.tasks.stack import Stack
from zeromatrix.tasks.task import ItemTable, Session

if TYPE_CHECKING:
    from zeromatrix.probing.rig import Rig

START_TIMEOUT = 600
# `test_zero.py`, alone or followed by `and`: such a term needs only the files of that name.
ONE_FILE = re.compile(r"\(*\s*(\w+\.py)\s*(\)*|and\s+(\([^()]*\)|(not\s+)?\w+)\s*\)*)")


class UnitTask(Suite):
    kind, noun = "unit", "test"
    item_table = ItemTable("tests.csv", {"test": "name", "status": "status", "error": "error", "seconds": "seconds"})

    @classmethod
    def sessions(cls, stack: Stack, default: bool) -> list[Session]:
        return [Session(stack, None, cls.kind, "DeepSpeed's unit tests.")] if stack.settings.unit else []

    @property
    def section(self) -> Unit:
        assert self.stack.settings.unit is not None
        return self.stack.settings.unit

    def facts(self, contents: Contents) -> dict[str, Any]:
        unit, source = self.section, self.section.source
        if source and is_address(source):
            source = without_credentials(source)
        elif source:
            source = contents.of_package((self.matrix.root / Path(source).expanduser()).resolve())
        return {
            "paths": unit.paths,
            "keywords": unit.keywords,
            "ref": unit.ref,
            "timeout": unit.timeout,
            "source": source,
        }

    def templates(self) -> list[str]:
        return [self.section.source or ""]

    def concerns(self, entry: KnownFailure, item: Item) -> bool:
        return any(
            matches(entry.test, name) for name in (item.name, item.name.removeprefix("unit/"), f"tests/{item.name}")
        )

    def prepare(self, versions: Mapping[str, str], log: Log, reuse: bool) -> Path:
        from zeromatrix.kinds.unit_source import checkout  # listing the sessions needs none of it

        return checkout(self, self.section, versions.get("deepspeed"), log, reuse)

    def run(self, rig: "Rig") -> Result:
        from zeromatrix.kinds.unit_source import version_note

        assert rig.prepared is not None
        # A copy of tests/ alone: beside a deepspeed/ folder they would import that, not the installed one.
        tests = rig.scratch / "source" / "tests"
        shutil.copytree(
            rig.prepared / "tests", tests, ignore=shutil.ignore_patterns("__pycache__"), ignore_dangling_symlinks=True
        )
        # In a process of its own: tests that fork can't follow a started device runtime.
        row = rig.row(rig.run(Job("imports_only", rig.device, self.ranks), "unit", START_TIMEOUT))
        if row.status != "passed":
            return Result(row)
        row = row.changed(remarks=version_note(rig.prepared, rig.environment.versions.get("deepspeed")))
        return _run_selection(rig, self.section, tests, row)


def _run_selection(rig: "Rig", unit: Unit, tests: Path, row: Row) -> Result:
    targets = {entry: _expand(tests, entry) for entry in unit.paths}
    paths = _narrowed(
        tests, [path for found in targets.values() for path in found] if targets else ["unit"], unit.keywords
    )
    items: dict[str, Item] = {}
    selection = {"tests": [], "idle_keywords": unit.keywords}
    while paths:
        job = UnitJob("unit", rig.device, rig.task.ranks, str(tests), paths, unit.keywords, done=list(items))
        ending = rig.run(job, "unit", START_TIMEOUT, item_timeout=unit.timeout)
        items |= {item.name: item for file in sorted(ending.folder.glob("case*.xml")) for item in _read_junit(file)}
        selection = read_json(ending.folder / "selection.json")
        current = ending.states[0].item
        if current and current not in items and not interrupts.requested():
            # It took pytest with it. DeepSpeed's own time limit does that through pytest.exit().
            status = "failed" if ending.orderly else ending.status
            said = re.findall(r"Exit: (.*?) ?!*$", ending.output, re.MULTILINE)
            error = f"it ended the pytest run: {said[-1] if said else ending.error}" if ending.orderly else ending.error
            items[current] = Item(workload="unit", name=current, status=status, error=one_line(error))
        elif ending.status != "passed" or not selection:
            said = re.findall(r"^(?:ERROR: |E  )(.*)", ending.output, re.MULTILINE)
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
    """Expands an entry of `paths` as a shell would, but to folders and Python files only."""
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
    from junitparser import JUnitXml, Skipped

    items = []
    for case in (case for suite in JUnitXml.fromfile(str(file)) for case in suite):
        outcome = next(iter(case.result), None)
        status: Literal["skipped", "failed"] = "skipped" if isinstance(outcome, Skipped) else "failed"
        items.append(
            Item(
                workload="unit",
                name=case.name,
                status="passed" if outcome is None else status,
                error=one_line(outcome.message or "") if outcome is not None else "",
                seconds=case.time,
            )
        )
    return items
