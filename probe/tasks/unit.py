"""Runs a selection of DeepSpeed's tests. Each outcome is on disk before the next test starts."""

from __future__ import annotations

import importlib
import json
import os
import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from zeromatrix.protocol.jobs import UnitJob

from ..base.reporter import Reporter
from ..base.stops import NotMeasured, blaming_the_stack

NOT_XML = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
PYTEST_RAN = (0, 1, 5)  # passed, failed, nothing selected


def run(job: UnitJob, reporter: Reporter) -> None:
    reporter.publish(doing="collecting the tests")
    os.chdir(job.tests)
    del os.environ["RANK"]  # the tests start ranks of their own
    if job.accelerator.device_type != "cpu":
        # Without it the tests count the machine's devices themselves, and on Gaudi take them all.
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(job.ranks))))
    arguments = ["--continue-on-collection-errors", "-p", "no:cacheprovider", "-p", "no:randomly", "--rootdir", "."]
    if job.keywords:
        arguments += ["-k", " or ".join(f"({term})" for term in job.keywords)]
    # Only the files: given one unknown test id, pytest would run nothing at all.
    arguments += dict.fromkeys(path.partition("::")[0] for path in job.paths)
    with blaming_the_stack():
        pytest = importlib.import_module("pytest")
    code = pytest.main(arguments, plugins=[_Plugin(job, reporter)])
    if code not in PYTEST_RAN:
        raise NotMeasured(f"pytest stopped with exit code {int(code)}")


class _Plugin:
    """pytest writes its own JUnit file only at the end, so a crash would lose every outcome."""

    def __init__(self, job: UnitJob, reporter: Reporter) -> None:
        self._job, self._reporter = job, reporter
        self._reports: list[Any] = []
        self._written = 0

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self._write(report.nodeid, [report])

    def pytest_collection_finish(self, session: Any) -> None:
        prefixes = tuple(f"{path}{end}" for path in self._job.paths for end in ("/", "::", "["))
        session.items[:] = [item for item in session.items if f"{item.nodeid}::".startswith(prefixes)]
        marks = importlib.import_module("_pytest.mark")
        matchers = [marks.KeywordMatcher.from_item(item) for item in session.items]
        terms = {term: marks.Expression.compile(term) for term in self._job.keywords}
        selection = {
            "tests": [item.nodeid for item in session.items],
            "idle_keywords": [term for term, parsed in terms.items() if not any(map(parsed.evaluate, matchers))],
        }
        (self._reporter.folder / "selection.json").write_text(json.dumps(selection), encoding="utf-8")
        self._reporter.publish(phase="train")
        done = set(self._job.done)
        session.items[:] = [item for item in session.items if item.nodeid not in done]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._reports = []
        self._reporter.publish(item=nodeid, doing=nodeid)

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._reports.append(report)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._write(nodeid, self._reports)

    def _write(self, name: str, reports: list[Any]) -> None:
        suite = ElementTree.Element("testsuite", name="unit")
        seconds = sum(getattr(report, "duration", 0.0) for report in reports)
        case = ElementTree.SubElement(suite, "testcase", name=NOT_XML.sub("?", name), time=f"{seconds:.3f}")
        for tag, outcome in (("failure", "failed"), ("skipped", "skipped")):
            report = next((report for report in reports if report.outcome == outcome), None)
            if report is not None:
                ElementTree.SubElement(case, tag, message=NOT_XML.sub("", _message(report)))
                break
        self._written += 1
        scratch = Path(self._reporter.folder, "case.tmp")
        ElementTree.ElementTree(suite).write(scratch, encoding="utf-8")
        scratch.replace(self._reporter.folder / f"case{self._written:06}.xml")


def _message(report: Any) -> str:
    if isinstance(report.longrepr, tuple):
        return str(report.longrepr[2])
    crash = getattr(report.longrepr, "reprcrash", None)
    lines = NOT_XML.sub("", crash.message if crash else str(report.longrepr)).strip().splitlines() or [""]
    return lines[0] if crash else re.sub(r"^E\s+", "", lines[-1])
