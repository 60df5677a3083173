"""The environment variables that a stack's processes get."""

import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

from zeromatrix.base.errors import CouldNotTell, Unavailable
from zeromatrix.base.git import repository
from zeromatrix.base.process import last_line
from zeromatrix.base.secrets import expand, remember_variables
from zeromatrix.environment.pythons import image_advice
from zeromatrix.model.accelerators import ACCELERATORS
from zeromatrix.tasks.stack import Stack

# These change what is measured, so they count only where matrix.yaml sets them.
MEASUREMENT_PREFIXES = ("TORCHDYNAMO_", "TORCH_DYNAMO_", "TORCH_COMPILE", "TORCH_LOGS", "TORCHINDUCTOR_", "PYTEST_")
NEVER_PASSED = {
    *("DS_ACCELERATOR", "VIRTUAL_ENV", "OMP_NUM_THREADS", "PYTHONHOME", "PYTHONOPTIMIZE", "PYTHONDONTWRITEBYTECODE"),
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_SIZE", "CROSS_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("MPI_LOCALRANKID", "MPI_LOCALNRANKS", "HLS_MODULE_ID"),
}
# Under srun or mpirun these give zeromatrix's own place, which every rank would take for its own.
LAUNCHER_PREFIXES = ("PMI_", "PMIX_", "OMPI_COMM_WORLD_", "MV2_COMM_WORLD_", "PALS_", "TORCHELASTIC_")
# Of what a command sets on its way to the launcher, these belong to its shell, or are the cell's to set.
NOT_FOR_RANKS = re.compile(
    r"_|SHLVL|(OLD)?PWD|PS1|BASH_\w+.*|TMPDIR|CONDA_\w+|VIRTUAL_ENV\w*|(GROUP|NODE|CROSS)_RANK|LOCAL_WORLD_SIZE"
    r"|TORCH_EXTENSIONS_DIR|TRITON_CACHE_DIR|TORCHINDUCTOR_CACHE_DIR|PYTHONPYCACHEPREFIX|SLURM_\w+"
)
# Before each command, prints the file that it stands in, as an entry without a name.
LIST_SOURCED = r"""exec 9>&1; set -T; trap '{ printf "=%s\0" "${BASH_SOURCE[0]-}" >&9; } 2>/dev/null || :' DEBUG"""


def host_variables(stack: Stack, root: Path, to_run: bool = True) -> tuple[dict[str, str], list[Path]]:
    """The user's variables after the set-up script, less what must not leak in; and the project's files in it."""
    # Installing needs the script only to find a host's packages.
    script = stack.setup_script(root) if to_run or stack.inherit is not None else None
    variables, files = _sourced(stack, script) if script else (dict(os.environ), [])
    remember_variables(variables)
    dropped = (*MEASUREMENT_PREFIXES, *LAUNCHER_PREFIXES, *(["PYTHON"] if stack.inherit is None else []))
    kept = {
        name: value for name, value in variables.items() if name not in NEVER_PASSED and not name.startswith(dropped)
    }
    own = [file for file in files if file.is_relative_to(repository(root))]
    return kept if stack.inherit is not None else {**kept, "PYTHONNOUSERSITE": "1"}, own


def is_for_ranks(name: str) -> bool:
    """Whether the ranks get a variable that their command has set. Their devices are those that the cell has leased."""
    chooses_devices = any(name in each.visibility_names for each in ACCELERATORS.values())
    is_ours = name in NEVER_PASSED or name.startswith(LAUNCHER_PREFIXES) or NOT_FOR_RANKS.fullmatch(name)
    return not (chooses_devices or is_ours)


def _sourced(stack: Stack, script: Path) -> tuple[dict[str, str], list[Path]]:
    if not script.is_file():
        raise Unavailable(f"the set-up script {script} is missing; {image_advice(stack)}")
    # No arguments may reach the script; oneAPI's reads them, and returns 3 where it has run before.
    shell = f'{LIST_SOURCED}; source "$0" >&2 || [ -n "$SETVARS_COMPLETED" ] || exit 1; exec env -0'
    try:
        done = subprocess.run(["bash", "-c", shell, script], stdin=subprocess.DEVNULL, capture_output=True, timeout=300)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CouldNotTell(f"the set-up script {script} could not run: {error}") from error
    if done.returncode or not done.stdout:
        raise CouldNotTell(f"the set-up script {script} failed: {last_line(done.stderr.decode(errors='replace'))}")
    entries = list(filter(None, os.fsdecode(done.stdout).split("\0")))
    files = {Path(os.path.abspath(entry[1:])) for entry in entries if entry.startswith("=")}
    variables = dict(entry.partition("=")[::2] for entry in entries if not entry.startswith("="))
    return variables, sorted(filter(Path.is_file, files))


def compiler(variables: Mapping[str, str]) -> str:
    """The C++ compiler's program. `CXX` may hold arguments too, and a blank one counts as unset."""
    return next(iter(variables.get("CXX", "").split()), "c++")


def with_settings(variables: Mapping[str, str], settings: Mapping[str, str | None]) -> dict[str, str]:
    """matrix.yaml's `env` on top of `variables`; null unsets."""
    merged = {**variables, **{name: value and expand(value, variables) for name, value in settings.items()}}
    kept = {name: value for name, value in merged.items() if value is not None}
    remember_variables(kept)
    return kept
