"""Does NEW resume OLD's checkpoint to the state that OLD had?"""

from __future__ import annotations

import json
from pathlib import Path

from zeromatrix.protocol.checks import Outcome

from ..checkpoints.state import state_of
from ..checks import resume
from ..checks._subject import Training
from ..tensors.ranks import MIN, over_ranks


def _state_file(folder: str, training: Training) -> Path:
    """A run in another layout finds none, and so never tries a checkpoint that is not meant for it."""
    job = training.job
    layout = f"{job.stage}-{job.ranks}-{training.audit.engine.dtype}"
    return Path(folder, f"{training.checkpoint.folder.name}-{layout}-rank{training.reporter.rank}.json")


def leave(training: Training) -> Outcome:
    if reason := resume.why_not(training):
        return Outcome("skipped", detail=reason)
    assert training.audit.layout is not None
    state = state_of(training.audit.engine, training.audit.layout)
    training.checkpoint.save()
    _state_file(training.job.leave_in, training).write_text(json.dumps(state), encoding="utf-8")
    return Outcome("passed")


def take(training: Training) -> Outcome:
    file = _state_file(training.job.take_from, training)
    if not over_ranks(file.exists(), operation=MIN)[0]:
        return Outcome("skipped", detail="OLD left no checkpoint")
    if reason := resume.why_not(training):
        return Outcome("skipped", detail=reason)
    folder = file.with_name(training.checkpoint.folder.name)
    return resume.load(training, str(folder), json.loads(file.read_bytes()))
