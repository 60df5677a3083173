"""The features suite. The probe chooses and shrinks the cases; this starts it again after a crash or a hang."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zeromatrix.base import interrupts
from zeromatrix.base.files import read_json
from zeromatrix.base.secrets import mask
from zeromatrix.base.text import counted, one_line
from zeromatrix.kinds.suite import NOW_PASSES, Suite
from zeromatrix.matrix.schema import Features, KnownFailure
from zeromatrix.model.features import holds
from zeromatrix.model.records import Item, Result, Row
from zeromatrix.protocol.jobs import NO_BACKEND, FeaturesJob
from zeromatrix.protocol.trials import CRASH, FEATURES_REPORT, HANG, Trial
from zeromatrix.tasks.sources import Contents
from zeromatrix.tasks.stack import Stack
from zeromatrix.tasks.task import ItemTable, Session, noted

if TYPE_CHECKING:
    from zeromatrix.probing.rig import Rig
    from zeromatrix.probing.supervise import Ending

# Raise it when the cases or their judging change, so that older rows go out of date.
VERSION = 1
# For the start, and for a case that builds or compiles.
COMPILER_TIMEOUT = 1800


class FeaturesTask(Suite):
    kind, noun = "features", "case"
    spans_nodes = True
    item_table = ItemTable(
        "features.csv", {"case": "name", "status": "status", "cause": "cause", "figure": "figure", "error": "error"}
    )

    @classmethod
    def sessions(cls, stack: Stack, default: bool) -> list[Session]:
        features = stack.settings.features
        description = "DeepSpeed's features in pairs, against plain torch."
        return [Session(stack, None, cls.kind, description)] if features and features.enabled else []

    @property
    def section(self) -> Features:
        assert self.stack.settings.features is not None
        return self.stack.settings.features

    @property
    def backend(self) -> str:
        named, accelerator = self.settings.backend, self.stack.accelerator
        # On CPU, Inductor would run the C++ compiler for every case.
        default = "aot_eager" if accelerator.device_type == "cpu" else accelerator.compile_backend
        return named if named and named != NO_BACKEND else default

    def facts(self, contents: Contents) -> dict[str, Any]:
        chosen = self.section.model_dump(exclude={"enabled", "ranks", "nodes", "backend"}, exclude_defaults=True)
        return {"version": VERSION, "backend": self.backend, **chosen}

    def run(self, rig: "Rig") -> Result:
        features, journal = self.section, rig.scratch / "trials.jsonl"
        job = FeaturesJob(
            "features",
            rig.device,
            self.world,
            self.backend,
            features.only,
            features.builds,
            features.cases,
            str(journal),
        )
        while True:
            before = _trials(journal)
            ending = rig.run(job, "features", COMPILER_TIMEOUT, distributed=True, item_timeout=features.timeout)
            row = rig.row(ending)
            if report := read_json(ending.folder / FEATURES_REPORT):
                return self._result(row, report)
            ended_itself = ending.orderly and ending.status != "passed"
            if ended_itself or interrupts.requested():
                return Result(row)
            _record_lost(journal, ending)
            if _trials(journal) == before:
                return Result(row if row.error else row.changed(status="error", error="the suite made no progress"))

    def _result(self, row: Row, report: dict[str, Any]) -> Result:
        items = [
            Item(workload=self.name, **{**line, "error": one_line(line["error"]), "script": _masked(line["script"])})
            for line in report["cases"]
        ]
        remarks = []
        if self.section.only or self.section.cases or not self.section.builds:
            remarks.append("matrix.yaml leaves out a part of the suite")
        if report["unproven"]:
            remarks.append(f"faults leave {report['unproven']} of {counted(report['pairs'], 'pair')} unproven")
        return Result(row.changed(remarks="; ".join(remarks)), items=items)

    def judged(self, result: Result) -> Result:
        listed = [entry for entry in self.known_failures if entry.cause]
        items = [
            item.changed(status="xfailed" if any(_expects(entry, item) for entry in listed) else "failed")
            if item.status in ("failed", "xfailed")
            else item
            for item in result.items
        ]
        row = self._from_items(result.row, items) if items and not result.row.phase else result.row
        for status in ("failed", "xfailed"):
            causes = causes_of([item for item in items if item.status == status])
            if causes and row.status in ("passed", status) and not row.phase:
                cause, (first, *_) = next(iter(causes.items()))
                more = f" (and {counted(len(causes) - 1, 'more cause')})" if len(causes) > 1 else ""
                row = row.changed(status=status, error=one_line(f"{cause}: {first.error}") + more)
        seen = {item.cause for item in items}
        passed = [item.name for item in items if item.status == "passed"]
        fixed = [
            cause
            for entry in listed
            for cause in entry.cause or []
            if cause not in seen and any(holds(name, cause) for name in passed)
        ]
        return noted(result._replace(row=row, items=items), [f"{cause} {NOW_PASSES}" for cause in fixed])

    @classmethod
    def summary(cls, result: Result) -> str:
        causes = causes_of(result.items)
        return (f"{counted(len(causes), 'cause')}: " if causes else "") + super().summary(result)


def causes_of(items: Sequence[Item]) -> dict[str, list[Item]]:
    """The cases of each cause, the smallest first: that is the one with the script."""
    causes: dict[str, list[Item]] = {}
    for item in sorted(items, key=lambda item: (item.cause, not item.script, len(item.name))):
        if item.cause:
            causes.setdefault(item.cause, []).append(item)
    return causes


def _masked(script: str) -> str:
    """Masks the secrets in a script's comments, which alone hold text from the stack."""
    return re.sub(r"(?m)^#.*", lambda comment: mask(comment[0]), script)


def _expects(entry: KnownFailure, item: Item) -> bool:
    return item.cause in (entry.cause or []) and entry.expects(item.error)


def _trials(journal: Path) -> set[str]:
    lines = journal.read_text("utf-8").splitlines() if journal.exists() else []
    return {json.loads(line)["name"] for line in lines}


def _record_lost(journal: Path, ending: "Ending") -> None:
    """Tells the next job how the trial ended that took this one with it."""
    ahead = max(ending.states, key=lambda state: state.beat)
    running = ahead.item
    if running and ending.status != "passed" and running not in _trials(journal):
        hung = ending.cause == "time"
        lost = Trial(ending.status, HANG if hung else CRASH, ending.error.replace(f" ({ahead.doing})", ""))
        with journal.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"name": running, **asdict(lost)}) + "\n")
