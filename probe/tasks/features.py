"""Runs the features suite, as far as these processes last."""

from __future__ import annotations

import gc
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from zeromatrix.protocol.jobs import FeaturesJob
from zeromatrix.protocol.trials import FEATURES_REPORT, CaseLine, FeaturesReport

from ..base.reporter import Reporter
from ..base.stops import blaming_the_stack
from ..engines.deepspeed.on_cpu import allow_fp16, remark_on_gathers
from ..features.cases import name_of, recipe_of
from ..features.covering import narrowed
from ..features.script import script_of
from ..features.search import Search
from ..stack.importing import IPEX, announce_builds, import_stack
from ..stack.placement import prove_group, start_distributed
from ..stack.report import DsReport

if TYPE_CHECKING:
    from ..features.search import Obstacle


def run(job: FeaturesJob, reporter: Reporter) -> None:
    announce_builds(reporter)
    import_stack(job, reporter)
    with blaming_the_stack():
        from ..features.answers import RightAnswers
        from ..features.runner import CaseRunner, OutOfStep, Ranks

    def announce(trial: str, compiles: bool) -> None:
        # Each change of `doing` is a line in the terminal, and there are hundreds of trials.
        doing = "trying the cases" if trial.startswith("stage=") else trial
        reporter.publish(phase="train", item=trial, doing=doing, compiles=compiles)

    # Several ranks keep the cores busy by themselves, and must all learn of plain torch's exception before they train.
    answers = RightAnswers(beside=job.ranks == 1 and job.accelerator.device_type == "cpu")
    # Before the ranks meet, so that all read the same journal.
    runner = CaseRunner(
        Ranks(reporter.folder, reporter.rank, job.ranks), Path(job.journal), job.backend, announce, answers
    )
    ds_report = None if runner.known or job.cases else DsReport(job, reporter)
    reporter.publish(phase="init", doing="starting the ranks")
    start_distributed()
    prove_group(job, reporter)
    allow_fp16(reporter.remark)
    remark_on_gathers(job.ranks, reporter.remark)
    gc.freeze()
    gc.enable()
    search = Search(narrowed(job.only, job.builds), runner.attempt)
    try:
        if job.cases:
            search.run_only(job.cases)
        else:
            search.run()
    except OutOfStep:
        return
    finally:
        answers.close()
        if ds_report:
            ds_report.wait()
    if reporter.rank == 0:
        report = _report(job, search, reporter.state.facts)
        (reporter.folder / FEATURES_REPORT).write_text(json.dumps(asdict(report)), encoding="utf-8")


def _report(job: FeaturesJob, search: Search, facts: dict[str, str]) -> FeaturesReport:
    extensions = [IPEX, *job.accelerator.imports] if "ipex" in facts else list(job.accelerator.imports)

    def script(obstacle: Obstacle) -> str:
        stack = f"DeepSpeed {facts['deepspeed']} and torch {facts['torch']}, {job.ranks} rank(s) on {facts['device']}"
        recipe = recipe_of(obstacle.smallest, job.ranks, job.backend)
        return script_of(recipe, obstacle.cause, f"Seen with {stack}: {obstacle.outcome.error}", extensions)

    scripts = {name_of(obstacle.smallest): script(obstacle) for obstacle in search.causes().values()}
    lines = [
        CaseLine(name, each.outcome.status, each.cause, each.outcome.figure, each.outcome.error, scripts.get(name, ""))
        for name, each in search.judged.items()
    ]
    return FeaturesReport(lines, *search.pairs())
