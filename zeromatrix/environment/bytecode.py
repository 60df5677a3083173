"""Shares bytecode between environments, as uv shares the sources.

Compiling all of torch takes longer than several cells, and a copy for each stack would outweigh the stack.
So Python compiles what it imports, and a new environment links to what an older one has compiled.
"""

import contextlib
import os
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
