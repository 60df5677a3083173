"""Finds the engine's setting that explains why two runs diverge, by running NEW with OLD's value."""

import json
import re
from dataclasses import replace
from typing import Any

from zeromatrix.actions.sides.subject import Measured, Subject
from zeromatrix.actions.upgrade.pairing import Pairing
from zeromatrix.actions.upgrade.trials import shows
from zeromatrix.pages.terminal import Terminal
from zeromatrix.verdict.facts import Finding
from zeromatrix.verdict.sameness import other_settings

MOST_TRIED = 4
CONFIG_KEY = re.compile(r"[\w.]+")
LIKELY = re.compile(r"grad|dtype|data_type|scale|batch")


def explained(finding: Finding, pairing: Pairing, new: Measured, terminal: Terminal) -> Finding:
    config = new.task.section.ds_config
    settings = other_settings(pairing.old.result, new.result)
    keys = sorted(filter(CONFIG_KEY.fullmatch, settings), key=lambda key: not LIKELY.search(key))
    for key in keys[:MOST_TRIED] if config else ():
        was, now = settings[key]
        terminal.say(f"Trying NEW with {key} at {was}", "bold")
        if (
            shows(pairing.pair(pairing.follow(_with_setting(new, key, was)), timed=False, places=False), finding)
            == "good"
        ):
            setting = f"{json.dumps(_set({}, key, json.loads(was)))[1:-1]} in {config}"
            cause = f"{key} went from {was} to {now}; with {setting}, NEW trains as OLD did"
            remedy = f"Or keep NEW, and set {setting}: with that it trained as OLD did."
            return replace(finding, text=f"{finding.text}. The cause: {cause}", remedy=remedy)
    return finding


def _with_setting(subject: Subject, key: str, value: str) -> Subject:
    task, matrix = subject.task, subject.project.matrix
    config = _set(matrix.ds_configs[task.name], key, json.loads(value))
    matrix = replace(matrix, ds_configs={**matrix.ds_configs, task.name: config})
    stack = task.stack.variant(f"{task.stack.name}+{key}-{value}")
    return Subject(replace(subject.project, matrix=matrix), replace(task.on(stack), matrix=matrix))


def _set(config: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    section, _, inner = key.partition(".")
    return {**config, section: _set(config.get(section) or {}, inner, value) if inner else value}
