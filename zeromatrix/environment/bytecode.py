"""Shares bytecode between environments, as uv shares the sources.

Compiling all of torch takes longer than several cells, and a copy for each stack would outweigh the stack.
So Python compiles what it imports, and a new environment links to what an older one has compiled.
"""

import contextlib
import os
import struct
from pathlib import Path

from zeromatrix.environment import compiled
from zeromatrix.environment.cache import Environment, homes
from zeromatrix.environment.install import site_packages

MARK = "bytecode-shared"


def share(environment: Environment) -> None:
    """Does its work once, before the environment's first use."""
    mark = environment.folder / MARK
    if mark.exists():
        return
    target = site_packages(environment.folder)
    donors = [site_packages(found.parent) for home in homes() for found in home.glob(f"*/{MARK}")]
    # The newest environment has the most: the bytecode that it got from others, and its own.
    donors = sorted(
        (donor for donor in donors if donor.parent.name == target.parent.name), key=_first_used, reverse=True
    )
    checked = set()
    for package in filter(Path.is_dir, target.iterdir()):
        init = Path(package.name, "__init__.py")
        with contextlib.suppress(OSError):  # `clean` may be removing the donor
            twins = (donor for donor in donors if (donor / package.name / "__pycache__").is_dir())
            donor = next((twin for twin in twins if _same(twin / init, target / init)), None)
            if donor and donor not in checked:
                compiled.drop_damaged(donor.parents[2])
                checked.add(donor)
            if donor:
                _link(donor / package.name, package)
    mark.touch()


def keep(environment: Environment, diverted: Path) -> None:
    """Takes in what a run has compiled of the environment's own sources. The run can change no file there itself."""
    real = environment.folder.resolve()
    mirror = diverted / real.relative_to("/")
    for compiled_file in mirror.glob("lib/**/__pycache__/*.pyc"):
        target = real / compiled_file.relative_to(mirror)
        source = f"{compiled_file.name.partition('.')[0]}.py"
        with contextlib.suppress(OSError):  # it only saves time
            is_patched = os.path.lexists(compiled_file.parents[1] / source)
            if not is_patched and _is_compiled_from(compiled_file, target.parents[1] / source):
                target.parent.mkdir(exist_ok=True)
                compiled_file.replace(target)


def _is_compiled_from(compiled_file: Path, source: Path) -> bool:
    """By the flags, the time and the size that follow a .pyc file's magic number."""
    status = source.stat()
    with compiled_file.open("rb") as opened:
        return opened.read(16)[4:] == struct.pack("<III", 0, int(status.st_mtime) & 0xFFFFFFFF, status.st_size)


def _first_used(donor: Path) -> float:
    try:
        return (donor.parents[2] / MARK).stat().st_mtime
    except OSError:
        return 0.0


def _same(left: Path | str, right: Path | str) -> bool:
    try:
        return os.path.samefile(left, right)
    except OSError:
        return False


def _link(donor: Path, target: Path) -> None:
    # Python checks each file against its source's size and time, and corrects its path on import.
    for folder, _, files in os.walk(donor):
        if os.path.basename(folder) == "__pycache__":
            twin = target / os.path.relpath(folder, donor)
            twin.mkdir(exist_ok=True)
            for file in files:
                with contextlib.suppress(FileExistsError):
                    os.link(os.path.join(folder, file), twin / file)
