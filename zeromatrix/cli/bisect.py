"""The `bisect` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from zeromatrix.base import interrupts
from zeromatrix.base.errors import Exit, Interrupted, UsageError
from zeromatrix.base.text import counted
from zeromatrix.cli.common import (
    Json,
    Workloads,
    load_project,
    open_terminal,
    print_json,
)
from zeromatrix.model.records import ROW_COLUMNS

if TYPE_CHECKING:
    from zeromatrix.actions.bisect import Bisection
    from zeromatrix.pages.terminal import Terminal


def bisect(
    context: typer.Context,
    cell: Annotated[str, typer.Argument(help="One session.")],
    package: Annotated[str, typer.Argument(help="A package, or the path of its checkout.")],
    good: Annotated[str, typer.Argument(help="A version or commit that is good.")],
    bad: Annotated[str, typer.Argument(help="A version or commit that is bad.")],
    scan: Annotated[bool, typer.Option("--scan", help="Run every version, and print each one's result.")] = False,
    repo: Annotated[Path | None, typer.Option(metavar="DIR", help="Walk the commits of this checkout.")] = None,
    workloads: Workloads = None,
    as_json: Json = False,
) -> None:
    """Find the first version of PACKAGE that shows BAD's symptom, with the rest of the stack held fixed.

    Example: zeromatrix bisect 'cpu-zero2(torch2.3)' deepspeed 0.17.4 0.18.2
    """
    project = load_project(context)
    sessions = project.select([cell])
    if len(sessions) > 1:
        raise UsageError(f"{cell} is {len(sessions)} sessions; name one, such as {sessions[0].name!r}")
    project.check_workloads(workloads or [])
    if not project.tasks(sessions[0], workloads or []):
        raise UsageError(f"no workload runs in {cell}; see --workload, and the workloads' `stages`")
    from zeromatrix.actions import bisect
    from zeromatrix.actions.run_maker import RunMaker, command_runs
    from zeromatrix.pages.publish import publish

    terminal = open_terminal(as_json)
    with interrupts.deferred():
        versions = bisect.candidates(project, sessions[0], package, good, bad, repo)
        terminal.say(f"{counted(len(versions), 'version')} from {versions[0].label} to {versions[-1].label}")
        try:
            with command_runs(RunMaker(terminal)) as (runs, _):
                bisection = bisect.search(
                    versions, bisect.Ladder(project, sessions[0], workloads or [], runs, terminal), scan=scan
                )
        except Interrupted as interrupt:
            raise Interrupted(f"{interrupt}; the same command goes on from what was measured") from None
        finally:
            publish(project)
    _show_bisection(terminal, package, bisection)
    if as_json:
        ladder = [
            {
                "version": rung.version,
                "judgement": rung.judgement,
                "why": rung.why,
                "rows": [result.row.model_dump(include={*ROW_COLUMNS, "base_definition"}) for result in rung.results],
            }
            for rung in bisection.ladder
        ]
        answer = {name: getattr(bisection, name) for name in ("first_bad", "last_good", "not_judged", "problem")}
        print_json({**answer, "ladder": ladder})
    raise typer.Exit(Exit.UNKNOWN if bisection.problem else Exit.PASSED)


def _show_bisection(terminal: "Terminal", package: str, bisection: "Bisection") -> None:
    from zeromatrix.pages.summary import cell_text

    terminal.say()
    terminal.table(
        [package, "judgement", "result"],
        [[rung.version, (rung.judgement,) * 2, "; ".join(map(cell_text, rung.results))] for rung in bisection.ladder],
    )
    terminal.say()
    for rung in bisection.ladder:
        if rung.judgement == "not judged":
            terminal.say(f"{rung.version} could not be judged: {rung.why}", "not judged")
    if bisection.problem:
        terminal.say(f"No answer: {bisection.problem}", "could-not-tell")
        return
    why = next(rung.why for rung in bisection.ladder if rung.version == bisection.first_bad)
    terminal.say(f"Last good: {bisection.last_good}", "good")
    terminal.say(f"First bad: {bisection.first_bad}: {why}", "bad")
    if bisection.suspects:
        terminal.say(f"The fault may already be in {', '.join(bisection.suspects)}.")
