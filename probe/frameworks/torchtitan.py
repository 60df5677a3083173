"""torchtitan, whose loader is not torch's, and whose batch is one row of tokens that can't be joined to another."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zeromatrix.protocol.changes import IN_TURN, RECORDED
from zeromatrix.protocol.jobs import ScriptJob

from ..base.patching import when_imported, wrap
from ..base.reporter import Reporter
from ..base.split import Split

if TYPE_CHECKING:
    from ..trace.recorder import Recorder


def vary(job: ScriptJob, split: Split, recorder: Recorder, reporter: Reporter) -> None:
    """One rank takes the recorded batches of all in turn, and accumulates over them."""
    folder = Path(job.batches, "torchtitan")

    def recording(generate: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        folder.mkdir(exist_ok=True)
        for number, batch in enumerate(generate(*args, **kwargs)):
            (folder / f"{number:06}-{reporter.rank:06}").write_bytes(pickle.dumps(batch))
            yield batch

    def replaying(generate: Any, trainer: Any, batches: Any) -> Iterator[Any]:
        recorded = (pickle.loads(file.read_bytes()) for file in sorted(folder.iterdir()))
        return generate(trainer, itertools.chain(recorded, batches))

    def keeping_the_batch(start: Any, trainer: Any, config: Any) -> None:
        training = config.training
        if getattr(training, "num_tokens_per_train_step", 0) < 0:
            ranks = len(list(folder.glob("000000-*")))
            training.num_tokens_per_train_step = training.num_tokens_per_microbatch_per_dp_rank * ranks
        start(trainer, config)

    def patch(module: Any) -> None:
        if IN_TURN in job.changes:
            wrap(module.Trainer, "__init__", keeping_the_batch)
            wrap(module.Trainer, "batch_generator", replaying)
        elif not job.changes.regrouping:
            wrap(module.Trainer, "batch_generator", recording)

    if RECORDED in job.changes:
        when_imported("torchtitan.trainer", patch)
