"""Does a new engine that loads a checkpoint get the whole state that was saved?"""

from __future__ import annotations

import gc
from typing import Any

from zeromatrix.protocol.checks import Outcome
from zeromatrix.protocol.stages import shards_weights

from .. import device
from ..base.stops import blaming_the_stack, describe
from ..base.wording import some
from ..checkpoints.room import lack_of_room, ran_out_of_memory
from ..checkpoints.state import GATHERED, overwrite, state_of
from ..engines.layout import Layout
from ..stack.placement import node_count
from ..tensors import ranks
from ._subject import Skip, Training


def run(training: Training) -> Outcome:
    if reason := why_not(training):
        return Outcome("skipped", detail=reason)
    assert training.audit.layout is not None
    saved = state_of(training.audit.engine, training.audit.layout)
    outcome = load(training, training.checkpoint.save(), saved)
    training.checkpoint.remove()
    return outcome


def why_not(training: Training) -> str:
    audit = training.audit
    return (
        audit.unknown
        if audit.layout is None
        else audit.engine.checkpoints.why_not() or _lack_of_room(training, audit.layout)
    )


def load(training: Training, folder: str, saved: dict[str, Any]) -> Outcome:
    """Ends the measured engine, and holds a new one that has loaded `folder` to the state that was `saved`."""
    audit = training.audit
    assert audit.layout is not None
    with blaming_the_stack():
        audit.engine.destroy()
    overwrite(audit.engine.module, audit.layout)
    gc.collect()
    try:
        engine = audit.engine.checkpoints.new_engine()
    except Exception as error:  # the first one started, so this is about the used module, and no fault of the stack
        reason = ran_out_of_memory(describe(error))
        raise Skip(reason or f"a second engine can't be started on this model: {describe(error)}") from error
    with blaming_the_stack():
        found = engine.checkpoints.load(folder)
    loaded = state_of(engine, engine.layout())
    with blaming_the_stack():
        engine.destroy()
    ranks.barrier()

    # Another release may keep other weights gathered.
    compared = [name for name in saved if name in loaded or not name.startswith(GATHERED)]
    wrong = [name for name in compared if loaded.get(name) != saved[name]]
    if not wrong:
        return Outcome("passed", 0, 0)
    described = [
        name if isinstance(saved[name], str) else f"{name} ({loaded.get(name)} instead of {saved[name]})"
        for name in wrong
    ]
    lead = "a new engine that loads the checkpoint" if found else "a new engine that can't find the checkpoint"
    count = f"{len(wrong)} of the {len(saved)} saved values (weights, buffers, optimizer state and counters)"
    detail = f"{lead} of step {len(audit.trajectory)} doesn't restore {count}: {some(described)}"
    lost = [weight for weight in audit.layout.weights if f"the weight {weight.name}" in wrong]
    if reason := next(filter(None, map(audit.engine.checkpoints.why_unsaved, lost)), ""):
        detail += f"; {reason}"
    return Outcome("failed", len(wrong), 0, detail)


def _lack_of_room(training: Training, layout: Layout) -> str:
    """Every rank reads the file of the module's weights, and the new engine gets state of its own."""
    needs, count = training.checkpoint.sizes, training.job.ranks
    on_device = not device.is_cpu() and any(master.values.device.type != "cpu" for master in layout.masters)
    read = needs.optimizer + needs.module * (1 if shards_weights(training.job.stage) else count)
    return lack_of_room(
        training.reporter.folder,
        disk=0 if training.checkpoint.saved else needs.module + needs.optimizer,
        host=(read + (0 if on_device else needs.optimizer)) / node_count(),
    )
