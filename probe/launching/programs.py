"""The programs that a followed command finds first on PATH.

The stack's own take the place of any other environment's. Those that would install, end other jobs, or start the
training where the probe can't follow, have a stand-in.
"""

from __future__ import annotations

import json
import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from zeromatrix.protocol.launching import Followed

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
# A script may begin by ending an earlier job, and that may be the user's real one.
KILLERS = ("kill", "pkill", "killall", "fuser", "scancel")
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
enable -n kill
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


def provide(folder: Path, stacks_own: Sequence[str]) -> dict[str, str]:
    """Writes the programs into the job's folder, and gives the variables with which a command finds them."""
    programs = folder / PROGRAMS
    programs.mkdir()
    scripts = (file for each in reversed(stacks_own) for file in Path(each).glob("*") if is_python_script(file))
    arguments = {file.name: [str(file)] for file in scripts}
    arguments |= {name: [] for name in ("python", "python3", "python{}.{}".format(*sys.version_info))}
    arguments |= {
        name: ["-c", f"import {__name__} as it; it.stand_in()", name]
        for name in (*SPREADERS, *INSTALLERS, *KILLERS, *REMOTE)
    }
    for name, words in arguments.items():
        text = f'#!/bin/sh\n{KEEP_PYTHON_PATH}\nexec {shlex.join([sys.executable, *words])} "$@"\n'
        (programs / name).write_bytes(os.fsencode(text))
        (programs / name).chmod(0o755)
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


def skips_install(folder: Path, name: str, arguments: Sequence[str]) -> bool:
    verbs = [word for word in arguments if not word.startswith("-")][:2]
    if not INSTALLING.intersection(verbs):
        return False
    verb = next(word for word in verbs if word in INSTALLING)
    _remark(folder, f"the command's `{name} {verb}` was skipped, as the stack says what is installed")
    return True


def _remark(folder: Path, text: str) -> None:
    with (folder / following.REMARKS).open("a", encoding="utf-8") as remarks:
        print(text, file=remarks)


def _kill(folder: Path, name: str, arguments: Sequence[str]) -> None:
    """Only `kill` is carried out, and only on the command's own processes."""
    own = {process.name for process, _ in following.descendants(os.environ[following.VARIABLE])}
    options, targets = (arguments[:1], arguments[1:]) if "".join(arguments[:1]).startswith("-") else ([], arguments)
    if name == "kill" and (options == ["-0"] or own.issuperset(targets)):
        os.execv("/bin/sh", ["sh", "-c", 'kill "$@"', "sh", *arguments])
    _remark(folder, f"the command's `{name}` was skipped, as it may end another job")


def _run_here(name: str, arguments: Sequence[str]) -> None:
    """Runs once what follows the options."""
    for at, word in enumerate(arguments):
        options = arguments[:at]
        if options and options[-1] in TAKING_A_NAME[name]:
            continue
        is_for_python = word.endswith(".py") or (name == "uv" and word == "-m")
        if is_for_python or shutil.which(word):
            words = ["python"] * is_for_python + list(arguments[at:])
            os.execvpe(words[0], words, {**os.environ, **(_first_place(options) if name in SPREADERS else {})})


def _first_place(options: Sequence[str]) -> dict[str, str]:
    ranks = next((after for word, after in zip(options, options[1:]) if word in ("-np", "-n", "--ntasks")), "")
    ranks = next((word.partition("=")[2] for word in options if word.startswith("--ntasks=")), ranks)
    place = dict.fromkeys(("RANK", "LOCAL_RANK", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0")
    return place | ({"WORLD_SIZE": ranks} if ranks.isdigit() and ranks != "1" else {})


def stand_in() -> None:
    _, name, *arguments = sys.argv
    folder = Path(json.loads(os.environ[following.VARIABLE])["folder"])
    if name in SPREADERS or (name in INSTALLERS and arguments[:1] == ["run"]):
        _run_here(name, arguments[name in INSTALLERS :])
        message = f"no program was found among the arguments of `{name}`; name the command that it runs"
    elif name in KILLERS:
        _kill(folder, name, arguments)
        return
    elif name in INSTALLERS:
        others = [each for each in os.get_exec_path() if each != str(folder / PROGRAMS)]
        if not skips_install(folder, name, arguments) and (real := shutil.which(name, path=os.pathsep.join(others))):
            os.execv(real, [real, *arguments])
        return
    else:
        message = f"stopped before `{name}`, which would run elsewhere, unguarded; name the command that it would start"
    following.tell(folder, Followed(stop=message))
    following.wait_to_be_killed()
