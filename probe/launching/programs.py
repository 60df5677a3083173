"""The programs that a followed command, or a rank, finds first on PATH.

Those that would install, end other jobs, or start work where the probe can't follow, have a stand-in. For a command,
the stack's own programs also take the place of any other environment's.
"""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from zeromatrix.protocol.launching import SPREADER, of_mpirun

from ..sandbox.journal import Journal
from ..sandbox.readers import fetches_for_git
from . import following

SPREADERS = ("srun", "mpirun", "mpiexec")
INSTALLERS = ("pip", "pip3", "uv", "poetry", "pdm", "conda", "mamba", "micromamba")
INSTALLING = {"install", "uninstall", "sync", "add", "remove", "create", "update", "venv", "activate", "deactivate"}
# Their options whose value may be a program's name too, as in `srun -J test` or `uv run --with accelerate`.
_OF_SRUN = (
    *("-J", "--job-name", "-p", "--partition", "-A", "--account", "-q", "--qos", "-C", "--constraint", "--comment"),
    *("-w", "--nodelist", "-x", "--exclude", "-M", "--clusters", "--reservation", "--container-name", "--mpi"),
    *("-o", "--output", "-e", "--error", "-D", "--chdir", "--prolog", "--epilog", "--task-prolog", "--task-epilog"),
)
_OF_MPI = (
    *("-H", "-host", "--host", "-hosts", "-f", "-hostfile", "--hostfile", "-machinefile", "--machinefile"),
    *("-map-by", "--map-by", "-rank-by", "--rank-by", "-bind-to", "--bind-to", "-wdir", "--wdir"),
    *("-launcher", "-bootstrap", "plm_rsh_agent", "plm"),
)
_OF_INSTALLERS = (
    *("-n", "--name", "-p", "--prefix", "--python", "--cwd", "--directory", "--project", "--package"),
    *("-w", "--with", "--extra", "--group", "--only-group", "--no-group"),
)
TAKING_A_NAME = {"srun": _OF_SRUN, "mpirun": _OF_MPI, "mpiexec": _OF_MPI, **dict.fromkeys(INSTALLERS, _OF_INSTALLERS)}
REMOTE = (
    *("ssh", "scp", "pdsh", "sbatch", "salloc", "ray", "sky"),
    *("docker", "podman", "apptainer", "singularity", "kubectl"),
)
# A script may begin by ending an earlier job. These would find the user's real one, or the probe in its place.
KILLERS = ("pkill", "killall", "fuser", "scancel")
# A rank gets these even where the machine has none. Libraries look for the others to learn where they run.
ALWAYS_THERE = (*KILLERS, "sbatch")
ASKING_THE_VERSION = (["--version"], ["-V"], ["version"])
# In the job's folder.
PROGRAMS, SOURCED = "programs", "sourced"
# Before each of bash's commands: undoes what `activate` or `export PYTHONPATH=` has done to ours, and notes the file.
BASH_START = r"""
zeromatrix_keep() {{
  case ${{PATH-}} in {programs}:*) ;; *) PATH={programs}:${{PATH-}} ;; esac
  {keep_python_path}
  [ "$1" = "${{zeromatrix_file-}}" ] || printf '%s\0' "$PWD" "$1" >> {sourced}
  zeromatrix_file=$1
}}
set -T
trap '{{ zeromatrix_keep "${{BASH_SOURCE[0]-}}" "$_"; }} 2>/dev/null || :' DEBUG
"""
KEEP_PYTHON_PATH = (
    'case ${{PYTHONPATH-}} in {0} | {0}:*) ;; *) export PYTHONPATH={0}"${{PYTHONPATH:+:$PYTHONPATH}}" ;; esac'
).format(shlex.quote(following.STARTUP))


def is_python_script(file: Path) -> bool:
    if not (file.is_file() and os.access(file, os.R_OK)):
        return False
    with file.open("rb") as opened:
        first, _, rest = opened.read(1024).partition(b"\n")
    # An installer starts a script through sh where the path of its Python is long, or has a space.
    return first.startswith(b"#!") and (b"python" in first or rest.startswith(b"'''exec'"))


def _stand_ins(names: Sequence[str]) -> dict[str, list[str]]:
    return {name: ["-c", f"import {__name__} as it; it.stand_in()", name] for name in names}


def _write_programs(programs: Path, python_arguments: Mapping[str, list[str]], mark: str) -> None:
    """They find their job even where the caller has given them no variables."""
    programs.mkdir(exist_ok=True)
    start = f"#!/bin/sh\nexport {following.VARIABLE}={shlex.quote(mark)}\n{KEEP_PYTHON_PATH}\n"
    for name, words in python_arguments.items():
        with open(os.open(programs / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o755), "wb") as file:
            file.write(os.fsencode(f'{start}exec {shlex.join([sys.executable, *words])} "$@"\n'))


def provide_for_a_rank(folder: Path, rank: int) -> dict[str, str]:
    """Writes the stand-ins into the job's folder, and gives the variable with which the rank finds them."""
    programs = folder / f"{PROGRAMS}{rank}"
    names = [name for name in (*SPREADERS, *INSTALLERS, *REMOTE) if shutil.which(name)]
    _write_programs(programs, _stand_ins([*names, *ALWAYS_THERE]), os.environ[following.VARIABLE])
    return {"PATH": os.pathsep.join([str(programs), *os.get_exec_path()])}


def provide(folder: Path, stacks_own: Sequence[str], mark: str) -> dict[str, str]:
    """Writes a command's programs into the job's folder, and gives the variables with which it finds them."""
    programs = folder / PROGRAMS
    scripts = (file for each in reversed(stacks_own) for file in Path(each).glob("*") if is_python_script(file))
    arguments = {file.name: [str(file)] for file in scripts}
    arguments |= {name: [] for name in ("python", "python3", "python{}.{}".format(*sys.version_info))}
    _write_programs(programs, arguments | _stand_ins([*SPREADERS, *INSTALLERS, *KILLERS, *REMOTE]), mark)
    places = {"programs": shlex.quote(str(programs)), "sourced": shlex.quote(str(folder / SOURCED))}
    own = f". {shlex.quote(os.environ['BASH_ENV'])}" if os.environ.get("BASH_ENV") else ""
    (folder / "bash_start").write_bytes(
        os.fsencode(own + BASH_START.format(**places, keep_python_path=KEEP_PYTHON_PATH))
    )
    return {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "BASH_ENV": str(folder / "bash_start")}


def sourced(folder: Path) -> Iterator[str]:
    """The shell scripts that bash has run."""
    entries = os.fsdecode((folder / SOURCED).read_bytes()).split("\0") if (folder / SOURCED).exists() else []
    paths = (os.path.abspath(os.path.join(place, name)) for place, name in zip(entries[::2], entries[1::2]))
    return (path for path in paths if os.path.isfile(path) and not Path(path).is_relative_to(folder))


def skips_install(journal: Journal, name: str, arguments: Sequence[str]) -> bool:
    verbs = [word for word in arguments if not word.startswith("-")][:2]
    if not INSTALLING.intersection(verbs):
        return False
    verb = next(word for word in verbs if word in INSTALLING)
    journal.remark(f"the command's `{name} {verb}` was skipped, as a run installs nothing")
    return True


def _run_here(name: str, arguments: Sequence[str]) -> None:
    """Runs once what follows the options."""
    for at, word in enumerate(arguments):
        options = arguments[:at]
        if options and options[-1] in TAKING_A_NAME[name]:
            continue
        is_for_python = word.endswith(".py") or (name == "uv" and word == "-m")
        if is_for_python or shutil.which(word):
            words = ["python", *arguments[at:]] if is_for_python else list(arguments[at:])
            os.execvpe(words[0], words, {**os.environ, **(_first_place(name, options) if name in SPREADERS else {})})


def _number(options: Sequence[str], *names: str) -> int:
    """The value of the first of these options; 0 if there is none."""
    words = [part for word in options for part in word.split("=", 1)]
    return next((int(after) for word, after in zip(words, words[1:]) if word in names and after.isdigit()), 0)


def _first_place(name: str, options: Sequence[str]) -> dict[str, str]:
    on_each_node = _number(options, "--ntasks-per-node", "-npernode", "--npernode", "-ppn")
    nodes = _number(options, "-N", "--nodes") if name == "srun" else 0
    ranks = _number(options, "-np", "-n", "--ntasks") or on_each_node * (nodes or 1)
    place = dict.fromkeys(("RANK", "LOCAL_RANK", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0")
    if name != "srun":
        place |= of_mpirun(0, 0, ranks or 1, on_each_node or ranks or 1)
    return place | {SPREADER: name} | ({"WORLD_SIZE": str(ranks)} if ranks > 1 else {})


def _run_the_real_one(folder: Path, name: str, arguments: Sequence[str]) -> None:
    """Returns if the machine has none."""
    others = [entry for entry in os.get_exec_path() if Path(entry).parent != folder]
    if real := shutil.which(name, path=os.pathsep.join(others)):
        os.execv(real, [real, *arguments])


def stand_in() -> None:
    _, name, *arguments = sys.argv
    found = following.own_job()
    assert found is not None
    reporter = found[1]
    journal = Journal(reporter.folder)
    if arguments in ASKING_THE_VERSION or (name == "ssh" and fetches_for_git(arguments)):
        _run_the_real_one(reporter.folder, name, arguments)
    elif name in SPREADERS or (name in INSTALLERS and arguments[:1] == ["run"]):
        _run_here(name, arguments[name in INSTALLERS :])
        reporter.abort(f"no program was found among the arguments of `{name}`; name the command that it runs")
    elif name in KILLERS:
        journal.discarded(f"`{shlex.join([name, *arguments])}`")
    elif name in REMOTE:
        reporter.abort(
            f"stopped before `{name}`, which would run elsewhere, unguarded; name the command that it would start"
        )
    elif not skips_install(journal, name, arguments):
        _run_the_real_one(reporter.folder, name, arguments)
