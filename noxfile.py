# /// script
# requires-python = ">=3.10"
# dependencies = ["nox>=2026.10.20"]
# ///
"""The sessions of matrix.yaml, and the project's own chores."""

import inspect
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import nox
from nox._cli import check_dependencies

ROOT = Path(__file__).resolve().parent


def restart_with(dependencies: list[str]) -> None:
    """In an environment of their own. Listed above, nox would do that too, with all of pip's output at every start."""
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
        # nox has already left the folder in which it was started, and only its loader knows that one.
        callers = (caller.frame.f_locals for caller in inspect.stack(0))
        os.chdir(next(each["global_config"].invoked_from for each in callers if "global_config" in each))
        os.execv(python, [str(python), "-m", "nox", *sys.argv[1:]])


if not check_dependencies(needed := nox.project.load_toml(ROOT / "pyproject.toml")["project"]["dependencies"]):
    restart_with(needed)

sys.path.insert(0, str(ROOT))

from zeromatrix.sessions import register  # noqa: E402

register(__file__)

# Not uv: it would ignore the user's pip configuration.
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
    session.run("pytest", "-n", "auto", "--maxprocesses=4", "--full", "--no-preload", *session.posargs)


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
    """Write the JSON schema and the workflows again."""
    install(session)
    session.run("python", "-m", "tests.generated")


@nox.session(**chore)
def releases(session: nox.Session) -> None:
    """Run the features suite over DeepSpeed's releases, and write docs/releases.md."""
    install(session)
    session.run("python", "-m", "releases", *session.posargs)


@nox.session(**chore)
def bench(session: nox.Session) -> None:
    """Time zeromatrix against the plain CI recipe; see docs/performance.md."""
    install(session)
    session.run("python", "-m", "bench", *session.posargs)
