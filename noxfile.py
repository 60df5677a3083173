# /// script
# requires-python = ">=3.10"
# dependencies = ["nox>=2026.10.20"]
# ///
"""The sessions of matrix.yaml, and the project's own chores."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import nox
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))

from zeromatrix.base.nox_internals import invocation  # noqa: E402


def is_met(dependency: str) -> bool:
    wanted = Requirement(dependency)
    found = [each.version for each in metadata.distributions(name=wanted.name)][:1]
    return bool(wanted.marker and not wanted.marker.evaluate()) or any(wanted.specifier.filter(found, prereleases=True))


def restart_with(dependencies: list[str]) -> None:
    """Starts nox again in an environment that has them. nox's script mode prints pip's output at every start."""
    folder = ROOT / ".nox" / "_zeromatrix"
    python, installed, wanted = folder / "bin" / "python", folder / "installed", repr([sys.version, *dependencies])
    if not (python.exists() and installed.exists() and installed.read_text() == wanted):
        print("Installing zeromatrix's own dependencies into .nox; this happens once.", file=sys.stderr)
        for command in (
            [sys.executable, "-m", "virtualenv", "--quiet", "--clear", str(folder)],
            [str(python), "-I", "-m", "pip", "install", "-qq", *dependencies],
        ):
            if code := subprocess.run(command, stdout=sys.stderr, check=False).returncode:
                sys.exit(code)
        installed.write_text(wanted)
    if Path(sys.prefix) != folder:
        if started := invocation():
            os.chdir(started.folder)
        os.execv(python, [str(python), "-m", "nox", *sys.argv[1:]])


needed = nox.project.load_toml(ROOT / "pyproject.toml")["project"]["dependencies"]
if not all(map(is_met, needed)):
    restart_with(needed)

from zeromatrix.sessions import register  # noqa: E402

register(__file__)

# virtualenv installs with pip, and so follows the user's pip configuration.
chore: dict[str, Any] = {"venv_backend": "virtualenv", "reuse_venv": True, "default": False}


def install(session: nox.Session, *groups: str) -> None:
    session.install(
        "--quiet", "-e", ".", *nox.project.dependency_groups(nox.project.load_toml("pyproject.toml"), *groups)
    )


@nox.session(**chore)
def tests(session: nox.Session) -> None:
    """The tests, with real cells on torch2.13; `-- --no-real` leaves those out."""
    install(session, "test")
    session.run("pytest", "-n", "auto", "--maxprocesses=4", *session.posargs)


@nox.session(name="tests-full", **chore)
def tests_full(session: nox.Session) -> None:
    """The tests, with every real CPU stack and the release ladders."""
    install(session, "test")
    session.run(
        "pytest", "-n", "auto", "--maxprocesses=4", "--dist=worksteal", "--full", "--no-preload", *session.posargs
    )


@nox.session(**chore)
def lint(session: nox.Session) -> None:
    """ruff, mypy and the import rules."""
    install(session, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session(**chore)
def generate(session: nox.Session) -> None:
    """Write the JSON schema, the workflows and docs/releases.md again."""
    install(session)
    session.run("python", "-m", "tests.generated")


@nox.session(**chore)
def releases(session: nox.Session) -> None:
    """Add DeepSpeed's new releases to the catalogue of known faults."""
    install(session)
    session.run("python", "-m", "releases", *session.posargs)


@nox.session(**chore)
def bench(session: nox.Session) -> None:
    """Time zeromatrix against the plain CI recipe; see docs/performance.md."""
    install(session, "test")  # for the tests' stand-in accelerator
    session.run("python", "-m", "bench", *session.posargs)
