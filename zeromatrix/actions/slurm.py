"""Sends sessions to Slurm, a job each, and gathers what they store in the shared results folder."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from zeromatrix.actions.recording import say_result, store
from zeromatrix.actions.run import Options, SessionPlan
from zeromatrix.actions.task_run import described
from zeromatrix.base import interrupts
from zeromatrix.base.errors import CouldNotTell
from zeromatrix.base.files import cache_folder
from zeromatrix.base.log import Log
from zeromatrix.base.process import last_line
from zeromatrix.base.text import one_line
from zeromatrix.cells.definition import Definitions
from zeromatrix.cells.project import Project
from zeromatrix.model.records import Result, Row
from zeromatrix.pages.terminal import Terminal
from zeromatrix.store import runs

ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
    "LOST",
}
# These would hide a job from squeue or scancel, or change what sbatch answers.
USERS_OWN_DEFAULTS = ("SQUEUE_", "SCANCEL_", "SBATCH_WAIT", "SBATCH_ARRAY_INX")
SHOW_CONFIG = ("scontrol", "show", "config")
FIRST_POLL, SLOWEST_POLL = 0.5, 10.0
# How long the controller may be silent, and how long a network file system may take to show a new folder.
OUTAGE_SECONDS, VISIBLE_SECONDS = 600, 60


@dataclass
class Submission:
    plan: SessionPlan
    start: runs.Start = field(default_factory=runs.Start)
    id: str = ""
    # Empty for the cluster that Slurm's commands ask by default.
    cluster: str = ""
    state: str = "PENDING"
    reason: str = ""
    polled: float = 0


def _slurm(*command: str, cluster: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [*command, f"--clusters={cluster}"] if cluster else list(command),
        env={name: value for name, value in os.environ.items() if not name.startswith(USERS_OWN_DEFAULTS)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        start_new_session=True,  # Ctrl-C must not end sbatch between submitting a job and naming it
    )


def _submit(project: Project, job: Submission, options: Options) -> str:
    """Gives Slurm's refusal, if any."""
    submitted = _slurm(*sbatch_arguments(project, job, options))
    named = re.search(r"^(\d+)(?:;(\S+))?\s*$", submitted.stdout, re.MULTILINE)
    if submitted.returncode or not named:
        return f"Slurm refused the job: {submitted.stderr or submitted.stdout}"
    job.id, cluster = named[1], named[2]
    # Only a cluster with an accounting database can be asked by name, so the default one never is.
    if cluster and not re.search(rf"(?mi)^ClusterName\s*= {re.escape(cluster)}$", _slurm(*SHOW_CONFIG).stdout):
        job.cluster = cluster
    return ""


def sbatch_arguments(project: Project, job: Submission, options: Options) -> list[str]:
    session, tasks = job.plan.session, job.plan.tasks
    stack, slurm = session.stack, session.stack.slurm
    devices, nodes = max(task.devices for task in tasks), max(task.nodes for task in tasks)
    settings = {
        "job-name": session.name,
        "output": str(_output(project, job)).replace("%", "%%"),
        "nodes": nodes,
        "ntasks-per-node": 1 if nodes > 1 else None,
        "cpus-per-task": max(task.ranks for task in tasks),
        "partition": slurm.partition,
        "gres": slurm.gres or (devices and stack.accelerator.gres and f"{stack.accelerator.gres}:{devices}"),
        "time": slurm.time,
    }
    command = ["env", f"ZEROMATRIX_CACHE={cache_folder()}", sys.executable, "-m", "zeromatrix"]
    command += ["--matrix", str(project.matrix.path), "--results", str(project.results), "run"]
    command += [session.base.name, "--run-id", job.start.id]
    command += dict.fromkeys(f"--workload={task.key.cell.workload}" for task in tasks if not task.key.cell.is_suite)
    command += [f"--with={swap.text}" for swap in options.requirements]
    flags = {"--no-install": options.no_install, "--refresh": options.refresh}
    command += [flag for flag, given in flags.items() if given]
    return [
        *("sbatch", "--parsable", "--no-requeue"),
        *(f"--{name}={value}" for name, value in settings.items() if value),
        *(slurm.options or []),
        f"--wrap=exec {shlex.join(command)}",
    ]


def _output(project: Project, job: Submission) -> Path:
    return project.results / "runs" / f".slurm-{job.start.id}.log"


def run_on_slurm(project: Project, plans: Sequence[SessionPlan], options: Options, terminal: Terminal) -> list[Row]:
    if not shutil.which("sbatch"):
        raise CouldNotTell("sbatch is not on PATH; run this on a login node of the cluster")
    (project.results / "runs").mkdir(parents=True, exist_ok=True)
    rows = [row for planned in plans for row in planned.kept]
    waiting: list[Submission] = []
    try:
        with terminal.progress("Slurm") as progress:
            for job in (
                Submission(planned, runs.Start.beginning(project.results)) for planned in plans if planned.tasks
            ):
                interrupts.check()
                if refusal := _submit(project, job, options):
                    rows += _gather(project, job, refusal, terminal)
                    continue
                waiting.append(job)
                terminal.say(f"{job.plan.session.name}: submitted as job {job.id}")
            pause, answered = FIRST_POLL, time.monotonic()
            while waiting:
                interrupts.pause(pause)
                pause = min(pause * 1.1, SLOWEST_POLL)
                if False not in {_poll(cluster, jobs) for cluster, jobs in _by_cluster(waiting).items()}:
                    answered = time.monotonic()
                elif time.monotonic() - answered > OUTAGE_SECONDS:
                    raise CouldNotTell(f"Slurm has not answered for {OUTAGE_SECONDS} s")
                for job in [job for job in waiting if job.state in ENDED]:
                    waiting.remove(job)
                    reason = f" ({job.reason})" if job.reason not in ("", "None") else ""
                    rows += _gather(project, job, f"Slurm job {job.id} ended as {job.state}{reason}", terminal)
                states = Counter(
                    f"{job.state.lower()} ({job.reason})" if job.state == "PENDING" else job.state.lower()
                    for job in waiting
                )
                progress(", ".join(f"{count} {state}" for state, count in sorted(states.items())) or "done")
    except CouldNotTell as stop:
        cause = str(stop)
    else:
        return rows
    finally:
        for cluster, jobs in _by_cluster(waiting).items():
            _slurm("scancel", *(job.id for job in jobs), cluster=cluster)
    return rows + [
        row for job in waiting for row in _gather(project, job, f"Slurm job {job.id} was cancelled: {cause}", terminal)
    ]


def _by_cluster(jobs: Sequence[Submission]) -> dict[str, list[Submission]]:
    return {cluster: [job for job in jobs if job.cluster == cluster] for cluster in {job.cluster for job in jobs}}


def _poll(cluster: str, jobs: Sequence[Submission]) -> bool:
    """Whether Slurm answered. It lists all the user's jobs, as squeue fails for an id that it has forgotten."""
    every_job = ["--all", "--states=all", f"--user={os.getuid()}"]
    listed = _slurm("squeue", "--noheader", *every_job, "--format=%i|%T|%r", cluster=cluster)
    if listed.returncode:
        return False
    states = {line.split("|")[0]: line.split("|", 2)[1:] for line in listed.stdout.splitlines() if line.count("|") >= 2}
    for job in jobs:
        job.state, job.reason = states.get(job.id, ("LOST", "Slurm no longer knows it"))
        job.polled = time.monotonic()
    return True


def _stored(project: Project, job: Submission) -> list[Result]:
    # A job whose row is `failed` or `error` ends as FAILED, and has stored it all the same.
    deadline = job.polled + (VISIBLE_SECONDS if job.state in ("COMPLETED", "FAILED") else 0)
    while True:
        for run in map(runs.read, (project.results / "runs").glob(f"[0-9]*-{job.start.id}")):
            if isinstance(run, runs.Run):  # its files may show later than the folder
                return [run.result(row) for row in run.rows]
        if time.monotonic() > deadline or interrupts.requested():
            return []
        time.sleep(1)


def _gather(project: Project, job: Submission, cause: str, terminal: Terminal) -> list[Row]:
    """What the job stored, and an `error` row for each task that it didn't."""
    results = _stored(project, job)
    log, output = Log(), _output(project, job)
    if output.exists():
        log.write(output.read_text(errors="replace"))
        if job.state == "FAILED":
            cause += f": {last_line(log.text())}"
    log.write(cause)
    definitions, done = Definitions(project), {result.row.workload for result in results}
    lost = [
        described(Result(Row.of(task.key, "error", error=one_line(cause))), task, definitions)
        for task in job.plan.tasks
        if task.name not in done
    ]
    for result in (*results, *lost):
        say_result(terminal, result)
    # Dated at the submission, so that the job's own run is the newer one, however late it shows.
    start = replace(job.start, id=runs.new_id())
    rows = [result.row for result in results] + (store(project, start, lost, {}, log, terminal) if lost else [])
    output.unlink(missing_ok=True)
    return rows
