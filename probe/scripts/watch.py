"""Follows a script from inside its calls to its engine, and ends it when it has shown enough."""

from __future__ import annotations

import gc
import os
import statistics
from pathlib import Path
from typing import Any, Callable, NoReturn

import torch

from zeromatrix.protocol.adaptations import Obstacles
from zeromatrix.protocol.changes import FINISHING, RECORDED, RESUMED, SAME_DRAWS
from zeromatrix.protocol.jobs import NO_BACKEND, ScriptJob
from zeromatrix.protocol.measurements import SETTLED_STEPS
from zeromatrix.protocol.stages import DDP, label
from zeromatrix.protocol.state import RANKS_NOTE

from .. import changes, engines, frameworks
from ..adaptations import small_model
from ..adaptations.small_model.room import RoomWatch
from ..audit.audit import Audit
from ..audit.watcher import Watcher
from ..base import rank_variables
from ..base.imports import is_the_users
from ..base.own_hooks import hide_from_copies
from ..base.patching import Patches
from ..base.reporter import Reporter
from ..base.split import Split
from ..base.stops import NotMeasured, Stop
from ..batches.draws import SameDraws
from ..batches.recording import Recording
from ..checks import trained
from ..checks._subject import Finished
from ..compiling.breaks import Places, locate
from ..compiling.watch import CompileWatch
from ..ending.ending import Ending
from ..ending.history import WeightHistory
from ..ending.saves import Saves
from ..engines.protocol import Engine
from ..engines.weights import DTYPES
from ..features.driving import Driving
from ..features.twin import twin_of
from ..handover import generated
from ..handover.copier import Copier
from ..handover.restart import Restart
from ..inspection.generation import GenerationWatch, SampledTokens
from ..inspection.origins import Origins
from ..inspection.passes import PassWatch
from ..launching.descendants import TRAINING
from ..sandbox.guards import Guards
from ..stack.placement import prove_placement
from ..stack.report import DsReport
from ..tensors.ranks import count, world
from ..trace.feeding import FeedingWatch
from ..trace.randomness import seed_script
from ..trace.recorder import Recorder
from ..trace.surroundings import SurroundingsWatch
from ..training import measured
from ..training.checking import run_checks
from ..training.observing import observe
from . import quick_imports
from .other_engines import NO_TRAINING, stage_advice, stop_at_other_engines
from .overtime import Overtime
from .runner import run_script
from .trials import Trials, TrialWatch

DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# The checks that need the script's calls of its model.
LOOKING_INSIDE = frozenset({"targets", "attention", "trained"})


class _OnStart(Watcher):
    def __init__(self, call: Callable[[Engine], None]) -> None:
        self._call = call

    def engine_started(self, engine: Engine) -> None:
        if engine.optimizer is not None:
            self._call(engine)


class _Collecting(Watcher):
    """While Python's collector is off, collects after each backward pass, and older objects as rarely as Python."""

    def backward_ends(self) -> None:
        if not gc.isenabled():
            counts, thresholds = gc.get_count(), gc.get_threshold()
            gc.collect(max(age for age in range(3) if not age or 0 < thresholds[age] <= counts[age]))


class ScriptWatch:
    def __init__(
        self, job: ScriptJob, reporter: Reporter, guards: Guards, report: DsReport, copier: Copier | None
    ) -> None:
        self._job, self._reporter, self._guards, self._report = job, reporter, guards, report
        root = Path(job.root)
        script = Path(job.folder, job.command[0]).resolve()
        self._places = Places(root, script if job.command[0] != "-m" and is_the_users(str(script)) else root / "script")
        self._split = Split(job)
        self._compiling = CompileWatch(self._places)
        self._recorder = Recorder(job, reporter.rank)
        self._observer = observe(job, reporter, self._recorder, self._watchers, self._step_ended)
        self._origins = Origins()
        self._recording = Recording(job, reporter.rank) if RECORDED in job.changes else None
        self._same_draws = SameDraws() if SAME_DRAWS in job.changes else None
        self._sampled = SampledTokens() if "generation" in job.checks else None
        generated.follow(job, reporter.rank)
        hide_from_copies()
        self._looks_inside = FINISHING in job.changes or not LOOKING_INSIDE.isdisjoint(job.checks)
        self._ending = None
        if FINISHING in job.changes:
            self._ending = Ending(job, reporter, Saves(self._observer.guarded))
            frameworks.follow_ending(self._ending)
        self._restart = Restart(job, reporter, self._recorder.header, copier)
        frameworks.follow_restart(self._restart)
        engines.adapter().counts_saves(self._restart.script_has_saved)
        frameworks.vary(job, self._split, self._recorder, reporter)
        self._lead: Audit | None = None
        self._driving: dict[int, Driving] = {}
        self._backend = ""
        self._patches = Patches()
        self._patches.wrap(torch, "compile", self._compile)
        engines.adapter().vary(job, self._split, self._patches, reporter.note)
        changes.apply(job.changes, self._patches)
        self._room = RoomWatch(job, job.room, reporter, self._patches, self._is_compiled) if job.room else None
        self._trials = None if job.changes or job.uses_deepspeed else Trials(reporter, self._patches)
        self._overtime = Overtime(job, self._recorder.loaders, self._trials)
        stop_at_other_engines(job, guards, self._patches)
        # A script that ends by itself must leave its engine and its ranks for the checks.
        engines.adapter().keep_engines(self._has_stepped, self._patches)
        for module in (torch.distributed, torch.distributed.distributed_c10d):
            self._patches.wrap(module, "destroy_process_group", self._destroy_group)

    def _watchers(self) -> list[Watcher]:
        watchers: list[Watcher] = [_OnStart(self._engine_started), _Collecting(), SurroundingsWatch(self._is_compiled)]
        if self._room:
            watchers.insert(0, self._room)
        if self._same_draws:
            watchers.append(self._same_draws)
        if self._recording:
            watchers.append(self._recording.calls)
        if self._trials:
            watchers.append(TrialWatch(self._trials))
        if self._sampled:
            watchers.append(GenerationWatch(self._sampled, self._is_compiled))
        if self._looks_inside:
            watchers.append(PassWatch(self._is_compiled, keeps_logits=self._job.shows_sample))
        return [*watchers, WeightHistory()] if self._ending else watchers

    def _is_compiled(self) -> bool:
        return bool(self._backend or self._compiling.saw_a_frame or self._job.backend != NO_BACKEND)

    def run(self) -> NoReturn:
        quick_imports.start()
        self._reporter.publish(doing="starting the script", obstacles=Obstacles(script_has_started=True))
        seed_script(0 if self._job.is_parent_first else self._reporter.rank, is_resumed=RESUMED in self._job.changes)
        command, self._recorder.header.split_options = self._split.of_arguments(self._job.command)
        self._split.follow_argparse()
        try:
            run_script(command, self._places)
        except Stop:
            if self._overtime.has_begun:  # that may be for the epoch that was cut
                self._finish()
            if self._room:
                self._room.stop_if_only_counting()
            if self._ending:
                self._ending.judge_saves()
            raise
        if not (self._observer.audits or self._job.uses_deepspeed):
            raise NotMeasured(f"the script ended without training: {NO_TRAINING}")
        if not self._observer.audits:
            self._reporter.publish(other_stage=DDP)
            raise NotMeasured(
                "the script ended without starting a DeepSpeed engine that has an optimizer; "
                "give it its config with {ds_config}, as in `--deepspeed {ds_config}`, or run it at the stage `ddp`"
            )
        if self._lead is None:
            raise NotMeasured(
                "the script ended before its first optimizer step; give it the data for a whole accumulation"
            )
        self._recorder.header.has_ended = self._reporter.state.loop == "untouched"
        if self._ending:
            self._ending.script_ended()
        self._finish()

    def _compile(self, compile: Any, /, *args: Any, **kwargs: Any) -> Any:
        target = args[0] if args else None
        # Libraries compile small functions of their own as they are imported.
        if isinstance(getattr(target, "__self__", target), torch.nn.Module) or self._is_the_users(target):
            backend = kwargs.get("backend") or "inductor"
            self._backend = backend if isinstance(backend, str) else getattr(backend, "__name__", "custom")
            self._steady_the_collector()
        return compile(*args, **kwargs)

    def _steady_the_collector(self) -> None:
        """A collection at a chance moment changes what Dynamo recompiles. Other scripts collect as they always do."""
        if self._guards.training and (self._backend or self._compiling.saw_a_frame):
            gc.disable()

    def _is_the_users(self, function: Any) -> bool:
        code = getattr(function, "__code__", None)
        return code is not None and locate(code.co_filename, self._places)[0] == "user"

    def _has_stepped(self, native: Any) -> bool:
        return any(audit.engine.native is native for audit in self._observer.stepped)

    def _destroy_group(self, destroy: Any, group: Any = None) -> None:
        if self._lead is None:
            destroy(group)

    def _engine_started(self, engine: Engine) -> None:
        self._guards.training = True
        os.environ[TRAINING] = "1"
        self._steady_the_collector()
        if not self._job.uses_deepspeed:  # it was found at its first forward pass
            if engine.stage != DDP:  # which is also the stage of a small model that the script may fit first
                self._require_stage(engine)
            self._training_starts(engine)
            return
        self._driving[id(engine)] = Driving(engine.native)

        def first_forward(*_: Any) -> None:
            hook.remove()
            self._training_starts(engine)

        # Until its first forward pass, the script may still compile the engine itself.
        hook = engine.entry.register_forward_pre_hook(first_forward)

    def _training_starts(self, engine: Engine) -> None:
        self._reporter.publish(phase="train", doing=f"step 1 of {self._job.steps}")
        if self._job.backend != NO_BACKEND and not self._backend:
            engine.compile(self._job.backend)

    def _step_ended(self, audit: Audit) -> None:
        if len(audit.trajectory) == 1:
            self._origins.is_closed = True
            self._hold_to_the_cell(audit.engine)
            if driving := self._driving.get(id(audit.engine)):
                driving.first_step_ended()
        self._lead = self._lead or audit
        if audit is not self._lead:
            return
        if self._overtime.has_begun:
            if not self._overtime.goes_on(audit):
                self._finish()
            return
        taken, wanted = len(audit.trajectory), self._job.steps
        self._compiling.step_ended()
        self._restart.step_ended(audit)
        is_enough = measured.is_enough(audit, wanted) and not self._restart.needs_more_steps
        goes_on = self._ending.step_ended(audit, is_enough=is_enough) if self._ending else not is_enough
        if not goes_on and not self._job.changes and self._overtime.begins(audit):
            self._report_steps()
        elif not goes_on:
            self._finish()
        if not is_enough:
            self._reporter.publish(phase="train", doing=f"step {taken + 1} of {max(wanted, taken + 1)}")
        self._steady_the_collector()
        gc.collect(0)

    def _require_stage(self, engine: Engine) -> None:
        if (stage := engine.stage) != self._job.stage:
            self._reporter.publish(other_stage=stage)
            raise NotMeasured(
                f"the script's engine is {label(stage)}, and {label(self._job.stage)} was asked for; "
                f"{stage_advice(stage)}"
            )

    def _hold_to_the_cell(self, engine: Engine) -> None:
        job, ranks = self._job, count(world())
        self._reporter.publish(facts={"dtype": DTYPE_NAMES.get(engine.dtype, "fp32")})
        self._require_stage(engine)
        if ranks != job.ranks:
            raise NotMeasured(
                f"the script's engine has {ranks} rank(s), and {job.ranks} were started; let it take RANK and "
                f"WORLD_SIZE from the environment, or ask for {ranks} with --ranks, or `ranks` in matrix.yaml"
            )
        small_model.note_cuts(self._split.cuts, self._reporter)
        for trial in job.adapting.trials:
            self._reporter.remark(f"the trial at {trial.split()[-1]} was passed over, as the training begins after it")
        prove_placement(job, self._reporter, engine)
        if remark := self._split.remark():
            self._reporter.note(RANKS_NOTE, remark)

    def _report_steps(self) -> None:
        assert self._lead is not None
        header, lead = self._recorder.header, self._lead
        surroundings = lead.watcher(SurroundingsWatch)
        surroundings.close_step(len(lead.trajectory) + 1)
        self._recorder.note_surroundings(surroundings)
        if self._looks_inside:
            header.trains_padded_positions = lead.watcher(PassWatch).trains_padded_positions
        header.feeding.options = self._split.options
        if self._recording:
            self._recording.leave(lead.watcher(FeedingWatch).batches_per_step())
            header.feeding.is_replayed = self._recording.has_replayed
        if "trained" in self._job.checks and (outcome := trained.of_the_start(lead)):
            self._reporter.publish(checks={"trained": outcome})
        self._restart.finish()
        compiling = self._compiling.figures() if self._backend or self._compiling.saw_a_frame else None
        self._reporter.publish(facts={"backend": self._backend or ("inductor" if compiling else NO_BACKEND)})
        seconds = statistics.median(step.seconds for step in lead.trajectory[-SETTLED_STEPS:])
        with torch.enable_grad():
            if compiling:
                self._compiling.prove()
            measured.report(self._reporter, self._recorder, self._observer.stepped, seconds, compiling)

    def _finish(self) -> NoReturn:
        """Never returns to the script."""
        rank_variables.restore()
        if self._ending:
            self._ending.judge_saves()
        self._patches.undo()
        if not self._overtime.has_begun:
            self._report_steps()
        with torch.enable_grad():
            twins = [
                twin_of(audit.engine.native, self._driving[id(audit.engine)], self._job.ranks)
                for audit in self._observer.stepped
                if id(audit.engine) in self._driving
            ]
            run_checks(Finished(self._job, self._reporter, None, twins, self._origins), self._observer)
        self._report.wait()
        self._reporter.end()
