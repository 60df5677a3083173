"""All that one task runs on: its environment, devices, log and scratch folder."""

import os
import re
import socket
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from zeromatrix.base.files import probe_folder
from zeromatrix.base.log import Log
from zeromatrix.base.process import Process
from zeromatrix.base.text import one_line, printable
from zeromatrix.environment.cache import Environment
from zeromatrix.environment.variables import compiler, with_settings
from zeromatrix.model.protocol import Device, Job
from zeromatrix.model.records import Input, Row
from zeromatrix.probing.supervise import Ending, Ranks, supervise
from zeromatrix.tasks.sources import file_inputs
from zeromatrix.tasks.task import Task

PACKAGES = {"torch": "torch", "deepspeed": "deepspeed", "ipex": "intel-extension-for-pytorch"}


@dataclass(frozen=True)
class Rig:
    task: Task
    environment: Environment
    devices: list[str]
    scratch: Path
    log: Log
    progress: Callable[[str], None]
    # What `Task.prepare` gave.
    prepared: Path | None = None
    report: dict[str, Any] = field(default_factory=dict)

    @property
    def device(self) -> Device:
        return self.task.stack.accelerator.for_probe()

    @property
    def compiler(self) -> str:
        return compiler(self.variables(self.scratch))

    def variables(self, cache: Path) -> dict[str, str]:
        environment, accelerator = self.environment, self.task.stack.accelerator
        base = environment.site.variables
        ours = {
            "PATH": f"{environment.folder / 'bin'}{os.pathsep}{base.get('PATH', os.defpath)}",
            "VIRTUAL_ENV": str(environment.folder),
            "DS_ACCELERATOR": accelerator.device_type,
            "LOCAL_SIZE": str(self.task.ranks),
            "PYTHONUNBUFFERED": "1",
            "PYTHONHASHSEED": "0",
            "PYTHONIOENCODING": "utf-8:backslashreplace",
            # The same whether cells run alone or side by side, so that their sums are too.
            "OMP_NUM_THREADS": "1",
            "TORCH_EXTENSIONS_DIR": str(cache / "extensions"),
            "TRITON_CACHE_DIR": str(cache / "triton"),
            "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
            # Built kernels are reused, but the compiler itself always runs.
            "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
            "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
            "TORCH_DYNAMO_AUTOMATIC_DYNAMIC_LOCAL_PGO": "0",
        }
        if environment.site.host:  # no bytecode may be written into the host's packages
            ours["PYTHONPYCACHEPREFIX"] = str(environment.folder / "pycache")
        return accelerator.restrict(with_settings({**base, **ours}, self.task.env), self.devices)

    def run(
        self, job: Job, cache: str, timeout: float, *, distributed: bool = False, item_timeout: float = 0
    ) -> Ending:
        """Runs one job of the probe to its end. Jobs that name the same `cache` share what compilers build."""
        folder = Path(mkdtemp(dir=self.scratch))
        (folder / "job.json").write_text(job.dumps(), encoding="utf-8")
        with self.environment.build_cache(cache) as built:
            with ExitStack() as running:
                processes = [
                    running.enter_context(self._start(folder, variables, distributed))
                    for variables in self._rank_variables(built.folder, job.ranks if distributed else 0)
                ]
                ending = supervise(Ranks(folder, processes), timeout, self.progress, item_timeout)
            if ending.tidy:
                built.finished()
        if (folder / "ds_report.txt").exists():
            self.report["ds_report"] = printable((folder / "ds_report.txt").read_text("utf-8", "replace"))
        if ending.states[0].devices_seen is not None:
            self.report["devices_seen_by_torch"] = ending.states[0].devices_seen
        return ending

    def _rank_variables(self, cache: Path, world: int) -> list[dict[str, str]]:
        """With a `world` of 0, those of one process that joins no group."""
        variables = self.variables(cache)
        if not world:
            return [{**variables, "RANK": "0"}]
        variables |= {"WORLD_SIZE": str(world), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port())}
        return [{**variables, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(world)]

    def _start(self, folder: Path, variables: dict[str, str], distributed: bool) -> Process:
        return Process(
            [self.environment.python, probe_folder() / "launch.py", folder / "job.json"],
            variables,
            self.log,
            folder=self.task.matrix.root if distributed else folder,
            open_files=self.task.stack.settings.open_files,
            prefix=f"[rank {variables['RANK']}] " if distributed and self.task.ranks > 1 else "",
        )

    def row(self, ending: Ending) -> Row:
        """The row for how a job ended, with the versions that it really imported."""
        facts = ending.states[0].facts
        row = Row.of(self.task.key, ending.status, phase=ending.phase, error=ending.error, **facts)
        row = row.changed(
            remarks=one_line("; ".join(dict.fromkeys(each for state in ending.states for each in state.remarks)))
        )
        for column, package in PACKAGES.items():
            ran, installed = facts.get(column), self.environment.versions.get(package)
            if ran and installed and _release(ran) != _release(installed):
                error = f"{package} {ran} was imported in place of the installed {installed}; check PYTHONPATH"
                return row.changed(status="error", phase="import", error=error)
        return row

    def imported(self, ending: Ending) -> list[Input]:
        digests = {Path(path): digest for state in ending.states for path, digest in state.imports.items()}
        return file_inputs(self.task.name, self.task.matrix.root, digests)


def _release(version: str) -> list[str]:
    return re.findall(r"\d+", version)[:3]


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])
