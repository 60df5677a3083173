"""All that one task runs on: its environment, devices, log and scratch folder."""

import json
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from zeromatrix.base.files import read_json
from zeromatrix.base.log import Log
from zeromatrix.base.process import Process
from zeromatrix.base.text import printable
from zeromatrix.environment.cache import Environment
from zeromatrix.environment.variables import with_settings
from zeromatrix.tasks.task import Task, probe_folder


@dataclass(frozen=True)
class Ranks:
    """The ranks of one probe job."""

    folder: Path
    processes: list[Process]

    def states(self) -> list[dict[str, Any]]:
        return [read_json(self.folder / f"rank{rank}.json") for rank in range(len(self.processes))]


@dataclass(frozen=True)
class Rig:
    task: Task
    environment: Environment
    devices: list[str]
    scratch: Path
    log: Log
    progress: Callable[[str], None]
    report: dict[str, Any] = field(default_factory=dict)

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

    @contextmanager
    def start(
        self, settings: dict[str, Any], cache: Path, ranks: int = 1, distributed: bool = False
    ) -> Iterator[Ranks]:
        folder = Path(mkdtemp(dir=self.scratch))
        stack = self.task.stack
        job = {"accelerator": stack.accelerator.for_probe(), "ranks": self.task.ranks, **settings}
        (folder / "job.json").write_text(json.dumps(job), encoding="utf-8")
        command = [self.environment.python, probe_folder() / "launch.py", folder / "job.json"]
        variables = self.variables(cache)
        if distributed:
            variables |= {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port())}
        try:
            with ExitStack() as running:
                processes = [
                    running.enter_context(
                        Process(
                            command,
                            {**variables, "RANK": str(rank), **({"LOCAL_RANK": str(rank)} if distributed else {})},
                            self.log,
                            folder=self.task.matrix.root if distributed else folder,
                            open_files=stack.settings.open_files,
                            prefix=f"[rank {rank}] " if ranks > 1 else "",
                        )
                    )
                    for rank in range(ranks)
                ]
                yield Ranks(folder, processes)
        finally:
            if (folder / "ds_report.txt").exists():
                self.report["ds_report"] = printable((folder / "ds_report.txt").read_text("utf-8", "replace"))
            if (seen := read_json(folder / "rank0.json").get("devices_seen")) is not None:
                self.report["devices_seen_by_torch"] = seen


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])
