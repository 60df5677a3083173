"""A script workload: the user's own command line, run unedited."""

import json
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Any

from zeromatrix.base.errors import CouldNotTell
from zeromatrix.base.files import cache_folder
from zeromatrix.base.secrets import VARIABLE, expand, remember_arguments, without_credentials
from zeromatrix.kinds import accelerate_launch, starting
from zeromatrix.kinds.conditions import FollowedCommands
from zeromatrix.kinds.runnable import RunnableTask, Tried
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.matrix import ds_config, script
from zeromatrix.matrix.named_files import named_files
from zeromatrix.model.records import Result, Row
from zeromatrix.protocol.adaptations import AS_IS, UNLIMITED, Adapting, Room
from zeromatrix.protocol.changes import ACCUMULATION, MICRO_BATCH, ON_CPU, RESUMED, SMALL, Changes, with_stage
from zeromatrix.protocol.jobs import NO_BACKEND, ScriptJob
from zeromatrix.protocol.stages import is_zero
from zeromatrix.tasks.sources import Contents, file_digest, file_inputs
from zeromatrix.tasks.task import Launched, LauncherFound

if TYPE_CHECKING:
    from zeromatrix.probing.rig import Rig

# For {micro_batch} and {accumulation} where nothing gives a value: the least that leaves something to join or split.
USUAL_SPLIT = 2


class ScriptTask(TrainingTask):
    kind = "script"
    compiles_itself = True

    @cached_property
    def words(self) -> list[str]:
        assert self.section.script is not None
        return script.parse(self.section.script)

    @property
    def _restart_words(self) -> list[str]:
        return script.restart_words(self.section.restart) if RESUMED in self.changes and self.section.restart else []

    @cached_property
    def command(self) -> script.Command:
        return script.command(self.words, self.matrix.root)

    @property
    def env(self) -> dict[str, str | None]:
        """With the variables in front of the command, so that they also choose its devices."""
        typed = {name: value for name, value in self.command.variables.items() if not script.PLACEHOLDER.search(value)}
        return {**super().env, **typed}

    @property
    def own_ranks(self) -> int:
        return 1 if self.adapting.alone and not self.launched else super().own_ranks

    def as_written(self) -> "ScriptTask":
        return replace(self, launched=None, adapting=AS_IS) if self.launched or self.adapting != AS_IS else self

    def without(self, packages: Mapping[str, str]) -> RunnableTask:
        if not self.adapts:
            return super().without(packages)
        return replace(self, adapting=replace(self.adapting, kernels=(*self.adapting.kernels, *packages)))

    def started(self, run: Callable[[RunnableTask], Tried]) -> Tried:
        # A script that finds GPUs may start a rank for each.
        launched: dict[bool, Launched | None] = dict.fromkeys((False, True), self.launched)

        @cache
        def tried(adapting: Adapting) -> Tried:
            if launched[adapting.device] and adapting.alone:  # its user does start it with a launcher
                return tried(replace(adapting, alone=False))
            attempt = run(replace(self, adapting=adapting, launched=launched[adapting.device]))
            launched[adapting.device] = attempt.task.launched
            return attempt

        first, may = self.adapting, self._freedom
        if self.adapts and not first.small and (self.settings.small or SMALL in self.changes):
            first = starting.with_small_copies(first, may)
        if ON_CPU in self.changes and self.adapts and self.device.hidden == "cuda":  # .cuda() would still work
            first = replace(first, device=True, cuda_tensors=True)
        if first.device and self.changes.ranks and tried(first).result.row.cause == "not started":
            first = replace(first, least_gpus=self.own_world)  # it may insist on the GPUs that it was written for
        return tried(starting.first_that_trains(first, may, lambda adapting: tried(adapting).result))

    @property
    def _freedom(self) -> starting.Freedom:
        has_no_cuda = self.adapts and self.device.device_type != "cuda"
        may = starting.Freedom(device=True, kernels=True) if ON_CPU in self.changes else self.freedom
        is_plain = self.command.is_python and self.settings.ranks in (None, 1) and self.nodes == 1
        return starting.Freedom(
            alone=may.alone and is_plain and not is_zero(self.stage),
            device=may.device and has_no_cuda,
            kernels=may.kernels and has_no_cuda,
            small=may.small and self.adapts and self.settings.small is None and not self.devices,
            batch=may.batch and self.adapts and not self.split_placeholders,
            trials=may.trials,
        )

    @property
    def _room(self) -> Room | None:
        """It has limits on a CPU, where running out of memory may take the whole machine down."""
        from zeromatrix.devices.room import free_memory  # psutil is slow to import

        if self.changes or not self.adapts:
            return None
        return UNLIMITED if self.devices else Room(free_memory() // self.ranks, self.timeout)

    @property
    def _accumulation_factor(self) -> int:
        """What keeps the global batch on fewer ranks than the launcher's, unless the batch is cut anyway."""
        asked = self.launched.asked if self.launched and not self.adapting.most_micro_batch else 0
        return asked // self.own_world if asked and asked % self.own_world == 0 else 1

    @property
    def backend(self) -> str:
        """Only the workload's own counts: a backend of the stack's is meant for modules."""
        return self.section.backend or NO_BACKEND

    @property
    def ds_config(self) -> dict[str, Any] | None:
        if not self.section.ds_config:
            return None
        written = self.matrix.ds_configs[self.name]
        return self.changes.of_config(with_stage(written, self.stage) if isinstance(self.stage, int) else written)

    @property
    def split_placeholders(self) -> dict[str, int]:
        """The values of those that its command has."""
        config = ds_config.whole_numbers(self.matrix.ds_configs[self.name])
        stated = {"micro_batch": config.get(MICRO_BATCH), "accumulation": config.get(ACCUMULATION)}
        values = {
            name: written or (stated[name] if isinstance(stated[name], int) else USUAL_SPLIT)
            for name, written in script.split_placeholders(self.words).items()
        }
        factors = {"micro_batch": 1, "accumulation": self._accumulation_factor}
        return {name: getattr(self.changes, name) or value * factors[name] for name, value in values.items()}

    @property
    def _changes(self) -> Changes:
        """A script that is told its raised accumulation must find the same in its config."""
        told = self.split_placeholders.get("accumulation")
        return replace(self.changes, accumulation=told) if told and self._accumulation_factor > 1 else self.changes

    @property
    def accelerates_own(self) -> dict[str, str]:
        """The variables that follow from an accelerate file."""
        launcher = self.matrix.launchers.get(self.name)
        return launcher.variables if launcher else {}

    def code(self, contents: Contents) -> set[Path]:
        root, words = self.matrix.root, self.command.words
        if not self.command.is_python:
            scripts = [(root / word).resolve() for word in words if word.endswith(script.SCRIPT_SUFFIXES)]
            return {file for script in scripts for file in contents.imported_by(script)}
        if words[0] != "-m":
            return contents.imported_by((root / words[0]).resolve())
        module = root.joinpath(*words[1].split("."))
        return contents.imported_by(module.with_name(f"{module.name}.py"), root) | contents.imported_by(
            module / "__main__.py", root
        )

    def facts(self, contents: Contents) -> dict[str, Any]:
        return {
            "script": list(map(without_credentials, self.words + self._restart_words)),
            "backend": self.backend,
            "dtype": self.section.dtype,
            "steps": self.measured_steps,
            "timeout": self.timeout,
            "ds_config": self.ds_config,
            "files": contents.named(self.files(contents), self.matrix.root, self.matrix.root),
            **({"accelerate": self.accelerates_own} if self.accelerates_own else {}),
            **({"restart": self.section.restart} if self.section.restart else {}),
            **self.check_facts(),
        }

    def templates(self) -> list[str]:
        return self.words + self._restart_words

    def _filled(self, words: Sequence[str], rig: "Rig") -> list[str]:
        scratch = rig.scratch
        values = {"ds_config": scratch / "ds_config.json", "stage": self.stage, "output": scratch / "output"}
        texts = {name: str(value) for name, value in {**values, **self.split_placeholders}.items()}
        filled = [expand(word, rig.variables(scratch)) for word in script.filled(words, texts)]
        remember_arguments(filled)
        # What a shell is given as its code may use variables of its own.
        arguments = [word for before, word in zip(["", *filled], filled, strict=False) if before != "-c"]
        if unset := VARIABLE.search(" ".join(arguments)):
            raise CouldNotTell(f"the script needs the environment variable {unset[1]}, which is not set")
        return filled

    def _accelerate_variables(self, config: Path, given: Mapping[str, str | None]) -> dict[str, str]:
        """Those of `accelerate launch`, unless the command itself has had it turn DeepSpeed on."""
        if self.ds_config is None and str(given.get("ACCELERATE_USE_DEEPSPEED")).lower() == "true":
            return {}
        named = None if self.ds_config is None else config
        dtype = (named and ds_config.stated_dtype(self.matrix.ds_configs[self.name])) or self.section.dtype
        launched = accelerate_launch.variables(named, self.stage, dtype, self.accelerates_own)
        return {name: value for name, value in launched.items() if name not in self.env}

    def job(self, rig: "Rig") -> ScriptJob:
        """With the command as it is written."""
        output, config = rig.scratch / "output", rig.scratch / "ds_config.json"
        output.mkdir()
        if self.ds_config is not None:
            config.write_text(json.dumps(self.ds_config, indent=1), encoding="utf-8")
        typed_command = script.command(self._filled(self.words, rig), self.matrix.root)
        restart = self._filled(self._restart_words, rig)
        variables = {name: value for name, value in typed_command.variables.items() if name not in self.env}
        is_followed = self.launched or not typed_command.is_python
        fields = {**self.job_fields(rig), "changes": self._changes}
        if self.backend != NO_BACKEND:  # compiled code sees its tensors' true device
            fields["adapting"] = replace(self.adapting, cuda_tensors=False)
        own_saves = {"output": str(output), "diverted": fields["sandbox"].upper} if self.section.restart else {}
        if RESUMED in self.changes and self.handover.restart_in:
            for name, folder in own_saves.items():
                shutil.copytree(self.handover.restart_in / name, folder, symlinks=True, dirs_exist_ok=True)
        if is_followed:
            command = ["python", *typed_command.words] if typed_command.is_python else typed_command.words
            launcher_ranks = self.launched.asked if self.launched else 0
        else:
            command, launcher_ranks = typed_command.words + restart, None
            variables |= self._accelerate_variables(config, self.env)
        return ScriptJob(
            **fields,
            own_saves=own_saves,
            may_shorten_epochs=self.handover.may_shorten_epochs,
            sets_stage=not self.keeps_stage or self.changes.stage is not None,
            ending_seconds=self.timeout / 10,
            backend=self.backend,
            command=command,
            folder=str(self.matrix.root),
            variables=variables,
            launcher_ranks=launcher_ranks,
            accumulation_factor=self._accumulation_factor,
            remarks=[],
            room=self._room,
            copies=str(self.handover.copies or ""),
            batches=str(self.handover.batches or ""),
            generated=str(self.handover.generated or ""),
            generated_by_old=str(self.handover.generated_by_old or ""),
            adapts=self.adapts,
        )

    def run(self, rig: "Rig") -> Result:
        sizes_its_copy = self.freedom.small or SMALL in self.changes
        if self.adapting.small and sizes_its_copy and self.adapting.parts < self.own_world:
            return replace(self, adapting=replace(self.adapting, parts=self.own_world)).run(rig)
        if self.adapting.small and not self.handover.copies:
            copies = Path(mkdtemp(dir=rig.scratch))
            return replace(self, handover=replace(self.handover, copies=copies)).run(rig)
        job = self.job(rig)
        files = named_files([*job.command, *self.command.variables.values()], self.matrix.root)
        if job.launcher_ranks is None:
            return self._with_inputs(rig, job, files)
        from zeromatrix.kinds import commands  # it needs the rig, which listing the sessions doesn't

        rank_command = commands.follow(rig, job, self.timeout, self.handover.commands or FollowedCommands(rig.scratch))
        if isinstance(rank_command, Row):
            return Result(rank_command, obstacles=commands.obstacles(rank_command, files))
        takes_all_devices = self.devices and rank_command.launcher and not rank_command.ranks
        if not self.launched and (takes_all_devices or rank_command.ranks not in (0, self.own_world)):
            raise LauncherFound(rank_command.ranks)
        job = commands.for_its_ranks(job, rank_command, self._filled(self._restart_words, rig))
        variables = self._accelerate_variables(rig.scratch / "ds_config.json", {**self.env, **rank_command.variables})
        files += [
            *map(Path, rank_command.files),
            *named_files(
                [*rank_command.words, *filter(None, rank_command.variables.values())], Path(rank_command.folder)
            ),
        ]
        task = self if self.launched else replace(self, launched=Launched(rank_command.ranks, self.own_ranks))
        return task._with_inputs(
            replace(rig, command_variables=rank_command.variables), replace(job, variables=variables), files
        )

    def _with_inputs(self, rig: "Rig", job: ScriptJob, files: Sequence[Path]) -> Result:
        """`files` are those that its command names, such as a second config or the data."""
        ours = cache_folder().resolve()
        named = {path: file_digest(path) for path in files if not path.is_relative_to(ours)}
        result = self.train(rig, job)
        written = {path for path in named if os.path.lexists(f"{job.sandbox.upper}{path}")}  # such as its own log
        read = {path: digest for path, digest in named.items() if path not in written and file_digest(path) == digest}
        inputs = {
            one_input.name: one_input for one_input in [*file_inputs(self.name, self.matrix.root, read), *result.inputs]
        }
        return result._replace(inputs=list(inputs.values()))
