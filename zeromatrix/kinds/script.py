"""A script workload: the user's own command line, run unedited."""

import json
import os
import shutil
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zeromatrix.base.errors import CouldNotTell
from zeromatrix.base.secrets import VARIABLE, expand, remember_arguments, without_credentials
from zeromatrix.kinds import accelerate_launch
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.matrix import ds_config, script
from zeromatrix.model.records import Result
from zeromatrix.protocol.jobs import NO_BACKEND, ScriptJob
from zeromatrix.protocol.trace import RESUMED
from zeromatrix.protocol.variation import ACCUMULATION, MICRO_BATCH, with_stage
from zeromatrix.tasks.sources import Contents, file_digest, file_inputs

if TYPE_CHECKING:
    from zeromatrix.probing.rig import Rig

LARGEST_NAMED_FILE = 64 << 20
# For {micro_batch} and {accumulation} where nothing gives a value: the least that leaves something to join or split.
USUAL_SPLIT = 2


class ScriptTask(TrainingTask):
    kind = "script"
    compiles_itself = True

    @cached_property
    def words(self) -> list[str]:
        assert self.section.script is not None
        resumes = RESUMED in self.ways and self.section.restart
        return script.parse(self.section.script) + (script.restart_words(resumes) if resumes else [])

    @property
    def backend(self) -> str:
        """Only the workload's own counts: a backend of the stack's is meant for modules."""
        return self.section.backend or NO_BACKEND

    @property
    def ds_config(self) -> dict[str, Any] | None:
        if not self.section.ds_config:
            return None
        return self.variation.of_config(with_stage(self.matrix.ds_configs[self.name], self.stage))

    @property
    def split_placeholders(self) -> dict[str, int]:
        """The values of those that its command has."""
        config = ds_config.whole_numbers(self.matrix.ds_configs[self.name])
        stated = {"micro_batch": config.get(MICRO_BATCH), "accumulation": config.get(ACCUMULATION)}
        return {
            name: getattr(self.variation, name)
            or written
            or (stated[name] if isinstance(stated[name], int) else USUAL_SPLIT)
            for name, written in script.split_placeholders(self.words).items()
        }

    @property
    def accelerates_own(self) -> dict[str, str]:
        """The variables that follow from an accelerate file."""
        launcher = self.matrix.launchers.get(self.name)
        return launcher.variables if launcher else {}

    def code(self, contents: Contents) -> set[Path]:
        root = self.matrix.root
        if self.words[0] != "-m":
            return contents.imported_by((root / self.words[0]).resolve())
        module = root.joinpath(*self.words[1].split("."))
        return contents.imported_by(module.with_name(f"{module.name}.py"), root) | contents.imported_by(
            module / "__main__.py", root
        )

    def facts(self, contents: Contents) -> dict[str, Any]:
        return {
            "script": list(map(without_credentials, self.words)),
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
        return self.words

    def job(self, rig: "Rig") -> ScriptJob:
        scratch = rig.scratch
        (scratch / "output").mkdir()
        config = scratch / "ds_config.json"
        if self.ds_config is not None:
            config.write_text(json.dumps(self.ds_config, indent=1), encoding="utf-8")
        values = {"ds_config": str(config), "stage": str(self.stage), "output": str(scratch / "output")}
        values |= {name: str(value) for name, value in self.split_placeholders.items()}
        command = [expand(word, rig.variables(scratch)) for word in script.filled(self.words, values)]
        remember_arguments(command)
        if unset := VARIABLE.search(" ".join(command)):
            raise CouldNotTell(f"the script needs the environment variable {unset[1]}, which is not set")
        dtype = ds_config.stated_dtype(self.matrix.ds_configs[self.name]) or self.section.dtype
        named = None if self.ds_config is None else config
        launched = accelerate_launch.variables(named, self.stage, dtype, self.accelerates_own)
        fields = self.job_fields(rig)
        own_saves = {"output": values["output"], "diverted": fields["sandbox"].upper} if self.section.restart else {}
        if RESUMED in self.ways and self.handover.restart_in:
            for name, folder in own_saves.items():
                shutil.copytree(self.handover.restart_in / name, folder, symlinks=True, dirs_exist_ok=True)
        return ScriptJob(
            **fields,
            own_saves=own_saves,
            sets_stage=not self.keeps_stage or self.variation.stage is not None,
            variation=self.variation,
            backend=self.backend,
            command=command,
            variables={name: value for name, value in launched.items() if name not in self.env},
        )

    def run(self, rig: "Rig") -> Result:
        job = self.job(rig)
        named = {path: file_digest(path) for path in self._named_files(job.command, rig.scratch)}
        result = self.train(rig, job)
        written = {path for path in named if os.path.lexists(f"{job.sandbox.upper}{path}")}  # such as its own log
        read = {path: digest for path, digest in named.items() if path not in written and file_digest(path) == digest}
        return result._replace(inputs=[*result.inputs, *file_inputs(self.name, self.matrix.root, read)])

    def _named_files(self, command: list[str], scratch: Path) -> set[Path]:
        """Files that its arguments name, such as a second config or the data. Larger ones belong under `files`."""
        found = set()
        for word in command[1:]:
            try:
                path = (self.matrix.root / word.rpartition("=")[2]).resolve()
                if (
                    path.is_file()
                    and path.stat().st_size <= LARGEST_NAMED_FILE
                    and not path.is_relative_to(scratch.resolve())
                ):
                    found.add(path)
            except (OSError, ValueError):  # not a path at all
                continue
        return found
