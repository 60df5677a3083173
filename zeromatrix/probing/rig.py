"""All that one task runs on: its environment, nodes, log and scratch folder."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from zeromatrix.base.files import probe_folder
from zeromatrix.base.log import Log
from zeromatrix.base.text import one_line, printable, some
from zeromatrix.environment import bytecode, libraries
from zeromatrix.environment.cache import Environment
from zeromatrix.environment.compatibility import IPEX
from zeromatrix.environment.variables import compiler, with_settings
from zeromatrix.model.records import Input, Row
from zeromatrix.probing import forking
from zeromatrix.probing.nodes import Launch, Node, Rank, ThisNode
from zeromatrix.probing.sandbox import new_sandbox, preprocessing_of
from zeromatrix.probing.supervise import Ending, RunningJob, supervise
from zeromatrix.protocol.adaptations import AS_IS
from zeromatrix.protocol.blame import cause_of
from zeromatrix.protocol.changes import RESUMED
from zeromatrix.protocol.jobs import (
    BUILD_CACHE,
    NO_BACKEND,
    CommandJob,
    Device,
    ForkServerJob,
    Job,
    ModuleJob,
    TrainingJob,
)
from zeromatrix.protocol.launching import SPREADER, of_mpirun
from zeromatrix.protocol.sandbox import Sandbox, Topic
from zeromatrix.protocol.stages import is_zero
from zeromatrix.protocol.state import DS_REPORT, state_file
from zeromatrix.tasks.sources import file_inputs
from zeromatrix.tasks.task import Task

# The log has the others.
DISCARDS_SHOWN = 8
LOCAL_SIZES = ("LOCAL_SIZE", "LOCAL_WORLD_SIZE")
# The user's own caches are guarded, so the devices' runtimes and ccache get others, which keep what a run adds.
KERNEL_CACHES = (
    *("CUDA_CACHE_PATH", "PYTORCH_KERNEL_CACHE_PATH", "MIOPEN_CUSTOM_CACHE_DIR", "SYCL_CACHE_DIR", "NEO_CACHE_DIR"),
    "CCACHE_DIR",
)
HASH_SEED = "PYTHONHASHSEED"
# For following a command. No script sets this one, so it shows where one sets its own.
UNUSUAL_HASH_SEED = 20_011
PACKAGES = {"torch": "torch", "deepspeed": "deepspeed", "ipex": IPEX}


@dataclass(frozen=True)
class Rig:
    task: Task
    environment: Environment
    nodes: Sequence[Node]
    scratch: Path
    log: Log
    progress: Callable[[str], None]
    # What the task's `prepare` gave.
    prepared: Path | None = None
    report: dict[str, Any] = field(default_factory=dict)
    # Those that the user's command has set or unset for its ranks.
    command_variables: Mapping[str, str | None] = field(default_factory=dict)
    # What the row's jobs have tried to do outside themselves.
    discarded: set[str] = field(default_factory=set)

    @property
    def device(self) -> Device:
        return self.task.device

    @property
    def compiler(self) -> str:
        return compiler(self.variables(self.scratch))

    def variables(self, cache: Path) -> dict[str, str]:
        environment = self.environment
        base = environment.site.variables
        ours = {
            "PATH": os.pathsep.join(map(str, [*environment.program_folders, base.get("PATH", os.defpath)])),
            "VIRTUAL_ENV": str(environment.folder),
            "DS_ACCELERATOR": self.device.device_type,
            **dict.fromkeys(LOCAL_SIZES, str(self.task.ranks)),
            **libraries.variables_of(environment.folder),
            "PYTHONUNBUFFERED": "1",
            "PYTHONIOENCODING": "utf-8:backslashreplace",
            # The same whether cells run alone or side by side, so that their sums are too.
            "OMP_NUM_THREADS": "1",
            BUILD_CACHE: str(cache),
            "TORCH_EXTENSIONS_DIR": str(cache / "extensions"),
            "TRITON_CACHE_DIR": str(cache / "triton"),
            "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
            **{name: str(cache / name.lower()) for name in KERNEL_CACHES},
            # Built kernels are reused, but the compiler itself always runs.
            "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
            "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
            "TORCH_DYNAMO_AUTOMATIC_DYNAMIC_LOCAL_PGO": "0",
        }
        if getattr(self.task, "adapting", AS_IS).device and self.device.device_type == "hpu":
            ours["PT_HPU_GPU_MIGRATION"] = "1"  # Habana's bridge reads it as it is imported
        if environment.site.host:
            ours["PYTHONPYCACHEPREFIX"] = str(environment.bytecode_of_the_host)
        merged = {**with_settings({**base, **ours}, self.task.env), **self.command_variables}
        return libraries.own_first(
            environment.folder, {name: value for name, value in merged.items() if value is not None}
        )

    def sandbox(self, writes: Sequence[str], ours: Sequence[Path | None], trusts_the_cache: bool) -> Sandbox:
        """`ours` are further folders of zeromatrix's own that the job writes into."""
        task, environment = self.task, self.environment
        side = [str(environment.folder), str(task.matrix.root), environment.site.variables, task.env]
        return new_sandbox(
            task.matrix.root,
            writes,
            self.scratch,
            [environment.build_caches, environment.bytecode_of_the_host, *ours],
            preprocessing=preprocessing_of(task.name, side, trusts_the_cache),
            spans_nodes=task.nodes > 1,
        )

    def run(
        self, job: Job, cache: str, timeout: float, *, distributed: bool = False, item_timeout: float = 0
    ) -> Ending:
        """Runs one job of the probe to its end. Jobs that name the same `cache` share what compilers build."""
        folder = Path(mkdtemp(dir=self.scratch))
        (folder / "job.json").write_text(job.dumps(), encoding="utf-8")
        with self.environment.build_cache(cache) as built:
            with ExitStack() as running:
                processes = self._start(job, folder, self.variables(built.folder), distributed, timeout, running)
                ending = supervise(RunningJob(folder, processes, self.nodes), timeout, self.progress, item_timeout)
            if ending.tidy:
                built.finished()
        if isinstance(job, (TrainingJob, CommandJob)):
            bytecode.keep(self.environment, Path(job.sandbox.upper))
            for action in set(Topic.DISCARDED.entries(folder)) - self.discarded:
                self.discarded.add(action)
                self.log.write(f"discarded: {action}")
        if (folder / DS_REPORT).exists():
            self.report["ds_report"] = printable((folder / DS_REPORT).read_text("utf-8", "replace"))
        if ending.states[0].devices_seen is not None:
            self.report["devices_seen_by_torch"] = ending.states[0].devices_seen
        return ending

    def _start(
        self, job: Job, folder: Path, variables: dict[str, str], distributed: bool, timeout: float, running: ExitStack
    ) -> Sequence[Rank]:
        task = self.task
        workplace = task.matrix.root if distributed else folder
        places = self._places() if distributed else [(self.nodes[0], {"RANK": "0"})]
        variables_of_ranks = [{HASH_SEED: _hash_seed(job, rank)} | variables for rank in range(len(places))]
        servers = self._fork_servers(job, variables_of_ranks, timeout) if distributed else []
        launches = [
            Launch(
                probe_command(self.environment, folder),
                variables_of_ranks[rank] | place,
                str(workplace),
                str(folder / state_file(rank)),
                task.stack.settings.open_files,
                f"[rank {rank}] " if len(places) > 1 else "",
                job.sandbox.local if isinstance(job, (TrainingJob, CommandJob)) else "",
            )
            for rank, (_, place) in enumerate(places)
        ]
        if servers:
            return running.enter_context(forking.forked(servers, launches, [place for _, place in places], self.log))
        return [
            running.enter_context(node.start(launch, self.log))
            for (node, _), launch in zip(places, launches, strict=True)
        ]

    def _fork_servers(
        self, job: Job, variables_of_ranks: Sequence[dict[str, str]], timeout: float
    ) -> list[forking.ForkServer]:
        """Each rank's server, if this is a CPU stack on this machine whose imports all come from one environment."""
        task, environment = self.task, self.environment
        obstacles = {
            "it runs on an accelerator": task.devices,
            "it runs on the nodes of an allocation": not isinstance(self.nodes[0], ThisNode),
            "the stack inherits the host's packages": environment.site.host and not task.stack.levels[0].environment,
            "PYTHONPATH is set": "PYTHONPATH" in variables_of_ranks[0],
            "the stack has no DeepSpeed": job.uses_deepspeed and "deepspeed" not in environment.versions,
        }
        if obstacle := next((why for why, holds in obstacles.items() if holds), ""):
            self.log.write(f"{forking.NOT_FORKED}: {obstacle}")
            return []
        launches = []
        for variables in variables_of_ranks:
            folder = Path(mkdtemp(dir=self.scratch))
            launch = Launch(
                command=probe_command(environment, folder),
                variables=variables | dict.fromkeys(LOCAL_SIZES, "1"),  # so that it serves any number of ranks
                folder=str(task.matrix.root),
                state_file=str(folder / state_file(0)),
                open_files=task.stack.settings.open_files,
            )
            launches.append(launch)
        server_job = ForkServerJob(
            task="fork_server",
            accelerator=self.device,
            ranks=1,
            channel=0,
            backend=getattr(job, "backend", NO_BACKEND),
            # A DDP run that is compared with one of ZeRO shares that run's servers.
            with_deepspeed=job.uses_deepspeed or is_zero(task.session.stage),
        )
        return forking.servers_for(launches, server_job, timeout=timeout, log=self.log, progress=self.progress)

    def _places(self) -> list[tuple[Node, dict[str, str]]]:
        """Each rank's node, and what `deepspeed`, `torchrun` or `srun` would tell it of its place."""
        task, first, places = self.task, self.nodes[0], []
        port, spreader = first.free_port(), self.command_variables.get(SPREADER)
        in_slurm = "SLURM_JOB_ID" in self.environment.site.variables or spreader == "srun"
        for rank in range(task.world):
            node, local = divmod(rank, task.ranks)
            place = {"RANK": rank, "LOCAL_RANK": local, "WORLD_SIZE": task.world, "MASTER_PORT": port}
            place |= {"GROUP_RANK": node, "CROSS_RANK": node, "CROSS_SIZE": task.nodes}
            place |= {"GROUP_WORLD_SIZE": task.nodes, "ROLE_RANK": rank, "ROLE_WORLD_SIZE": task.world}
            place |= dict.fromkeys(LOCAL_SIZES, task.ranks)
            if in_slurm:
                place |= {"SLURM_PROCID": rank, "SLURM_LOCALID": local, "SLURM_NTASKS": task.world}
                place |= {"SLURM_NODEID": node, "SLURM_NNODES": task.nodes, "SLURM_NTASKS_PER_NODE": task.ranks}
            texts = {name: str(value) for name, value in place.items()}
            if spreader in ("mpirun", "mpiexec"):
                texts |= of_mpirun(rank, local, task.world, task.ranks)
            places.append((self.nodes[node], {**texts, "MASTER_ADDR": first.address}))
        return places

    def row(self, ending: Ending) -> Row:
        """The row for how a job ended, with the versions that it really imported."""
        facts = ending.states[0].facts
        row = Row.of(self.task.key, ending.status, phase=ending.phase, error=ending.error, **facts)
        remarks = [remark for state in ending.states for remark in state.remarks] + Topic.REMARKS.entries(ending.folder)
        row = row.changed(
            cause=ending.cause or cause_of(ending.error),
            remarks="; ".join(dict.fromkeys(map(one_line, remarks))),
            discarded=some([one_line(action) for action in sorted(self.discarded)], DISCARDS_SHOWN),
        )
        if fix := libraries.fix_for(row, self.environment.folder, self.variables(self.scratch)):
            return row.changed(status="error", error=one_line(f"{fix}. It said: {row.error}"))
        if row.cause == "no device" and not self.task.devices:
            return row.changed(status="error")
        starved = row.status == "failed" and row.cause == "memory"
        if starved and (others := "; ".join(filter(None, (node.other_jobs() for node in self.nodes)))):
            return row.changed(status="error", error=one_line(f"{others}. It said: {row.error}"))
        for column, package in PACKAGES.items():
            ran, installed = facts.get(column), self.environment.versions.get(package)
            if ran and installed and _release(ran) != _release(installed):
                error = f"{package} {ran} was imported in place of the installed {installed}; check PYTHONPATH"
                return row.changed(status="error", phase="import", error=error)
        return row

    def imported(self, ending: Ending) -> list[Input]:
        digests = {Path(path): digest for state in ending.states for path, digest in state.imports.items()}
        return file_inputs(self.task.name, self.task.matrix.root, digests)


def probe_command(environment: Environment, folder: Path) -> list[str]:
    """The command that runs the job file in `folder`."""
    return [str(environment.python), str(probe_folder() / "launch.py"), str(folder / "job.json")]


def _hash_seed(job: Job, rank: int) -> str:
    """Python orders a set otherwise in every process. So does each rank here, and a resumed run, but repeatably."""
    if (users := os.environ.get(HASH_SEED, "")).isdigit():
        return users
    if isinstance(job, CommandJob):
        return str(UNUSUAL_HASH_SEED)
    if not isinstance(job, TrainingJob) or (isinstance(job, ModuleJob) and job.builtin):
        return "0"
    # A resumed rank takes its neighbour's, for which a fork server is there already.
    return str((rank + 1) % max(job.ranks, 2) if RESUMED in job.changes else rank)


def _release(version: str) -> list[str]:
    return re.findall(r"\d+", version)[:3]
