"""Makes the runs of a parity row, all on that row's environment, cores and devices."""

from dataclasses import asdict, replace
from pathlib import Path
from tempfile import mkdtemp

from zeromatrix.base import interrupts
from zeromatrix.kinds.conditions import Handover
from zeromatrix.kinds.script import ScriptTask
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.model.records import Result
from zeromatrix.parity.runs import OWN, Run, Runs
from zeromatrix.parity.variants import Own, Setup
from zeromatrix.probing.rig import Rig
from zeromatrix.protocol.checks import CHECKS
from zeromatrix.protocol.trace import NO_DROPOUT, RESUMED, UNCOUPLED, is_short
from zeromatrix.protocol.variation import ACCUMULATION, AS_IT_IS, MICRO_BATCH

# A variant must pass these to be a witness.
WITNESS_CHECKS = frozenset({"gradients", "update", "replicas"})


class Runner:
    """The user's own run comes first. Every other is given its weights, wherever they differ."""

    def __init__(self, cell: TrainingTask, rig: Rig, restarts: bool) -> None:
        self._cell, self._rig, self._restarts = cell, rig, restarts
        self._weights = self._new_folder()
        self._checkpoints: dict[Run, Path] = {}

    def _new_folder(self) -> Path:
        return Path(mkdtemp(dir=self._rig.scratch))

    def train(self, run: Run) -> Result:
        rig, label = self._rig, _label(run)
        checks = WITNESS_CHECKS if {NO_DROPOUT, UNCOUPLED}.issuperset(run.ways) else frozenset()
        handover = Handover(leave_in=self._weights) if run == OWN else Handover(take_from=self._weights)
        task = replace(
            self._cell,
            variation=run.variation,
            ways=run.ways,
            handover=replace(handover, restart_in=self._checkpoint(run)),
            spared=self._cell.spared if run == OWN else frozenset(CHECKS) - checks,
        )
        rig.log.write(f"--- {label} ---")
        own = replace(
            rig,
            task=task,
            scratch=self._new_folder(),
            progress=lambda doing: rig.progress(f"{label}: {doing}"),
            report=rig.report if run == OWN else {},
        )
        result = task.run(own)
        interrupts.check(result.row.phase or "train")
        row = task.described(result.row).changed(kind=task.kind, ranks=task.world, nodes=task.nodes)
        return task.judged(result._replace(row=row))

    def _checkpoint(self, run: Run) -> Path | None:
        """Where a resumed run finds its checkpoint, or an unbroken one that may be resumed leaves it."""
        if RESUMED in run.ways:
            return self._checkpoints[run.unbroken]
        has_own_split = replace(run.variation, last_step=0, epoch_steps=0) == AS_IT_IS
        if self._restarts and has_own_split and not is_short(run.ways):
            self._checkpoints[run] = self._new_folder()
        return self._checkpoints.get(run)


def _label(run: Run) -> str:
    changed = [f"{name}={value}" for name, value in asdict(run.variation).items() if value != getattr(AS_IT_IS, name)]
    label = f"the run with {' '.join(changed)}" if changed else "your own run"
    return label + f" again ({', '.join(run.ways)})" * bool(run.ways)


def own_run(cell: TrainingTask, runs: Runs, may_restart: bool) -> Own | None:
    """None unless it has trained far enough to be compared."""
    result = runs.result(OWN)
    if not (result.trace and result.checks) or result.row.status == "error":
        return None
    placeholders = cell.split_placeholders if isinstance(cell, ScriptTask) else {}
    trace, engine = runs.trace(OWN), result.conditions_of("setting")
    optimizes = any(engine.get(name, "null") != "null" for name in ("optimizer_name", "scheduler_name"))
    setup = Setup(cell.kind == "script", placeholders, bool(cell.section.restart), may_restart, cell.timeout, optimizes)
    if trainer := trace.header.trainer:
        return Own(setup, result.row, trace, trainer.micro_batch, trainer.accumulation)
    # torch's engines know of neither.
    options = trace.header.split_options or [1, 1]
    micro_batch = placeholders.get("micro_batch") or int(float(engine.get(MICRO_BATCH, options[0])))
    accumulation = placeholders.get("accumulation") or int(float(engine.get(ACCUMULATION, options[1])))
    return Own(setup, result.row, trace, micro_batch, accumulation)
