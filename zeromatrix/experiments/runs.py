"""The one way to get a run: from memory, from the store, or by running it."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

from zeromatrix.base.files import digest
from zeromatrix.comparison.trace import trace_of
from zeromatrix.experiments.spec import Measured, RunSpec, Side, StoredSide
from zeromatrix.kinds.conditions import LAUNCHER_RANKS, LINEAGE, NO_HANDOVER, FollowedCommands, Handover, adapting_of
from zeromatrix.kinds.starting import Freedom
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.model.records import STAGE, Result, Row
from zeromatrix.protocol.adaptations import Adapting
from zeromatrix.protocol.changes import RECORDED, Changes
from zeromatrix.protocol.state import CACHE_NOTE
from zeromatrix.store.merge import Merged, read_runs, reusable
from zeromatrix.tasks.task import Launched

Packages = dict[str, str]


@dataclass(frozen=True)
class Order:
    """A run to make and store."""

    side: Side
    # The side's task, with the run's changes and handover.
    task: TrainingTask
    # At least so many runs will follow.
    runs_left: int


class _Known(NamedTuple):
    lineage: str
    result: Result
    packages: Packages


class Runs:
    """The runs of one command.

    Args:
        train: Makes a run. Without it, only stored runs are found.
        scratch: Where runs leave weights and checkpoints for later ones.
        resume: Whether stored runs of a `Side` count. A script may read any file, so by default they don't.
        hastens_products: Whether the adaptation `matmul` is for these runs.
    """

    def __init__(
        self,
        train: Callable[[Order], tuple[Result, Packages]] | None = None,
        scratch: Path | None = None,
        *,
        resume: bool = False,
        hastens_products: bool = False,
    ) -> None:
        self._hastens_products = hastens_products
        self._train, self._scratch, self._resume = train, scratch, resume
        self._known: dict[RunSpec, _Known] = {}
        self._handovers: dict[RunSpec, Handover] = {}
        self._commands: dict[Side, FollowedCommands] = {}
        self._stores: dict[Path, Merged] = {}
        # Axes may ask for the same run at once.
        self._making: defaultdict[RunSpec, threading.Lock] = defaultdict(threading.Lock)
        self._lock = threading.Lock()
        # How each workload was started in a run that then met another engine than its stage's.
        self._starts: dict[tuple[str, str], Adapting] = {}
        # The rows that `resume` has taken from the store.
        self.reused: dict[RunSpec, Row] = {}
        # Set by the command, for the progress lines.
        self.left = 0

    @property
    def results(self) -> list[Result]:
        return [known.result for known in list(self._known.values())]

    def get(self, *specs: RunSpec) -> list[Result]:
        """A run that is neither stored nor can be made here has a row that is skipped."""
        while missing := [spec for spec in dict.fromkeys(specs) if not self._find(spec)]:
            for spec in missing:
                self._run_givers(spec)
            by_side = defaultdict(list)
            for spec in missing:
                if not self._find(spec):  # it may have been another's giver
                    by_side[spec.side].append(spec)
            # Those of one side go in turn, as they share the process that has imported its stack.
            with ThreadPoolExecutor() as pool:
                list(pool.map(self._run_in_turn, by_side.values()))
        return [self._known[spec].result for spec in specs]

    def measured(self, spec: RunSpec) -> Measured:
        assert isinstance(spec.side, Side)
        (result,) = self.get(spec)
        return Measured(spec.side.project, spec.side.task, result, self._known[spec].packages)

    def stored_packages(self, spec: RunSpec) -> Packages:
        """Empty unless the run needn't be made."""
        return self._known[spec].packages if self._find(spec) else {}

    def _lineage(self, spec: RunSpec) -> str:
        """Stands for the runs that this one follows. It is equal only if those trained exactly alike."""
        giver = spec.resumes or spec.replays or spec.start
        if not (giver or spec.origin):
            saving = "may save" if spec.may_shorten_epochs else "saves"
            return saving if spec.saves else ""
        origin = _fingerprint(*self.get(spec.origin)) if spec.origin else None
        if giver is None or giver == spec.origin:
            return digest([origin, False])
        return digest([origin, [_fingerprint(*self.get(giver)), self._known[giver].packages]])

    def _find(self, spec: RunSpec) -> bool:
        lineage = self._lineage(spec)
        if spec in self._known and self._known[spec].lineage == lineage:
            return True
        if isinstance(spec.side, StoredSide):
            store, stored = spec.side.store, _stored_with(spec.side, spec.changes)
        elif self._resume:
            folder = spec.side.project.results
            store = self._stores[folder] = self._stores.get(folder) or read_runs(folder)
            task = self._task(spec, spec.side)
            stored = [result for result in reusable(store, spec.side.project, task) if _stands_in(result, task)]
        else:
            return False
        for result in stored:
            follows = result.conditions_of("handover").get(LINEAGE, "") == lineage
            if follows or result.row.phase == "install" or (isinstance(spec.side, StoredSide) and not spec.changes):
                self._known[spec] = _Known(lineage, result, store.environment(result.row).get("packages", {}))
                self.reused[spec] = result.row
                return True
        return False

    def _run_givers(self, spec: RunSpec) -> None:
        """One that came from the store has left nothing to hand over, and is run again."""
        for giver in filter(None, (spec.start, spec.resumes, spec.replays)):
            if self.get(giver)[0].steps and giver not in self._handovers:
                self._run_givers(giver)
                with self._turn_at(giver):
                    if giver not in self._handovers:
                        self._run(giver)

    def _run_in_turn(self, specs: Sequence[RunSpec]) -> None:
        for spec in specs:
            with self._turn_at(spec):
                if not self._find(spec):
                    self._run(spec)

    def _turn_at(self, spec: RunSpec) -> threading.Lock:
        with self._lock:
            return self._making[spec]

    def _run(self, spec: RunSpec) -> None:
        if isinstance(spec.side, Side):
            self._known[spec] = self._trained(spec, spec.side)
            return
        side = spec.side.runnable() if self._train else None
        known = self._trained(spec, side) if side else None
        if known is None or known.packages != self._known[RunSpec(spec.side)].packages:
            lack = "it is not stored, and can't be run here with the same packages"
            known = _Known(self._lineage(spec), Result(Row.of(spec.side.result.row.key, "skipped", error=lack)), {})
        self._known[spec] = known

    def _trained(self, spec: RunSpec, side: Side) -> _Known:
        assert self._train is not None
        self.reused.pop(spec, None)
        handover = self._handover(spec, side)
        task = replace(self._task(spec, side), handover=handover)
        known = _Known(handover.lineage, *self._train(Order(side, task, self.left)))
        self._handovers[spec] = handover  # only now has it left anything
        if STAGE in known.result.conditions_of("setting") and not (spec.origin or known.result.steps):
            self._starts[task.stack.name, task.name] = replace(adapting_of(known.result), alone=False)
        return known

    def _task(self, spec: RunSpec, side: Side) -> TrainingTask:
        task = side.task
        if spec.origin is None:
            return self._started_like(spec.start, side) if spec.start else self._first(task)
        origin = self._known[spec.origin]
        task = replace(task, adapting=adapting_of(origin.result), freedom=Freedom())
        if task.stack.trial in ("with", "bisect") and not task.stack.held:
            task = task.holding(origin.packages)
        if asked := origin.result.conditions_of("handover").get(LAUNCHER_RANKS):
            row = origin.result.row
            task = replace(task, launched=Launched(int(asked), (row.ranks or 1) // (row.nodes or 1)))
        task = task.on(task.stack.variant(_stack_name(task.stack.name, spec.changes)))
        return replace(task, changes=spec.changes, spared=task.spared | spec.spared)

    def _first(self, task: TrainingTask) -> TrainingTask:
        as_it_is = Adapting(matmul=self._hastens_products and task.adapts)
        return replace(task, adapting=self._starts.get((task.stack.name, task.name), as_it_is))

    def _started_like(self, old_run: RunSpec, side: Side) -> TrainingTask:
        """NEW is adapted as OLD was. Where only its packages differ, a call of CUDA that OLD didn't make is a fault."""
        old, task = old_run.side, side.task
        result = self._known[old_run].result
        if not (isinstance(old, Side) and result.steps):
            return self._first(task)
        adapting = adapting_of(result)
        has_its_command = task.section.script == old.task.section.script
        is_its_script = has_its_command and side.project.root == old.project.root
        is_elsewhere = task.stack.accelerator != old.task.stack.accelerator
        adapting = replace(adapting, alone=adapting.alone and has_its_command)
        if not is_its_script:  # its lines are others
            adapting = replace(adapting, trials=())
        if is_elsewhere:
            adapting = replace(adapting, device=False, kernels=())
        freedom = Freedom(
            alone=not has_its_command, device=is_elsewhere or not is_its_script, kernels=True, trials=True
        )
        return replace(task, adapting=adapting, freedom=freedom)

    def _handover(self, spec: RunSpec, side: Side) -> Handover:
        if side not in self._commands:
            self._commands[side] = FollowedCommands(self._new_folder())
        gives = isinstance(spec.side, Side) and not (spec.start or spec.resumes)
        has_start = spec.start and self._known[spec.start].result.steps
        restart_in = self._new_folder() if spec.saves else None
        if spec.resumes and spec.resumes in self._handovers:
            restart_in = self._handovers[spec.resumes].restart_in
        return Handover(
            leave_in=self._new_folder() if gives else None,
            take_from=self._handovers[spec.start].leave_in if spec.start and has_start else None,
            restart_in=restart_in,
            may_shorten_epochs=spec.may_shorten_epochs,
            lineage=self._lineage(spec),
            commands=self._commands[side],
            copies=self._copies,
            batches=self._batches(spec),
            generated=self._handovers.get(spec.origin, NO_HANDOVER).generated if spec.origin else self._new_folder(),
            generated_by_old=self._handovers[spec.start].generated if spec.start and has_start else None,
        )

    def _batches(self, spec: RunSpec) -> Path | None:
        if spec.replays:
            return self._handovers[spec.replays].batches
        return self._new_folder() if RECORDED in spec.changes else None

    @cached_property
    def _copies(self) -> Path:
        return self._new_folder()

    def _new_folder(self) -> Path:
        return Path(mkdtemp(dir=self._scratch))


def _stands_in(stored: Result, task: TrainingTask) -> bool:
    is_damaged = stored.trace and not trace_of(stored)
    lacks_a_check = any(check.cause == "added later" for check in stored.checks)
    return not (is_damaged or lacks_a_check) and (task.trusts_caches or CACHE_NOTE not in stored.conditions_of("note"))


def _fingerprint(result: Result) -> str:
    return digest([result.row.definition, result.row.status, result.trace and result.trace.sha256])


def _stack_name(stack: str, changes: Changes) -> str:
    settings = [f"{name.replace('_', '-')}-{value}" for name, value in changes.settings.items()]
    return "+".join([stack, *settings, *changes.switches])


def _stored_with(side: StoredSide, changes: Changes) -> list[Result]:
    if not changes:
        return [side.result]
    key = side.result.row.key
    stored = side.store.stored_results(key._replace(stack=_stack_name(key.stack, changes)))
    return [result for result in stored if result.row.status != "error" and result.trace]
