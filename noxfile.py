# /// script
# requires-python = ">=3.10"
# dependencies = [
#   "filelock>=3.15", "hjson>=3.1", "jinja2>=3.1", "junitparser>=4", "nox>=2026.10.20", "packaging>=26", "pandas>=2.1",
#   "pip>=22", "platformdirs>=4", "psutil>=5.9", "pydantic>=2.10", "python-discovery>=1.9", "pyyaml>=6", "rich>=13.7",
#   "tomli>=2; python_version < '3.11'", "tomli-w>=1", "typer>=0.16", "uv>=0.13",
# ]
# ///
"""The sessions of matrix.yaml, and the project's own chores."""

import sys
from pathlib import Path
from typing import Any

import nox

sys.path.insert(0, str(Path(__file__).resolve().parent))

from zeromatrix.sessions import register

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
