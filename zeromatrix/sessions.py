"""The nox front: `register(__file__)` in a noxfile adds a session for each cell and suite, and `report`."""

import argparse
import atexit
import concurrent.futures.thread  # noqa: F401  (pandas needs it, and it can't be imported at exit)
import os
import secrets
import shlex
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import nox

from zeromatrix.base import interrupts, nox_internals, process
from zeromatrix.base.errors import Exit, UsageError, ZeromatrixError
from zeromatrix.base.files import shown
from zeromatrix.base.secrets import remember_variables
from zeromatrix.base.text import printable
from zeromatrix.cells.project import Project
from zeromatrix.model.records import Row
from zeromatrix.tasks.task import Session

# Under `nox -j` each session runs in a nox of its own; these tell it about the one that started it.
LEDGER, STARTED, NAMED = "ZEROMATRIX_NOX_LEDGER", "ZEROMATRIX_NOX_STARTED", "ZEROMATRIX_NOX_NAMED"
PARENT = "ZEROMATRIX_NOX_PARENT"
REPORTED = "reported"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(
            f"{message}; after `--` a cell takes --workload NAME, --with REQUIREMENT, --refresh and --resume"
        )


def register(noxfile: str | Path, matrix: str | Path = "matrix.yaml", results: str | Path | None = None) -> None:
    """`matrix` and `results` are relative to the noxfile."""
    folder = Path(noxfile).resolve().parent
    remember_variables(os.environ)
    try:
        project = Project.load(shown(folder / matrix), folder / results if results else None)
    except ZeromatrixError as error:
        print(f"zeromatrix: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
    started = nox_internals.invocation()
    if started and started.is_worker:
        process.die_with(int(os.environ.get(PARENT, os.getppid())))
    elif started:
        ledger = Path(tempfile.gettempdir(), f"zeromatrix-nox-{secrets.token_hex(8)}")
        named = "1" if started.names_sessions else ""
        os.environ.update({LEDGER: str(ledger), STARTED: str(time.time()), NAMED: named, PARENT: str(os.getpid())})
        atexit.register(_finish, project, ledger, Path(noxfile).resolve(), started.folder, os.getpid())

    families: dict[str, list[Session]] = {}
    for session in project.sessions:
        families.setdefault(session.family, []).append(session)
    defaults = []
    for family, members in families.items():
        _register_family(project, family, members)
        marked = [member.name for member in members if member.default]
        defaults += [family] if len(marked) == len(members) else marked  # nox matches each name against all
    nox.options.sessions = [*(nox.options.sessions or []), *defaults]

    @nox.session(name="report", venv_backend="none", default=False)
    def report(session: nox.Session) -> None:
        """Merge the run folders and show the matrix."""
        from zeromatrix.actions.report import report_exit_code
        from zeromatrix.pages.publish import publish

        try:
            merged = publish(project)
        except (ZeromatrixError, OSError) as error:
            session.error(printable(str(error)))
        _append([REPORTED])  # the table is printed once, at the end
        if report_exit_code(merged) != Exit.PASSED:
            session.error("the matrix has a failure or an error, or is empty")


def _register_family(project: Project, family: str, members: Sequence[Session]) -> None:
    by_stack = {member.stack.name: member for member in members}

    def run(session: nox.Session, stack: str) -> None:
        _run(project, by_stack[stack], session)

    run.__doc__ = members[0].description
    nox.session(name=family, venv_backend="none", allow_parallel=True, default=False)(
        nox.parametrize("stack", list(by_stack), ids=list(by_stack))(run)
    )


def _run(project: Project, cell: Session, session: nox.Session) -> None:
    from zeromatrix.actions import run
    from zeromatrix.pages.terminal import Terminal, in_ci

    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--workload", dest="workloads", action="append", default=[])
    parser.add_argument("--with", dest="swaps", action="append", default=[])
    parser.add_argument("--refresh", action="store_true")
    parser.add_argument("--resume", action="store_true")
    started = nox_internals.invocation()
    assert started is not None
    try:
        options = run.Options(
            **vars(parser.parse_args(session.posargs)),
            install_only=started.install_only,
            no_install=started.no_install,
            required=in_ci() and bool(os.environ[NAMED]),
            started=float(os.environ[STARTED]),
            typed_in=Path(session.invoked_from),
        )
        planned = run.plan(project, [cell], options)[0]
        with interrupts.deferred():
            rows = run.run_plan(project, planned, options, Terminal())
            _append([row.model_dump_json() for row in rows])
            interrupted = interrupts.requested()
    except (ZeromatrixError, OSError) as error:
        session.error(printable(str(error)))
    if interrupted:
        raise KeyboardInterrupt
    if bad := [row for row in rows if row.status in ("failed", "error")]:
        session.error(f"{bad[0].status}{f' in {bad[0].phase}' if bad[0].phase else ''}")
    if run.outcome(rows, options) != Exit.PASSED:
        session.skip(rows[0].error if rows else run.NO_WORKLOAD)


def _append(lines: Sequence[str]) -> None:
    with open(os.environ[LEDGER], "a", encoding="utf-8") as file:
        file.write("".join(f"{line}\n" for line in lines))


def _command(noxfile: Path) -> str:
    return "nox" if noxfile == Path.cwd() / "noxfile.py" else shlex.join(["nox", "-f", shown(noxfile)])


def _finish(project: Project, ledger: Path, noxfile: Path, typed_in: str, pid: int) -> None:
    """At nox's exit: it has no hook after the last session that also works with -j or after a failure."""
    if os.getpid() != pid or not ledger.exists():
        return
    lines = ledger.read_text("utf-8").split("\n")[:-1]
    ledger.unlink()
    if not lines:
        return
    from zeromatrix.actions.report import finish
    from zeromatrix.pages.terminal import Terminal

    rows = [Row.model_validate_json(line) for line in lines if line != REPORTED]
    try:
        os.chdir(typed_in)  # the commands that it prints are for that folder
        finish(project, rows, Terminal(), _command(noxfile), show_anyway=REPORTED in lines)
    except (ZeromatrixError, OSError) as error:
        Terminal(to_stderr=True).say(f"zeromatrix: the matrix could not be written: {error}")
        os._exit(Exit.UNKNOWN)
