"""Finds the engine's setting that explains why two runs diverge, by running NEW with OLD's value."""

import json
import re
from dataclasses import replace
from typing import Any

from zeromatrix.experiments.sameness import other_settings
from zeromatrix.experiments.shows import shows
from zeromatrix.experiments.spec import Measured, Side
from zeromatrix.experiments.upgrade import Upgrade
from zeromatrix.pages.terminal import Terminal
from zeromatrix.verdict.facts import DIFFERS, Finding
from zeromatrix.verdict.verdict import Verdict

MOST_TRIED = 4
CONFIG_KEY = re.compile(r"[\w.]+")
LIKELY = re.compile(r"grad|dtype|data_type|scale|batch")


def explained(verdict: Verdict, upgrade: Upgrade, terminal: Terminal) -> Verdict:
    """A side that fails a check needs no setting to explain it."""
    new = upgrade.measured(upgrade.new_side)
    if new.result.row.status == "failed":
        return verdict
    findings = [
        _with_remedy(finding, upgrade, new, terminal) if finding.symptom[:1] == (DIFFERS,) else finding
        for finding in verdict.findings
    ]
    return replace(verdict, findings=findings)


def _with_remedy(finding: Finding, upgrade: Upgrade, new: Measured, terminal: Terminal) -> Finding:
    config = new.task.section.ds_config
    settings = other_settings(upgrade.old.result, new.result)
    keys = sorted(filter(CONFIG_KEY.fullmatch, settings), key=lambda key: not LIKELY.search(key))
    for key in keys[:MOST_TRIED] if config else ():
        was, now = settings[key]
        terminal.say(f"Trying NEW with {key} at {was}", "bold")
        if (
            shows(upgrade.verdict(_with_setting(new, key, was), explains=False, sought=finding), finding).judgement
            == "good"
        ):
            setting = f"{json.dumps(_set({}, key, json.loads(was)))[1:-1]} in {config}"
            cause = f"{key} went from {was} to {now}; with {setting}, NEW trains as OLD did"
            remedy = f"Or keep NEW, and set {setting}: with that it trained as OLD did."
            return replace(finding, text=f"{finding.text}. The cause: {cause}", remedy=remedy)
    return finding


def _with_setting(subject: Side, key: str, value: str) -> Side:
    task, matrix = subject.task, subject.project.matrix
    config = _set(matrix.ds_configs[task.name], key, json.loads(value))
    matrix = replace(matrix, ds_configs={**matrix.ds_configs, task.name: config})
    stack = task.stack.variant(f"{task.stack.name}+{key}-{value}")
    return Side(replace(subject.project, matrix=matrix), replace(task.on(stack), matrix=matrix))


def _set(config: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    section, _, inner = key.partition(".")
    return {**config, section: _set(config.get(section) or {}, inner, value) if inner else value}
