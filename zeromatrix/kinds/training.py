"""What the workloads share: each trains in a cell, and its row's status follows from its checks."""

import glob
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zeromatrix.base.text import counted
from zeromatrix.kinds import checks, conditions, figures
from zeromatrix.kinds.runnable import RunnableTask
from zeromatrix.kinds.starting import OF_A_FIRST_RUN, Freedom
from zeromatrix.matrix import schema
from zeromatrix.matrix.load import Matrix
from zeromatrix.matrix.packages import options_of
from zeromatrix.model.accelerators import ACCELERATORS
from zeromatrix.model.records import Input, Result, Row
from zeromatrix.protocol.adaptations import AS_IS, Adapting
from zeromatrix.protocol.changes import NO_CHANGES, ON_CPU, RESUMED, UNCOMPILED, Changes
from zeromatrix.protocol.checks import ENDING, checks_for
from zeromatrix.protocol.jobs import NO_BACKEND, Device, TrainingJob
from zeromatrix.protocol.launching import Followed
from zeromatrix.protocol.measurements import SETTLED_STEPS
from zeromatrix.protocol.restart import restart_steps
from zeromatrix.protocol.stages import Stage, label
from zeromatrix.tasks.sources import Contents
from zeromatrix.tasks.stack import Stack
from zeromatrix.tasks.task import LauncherFound, PresentInput, Session, noted

if TYPE_CHECKING:
    from zeromatrix.probing.rig import Rig

DEFAULT_STEPS, DEFAULT_TIMEOUT = 8, 1800


@dataclass(frozen=True)
class TrainingTask(RunnableTask):
    charted = "breaks"
    spans_nodes = True

    handover: conditions.Handover = conditions.NO_HANDOVER
    # The checks that it does without, though matrix.yaml has them on.
    spared: frozenset[str] = frozenset()
    changes: Changes = NO_CHANGES
    # Its stage is only a guess at the script's own, and must not be forced on it.
    keeps_stage: bool = False
    # It takes the tokens that the user's real runs have cached, as it is compared only with runs of the same packages.
    trusts_caches: bool = False
    shows_sample: bool = False
    adapting: Adapting = AS_IS
    # What it may change about `adapting`, as far as its settings and its device allow.
    freedom: Freedom = OF_A_FIRST_RUN

    @classmethod
    def sessions(cls, stack: Stack, default: bool) -> list[Session]:
        return [
            Session(
                stack, stage, "", f"Each workload at the stage {label(stage)}.", default and is_usual, in_ci=is_usual
            )
            for stages, is_usual in ((stack.stages, True), (stack.extra_stages, False))
            for stage in stages
        ]

    @classmethod
    def tasks(cls, matrix: Matrix, session: Session, workloads: Sequence[str]) -> Sequence["TrainingTask"]:
        if session.suite:
            return []
        of_kind = {name: matrix.workloads[name] for name in workloads if matrix.workloads[name].kind == cls.kind}
        return [
            cls(matrix, session, name)
            for name, workload in of_kind.items()
            if workload.stages is None or session.stage in workload.stages
        ]

    @property
    def section(self) -> schema.Workload:
        return self.matrix.workloads[self.name]

    @property
    def optional(self) -> bool:
        return not self.section.default or self.session.stage in self.stack.extra_stages

    @property
    def stage(self) -> Stage:
        assert self.session.stage is not None
        return self.session.stage if self.changes.stage is None else self.changes.stage

    @property
    def ranks(self) -> int:
        return min(self.own_ranks, self.changes.ranks or self.own_ranks)

    @property
    def nodes(self) -> int:
        return self.changes.ranks // self.ranks or super().nodes

    @property
    def own_world(self) -> int:
        """As `world`, but before any change."""
        return self.own_ranks * super().nodes

    @property
    def device(self) -> Device:
        usual = super().device
        on_cpu = replace(ACCELERATORS["cpu"].for_probe(), imports=usual.imports, hidden=usual.device_type)
        return on_cpu if ON_CPU in self.changes else usual

    @property
    def measured_steps(self) -> int:
        return self.settings.steps or DEFAULT_STEPS

    @property
    def _fitted_steps(self) -> int:
        return self.settings.steps or self.adapting.most_steps or DEFAULT_STEPS

    @property
    def _steps_to_run(self) -> int:
        if self.changes.is_short:
            return 1
        return restart_steps(self._fitted_steps) if RESUMED in self.changes else self._fitted_steps

    @property
    def adapts(self) -> bool:
        return self.settings.adapt is not False

    @property
    def timeout(self) -> float:
        return self.settings.timeout or DEFAULT_TIMEOUT

    @cached_property
    def checks(self) -> dict[str, bool]:
        """Each check that applies, and whether it is on."""
        applying = checks_for(self.kind, self.stage)
        return {name: self.settings.checks.get(name, True) and name not in self.spared for name in applying}

    @property
    def can_restart(self) -> bool:
        return self.kind == "script" and self.checks["resume"]

    @property
    def why_no_ending(self) -> str:
        """Empty if a further run may let the script go on to its own end."""
        is_wanted = self.settings.checks.get(ENDING)
        if is_wanted is False:
            return "the `ending` check is turned off"
        if is_wanted is None and self.section.writes:
            advice = "to let it finish all the same, set `checks: {ending: true}` in matrix.yaml"
            return f"its ending could put a model of a few steps where `writes` lets it really write; {advice}"
        return ""

    def files(self, contents: Contents) -> set[Path]:
        return self.code(contents) | {path for paths in self._listed_files.values() for path in paths}

    @cached_property
    def _listed_files(self) -> dict[str, list[Path]]:
        root = self.matrix.root
        return {
            pattern: [root / name for name in glob.glob(pattern, root_dir=root, recursive=True)]
            for pattern in self.section.files
        }

    def inputs(self, contents: Contents) -> list[PresentInput]:
        """What git ignores in a listed folder can't be in the definition: a merge job's checkout lacks it."""
        present = []
        for pattern, paths in self._listed_files.items():
            if digest := contents.of_ignored([path for path in paths if path.is_dir()]):
                present.append(
                    PresentInput(Input(workload=self.name, kind="ignored files", name=pattern, digest=digest))
                )
        return present

    def check_facts(self) -> dict[str, Any]:
        off = sorted(name for name, on in self.checks.items() if not on and name != "numerics")
        facts = {"checks_off": off, "changes": self.changes and asdict(self.changes), "keeps_stage": self.keeps_stage}
        chosen = {name: value for name in ("adapt", "small") if (value := getattr(self.settings, name)) is not None}
        return {name: value for name, value in facts.items() if value} | chosen

    def job_fields(self, rig: "Rig") -> dict[str, Any]:
        """What every TrainingJob has, but for its backend."""
        handover = self.handover
        leaves_checkpoint_in = None if RESUMED in self.changes else self.handover.restart_in
        return {
            "task": self.kind,
            "accelerator": rig.device,
            "ranks": self.world,
            "root": str(self.matrix.root),
            "stage": self.stage,
            "steps": self._steps_to_run,
            "checks": [name for name, on in self.checks.items() if on],
            "leave_in": str(self.handover.leave_in or ""),
            "take_from": str(self.handover.take_from or ""),
            "sandbox": rig.sandbox(
                self.section.writes,
                [handover.leave_in, leaves_checkpoint_in, handover.copies, handover.batches, handover.generated],
                self.trusts_caches,
            ),
            "changes": self.changes,
            "restart_in": str(self.handover.restart_in or ""),
            "shows_sample": self.shows_sample and not self.changes,
            "adapting": self.adapting,
        }

    @abstractmethod
    def job(self, rig: "Rig") -> TrainingJob:
        """The job for the probe. A subclass may write what the job needs into the rig's scratch folder."""

    def train(self, rig: "Rig", job: TrainingJob) -> Result:
        from zeromatrix.kinds import traces  # NumPy is slow to import, and listing the sessions needs none of it

        job = replace(job, backend=NO_BACKEND) if UNCOMPILED in self.changes.applied else job
        ending = rig.run(job, "cell", self.timeout, distributed=True)
        if (followed := Followed.read(ending.folder)) and not self.launched:  # a script has started a launcher
            raise LauncherFound(followed.found.ranks if followed.found else 0)
        row = rig.row(ending).changed(ranks=self.world, steps=self._fitted_steps)
        if row.status != "passed" and not row.cause and not all(state.has_stepped for state in ending.states):
            row = row.changed(cause="not started")
        if row.status == "failed" and row.cause == "memory" and self.launched and self.launched.asked > self.world:
            cut = f"it ran on {counted(self.world, 'rank')} instead of {self.launched.asked}, where each holds more"
            row = row.changed(status="error", error=f"{cut}: {row.error}")
        result = figures.read(row, ending.states)._replace(
            inputs=rig.imported(ending),
            conditions=conditions.read(
                self.name,
                ending.states,
                self.handover,
                launcher_ranks=self.launched.asked if self.launched else 0,
                adapting=self.adapting,
            ),
            trace=traces.read(ending.folder, ending.states),
            sample=ending.states[0].sample,
            obstacles=max(
                (state.obstacles for state in ending.states), key=lambda met: (met.trial, met.kernel, met.mentions_cuda)
            ),
        )
        if result.row.optimizer_steps is None or result.row.phase == "import":
            return result
        return result._replace(checks=checks.read(self.name, job.checks, ending))

    def described(self, row: Row) -> Row:
        return row.changed(steps=row.steps or self.measured_steps)

    def judged(self, result: Result) -> Result:
        listed = [
            entry
            for entry in self.known_failures
            if entry.is_for_rows
            and entry.workload in (None, self.name)
            and (entry.stage is None or self.stage in entry.stage)
        ]
        judged, notes = checks.judged(result._replace(checks=checks.completed(result, self.checks)), listed)
        notes = [*notes, *(f"adapted: {one.detail}" for one in conditions.adaptations_of(result).values())]
        notes += options_of(self.install_steps).remarks
        if result.row.discarded:
            notes = [*notes, f"discarded: {result.row.discarded}"]
        idle = [pattern for pattern, paths in self._listed_files.items() if not paths]
        return noted(judged, [*(f"`files` has {pattern}, which matches nothing" for pattern in idle), *notes])

    @classmethod
    def as_stored(cls, result: Result) -> Result:
        applying = dict.fromkeys(checks_for(cls.kind, result.row.key.cell.stage), True)
        return checks.unless_unjudged(result._replace(checks=checks.completed(result, applying)))

    @classmethod
    def baseline_needs(cls, row: Row) -> Sequence[str]:
        compiled = ["breaks", *(["settled"] if (row.steps or 0) > SETTLED_STEPS else [])]
        return ["ranks", "backend", "dtype", "steps", *(compiled if row.backend != NO_BACKEND else [])]

    @classmethod
    def summary(cls, result: Result) -> str:
        row = result.row
        if row.breaks is None:
            return ""
        breaks = counted(row.breaks, "break")
        if row.compiled is False:
            return f"nothing was compiled{f', {breaks}' if row.breaks else ''}"
        return breaks + (", never settles" if row.settled is False else "")
