"""The shared libraries and modules that an environment brings, and what the machine can hide or lack of them."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from zeromatrix.environment.install import site_packages
from zeromatrix.model.records import Row

SEARCH_PATH = "LD_LIBRARY_PATH"
# The errors that come of loading another build of a library.
WRONG_LIBRARY = re.compile(r"undefined symbol|version [`'][^']+' not found|no version information|sees no \w+ device")
FIXES = {
    r"No module named 'pkg_resources'": "setuptools no longer has pkg_resources: add `setuptools<81` to `install`",
    r"No module named '(setuptools|distutils)": "the environment lacks setuptools: add it to `install`",
    r"\S+: cannot open shared object file": (
        f"a library is not on this machine's {SEARCH_PATH}: run in the stack's image, or add its folder through "
        "`setup_script` or `env`"
    ),
    r"version [`'](GLIBC|GLIBCXX|CXXABI)_[\d.]+' not found": (
        "this machine's C or C++ library is too old for the stack: run in its image, or on a newer system"
    ),
    r"cannot enable executable stack": (
        "this machine's glibc refuses a library of the stack: set `GLIBC_TUNABLES: glibc.rtld.execstack=2` under `env`"
    ),
}


def _has_sycl(folder: Path) -> bool:
    return any((folder / "lib").glob("libsycl.so*"))


def variables_of(folder: Path) -> dict[str, str]:
    return {"CCL_ROOT": str(folder)} if _has_sycl(folder) else {}


def own_first(folder: Path, variables: Mapping[str, str]) -> dict[str, str]:
    """oneAPI puts its own SYCL runtime on the path, and torch's wheel works only with the one that came with it."""
    if not _has_sycl(folder):
        return dict(variables)
    return {**variables, SEARCH_PATH: os.pathsep.join(filter(None, [str(folder / "lib"), variables.get(SEARCH_PATH)]))}


def fix_for(row: Row, folder: Path, variables: Mapping[str, str]) -> str:
    """How to fix a failure that is the environment's and not the stack's; nothing for any other."""
    if row.status != "failed" and row.cause != "no device":
        return ""
    if WRONG_LIBRARY.search(row.error) and (hiding := next(_hiding(folder, variables), None)):
        return (
            f"{hiding[1]} hides the stack's own {hiding[1].name}: take it out of {hiding[0]}, or unset that under `env`"
        )
    # Once the stack has loaded, what is missing is the workload's.
    if row.deepspeed or (row.torch and row.phase != "import"):
        return ""
    return next((advice for pattern, advice in FIXES.items() if re.search(pattern, row.error)), "")


def _hiding(folder: Path, variables: Mapping[str, str]) -> Iterator[tuple[str, Path]]:
    """Each variable with a file from outside that is loaded in place of one of the environment's."""
    places = [folder / "lib", *(lib for depth in ("*", "*/*") for lib in site_packages(folder).glob(f"{depth}/lib"))]
    library_names = {file.name for place in places for file in place.glob("lib*.so*")}
    preloaded = [Path(name) for name in re.findall(r"[^\s:]+", variables.get("LD_PRELOAD", ""))]
    searched = [Path(name) for name in variables.get(SEARCH_PATH, "").split(os.pathsep) if name]
    candidates = [("LD_PRELOAD", file) for file in preloaded]
    candidates += [(SEARCH_PATH, file) for place in searched for file in sorted(place.glob("lib*.so*"))]
    for variable, file in candidates:
        if file.name in library_names:
            library_names.remove(file.name)  # the loader takes the first
            if not file.is_relative_to(folder):
                yield variable, file
