"""The commands `doctor`, `ci`, `init`, `schema` and `clean`."""

import os
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from zeromatrix.base import interrupts
from zeromatrix.base.errors import Exit, UsageError
from zeromatrix.base.files import cache_folder, shown, write_whole
from zeromatrix.base.git import repository
from zeromatrix.base.text import counted, one_line
from zeromatrix.cells.project import Project
from zeromatrix.cli.common import Json, Names, load_project, open_terminal, print_json
from zeromatrix.cli.training_options import AFTER_DASHES

if TYPE_CHECKING:
    from zeromatrix.ci.provider import Provider


def doctor(
    context: typer.Context,
    names: Names = None,
    self_test: Annotated[
        bool, typer.Option("--self-test", help="See whether zeromatrix tells correct trainings from faulty ones here.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Say what this machine can run and how to fix the rest, without downloading anything.

    Example: zeromatrix doctor xpu-zero3
    """
    if self_test:
        if names:
            raise UsageError("--self-test takes no names; it uses the active environment")
        _self_test(context, as_json)
    project = load_project(context)
    from zeromatrix.actions import doctor

    found = doctor.diagnose(project, names or [])
    if as_json:
        print_json([asdict(each) for each in found])
    else:
        open_terminal().table(
            ["what", "status", "detail"], [[each.subject, (each.status,) * 2, one_line(each.text)] for each in found]
        )
    raise typer.Exit(doctor.exit_code(found))


def _self_test(context: typer.Context, as_json: bool) -> NoReturn:
    from zeromatrix.actions.self_test import self_test

    with interrupts.deferred():
        found = self_test(open_terminal(to_stderr=True), context.obj.results)
    if as_json:
        print_json(asdict(found))
        raise typer.Exit(found.exit_code)
    terminal = open_terminal()
    terminal.table(
        ["training", "status", "verdict", "detail"],
        [[one.training, (one.status,) * 2, one.verdict, one_line(one.detail)] for one in found.trainings],
    )
    tells = {Exit.PASSED: "tells", Exit.FAILED: "does not tell"}.get(found.exit_code, "was not shown to tell")
    packages = " and ".join(f"{name} {version}" for name, version in sorted(found.packages.items()))
    terminal.say(f"On {found.accelerator} with {packages}, zeromatrix {tells} these trainings apart.", "bold")
    raise typer.Exit(found.exit_code)


def ci(
    context: typer.Context,
    write: Annotated[bool, typer.Option("--write", help="Write .github/workflows/zeromatrix.yml.")] = False,
    gitlab: Annotated[bool, typer.Option("--gitlab", help="With --write: .gitlab/zeromatrix.yml instead.")] = False,
    changed_since: Annotated[
        str | None, typer.Option(metavar="REF", help="Only jobs whose paths have changed.")
    ] = None,
    hosted_only: Annotated[bool, typer.Option("--hosted-only", help="Leave out self-hosted jobs.")] = False,
    github_output: Annotated[bool, typer.Option("--github-output", help="Also set the step's outputs.")] = False,
    plan_file: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write those outputs here.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The job matrix is always JSON.")] = False,
) -> None:
    """Print the CI job matrix as JSON, or write a GitHub Actions workflow or a GitLab file.

    Example: zeromatrix ci --write
    """
    project = load_project(context)
    from zeromatrix.ci import jobs
    from zeromatrix.ci.github import GitHub
    from zeromatrix.ci.gitlab import GitLab

    if write:
        _write_workflow(project, GitLab if gitlab else GitHub, as_json)
        return
    if gitlab:
        raise UsageError("--gitlab goes with --write; the job matrix is the same for every provider")
    chosen = [job for job in jobs.jobs(project) if not (hosted_only and job.self_hosted)]
    chosen = jobs.changed_since(project, chosen, changed_since, [GitHub.path, GitLab.path]) if changed_since else chosen
    print_json({"include": [job.as_json() for job in chosen]}, verbatim=True)
    if github_output and "GITHUB_OUTPUT" not in os.environ:
        raise UsageError("--github-output needs GITHUB_OUTPUT, which GitHub Actions sets")
    if github_output:
        with open(os.environ["GITHUB_OUTPUT"], "a", encoding="utf-8") as file:
            file.write(jobs.plan_text(project, chosen, changed_since))
    if plan_file:
        write_whole(plan_file, jobs.plan_text(project, chosen, changed_since))


def _write_workflow(project: Project, kind: "type[Provider]", as_json: bool) -> None:
    from zeromatrix.ci.origin import Origin, origin
    from zeromatrix.ci.provider import MARK

    root, terminal = repository(project.root), open_terminal(as_json)
    stated = project.matrix.file.ci and project.matrix.file.ci.install
    install = Origin(stated, True) if stated else origin(root)
    path, provider = root / kind.path, kind(project, root, install.requirement)
    if path.exists() and not path.read_bytes().startswith(MARK.encode()):
        raise UsageError(f"{shown(path)} was not written by zeromatrix; move it away first")
    write_whole(path, provider.render())
    for line in (f"Wrote {shown(path)}", *provider.advice()):
        terminal.say(line)
    if not install.portable:
        advice = "set ci.install in matrix.yaml to a git or wheel URL that the runners can reach"
        terminal.say(
            f"warning: it installs zeromatrix from {install.requirement}, on this machine; {advice}", "warning"
        )
    if as_json:
        print_json({"workflow": str(path)})


def init(
    context: typer.Context,
    stray: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND]", help="The line that starts your training.")
    ] = None,
) -> None:
    """Write a matrix.yaml for the training that is here, and a noxfile. Files that exist are left alone.

    Example: zeromatrix init -- torchrun --nproc-per-node 8 train.py --deepspeed ds.json
    """
    from zeromatrix.actions.init.training import discover
    from zeromatrix.actions.init.writing import as_workload, init, remarks

    terminal, matrix = open_terminal(), context.obj.matrix
    found = discover(matrix.parent.resolve(), [*(stray or []), *context.meta[AFTER_DASHES]])
    for path, written in init(matrix, found).items():
        terminal.say(f"Wrote {path}" if written else f"Kept {path}, which exists")
        for line in remarks(found) if written and path == matrix else ():
            terminal.say(f"  {line}")
        if not written and path == matrix and found.training and not found.training.script:
            terminal.say(f"  Add to it:\n{textwrap.indent(as_workload(found.training), '    ')}")
        if not written and path.name == "noxfile.py" and path.is_file() and b"zeromatrix" not in path.read_bytes():
            terminal.say("  Add to it:\n    from zeromatrix.sessions import register\n    register(__file__)")
    terminal.say("Next: `zeromatrix doctor` says what can run here, and `nox` runs it.")


def schema() -> None:
    """Print the JSON schema of matrix.yaml, for editors.

    Example: zeromatrix schema > matrix.schema.json
    """
    from zeromatrix.actions.init.writing import json_schema

    print(json_schema(), end="")


def clean(
    context: typer.Context,
    everything: Annotated[
        bool, typer.Option("--all", help="Remove every idle environment, and the downloads.")
    ] = False,
    older_than: Annotated[
        float | None, typer.Option(metavar="DAYS", min=0, help="Remove environments idle for this long.")
    ] = None,
    keep_runs: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Remove all but each row's newest N runs.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the cache's disk use, and free it on request. An environment in use is never removed.

    Example: zeromatrix clean --older-than 30 --keep-runs 20
    """
    from zeromatrix.actions import clean
    from zeromatrix.pages.publish import publish

    terminal, pruned = open_terminal(as_json), []
    if keep_runs:
        project = load_project(context)
        pruned = clean.prune_runs(project, keep_runs)
        publish(project)
        terminal.say(f"Removed {counted(len(pruned), 'run folder')}.")
    removing = everything or older_than is not None
    before = clean.disk_use(cache_folder())
    entries = clean.environments(0 if everything else older_than)
    if everything:
        clean.free_downloads(any(entry.state == "in use" for entry in entries))
    after = clean.disk_use(cache_folder()) if removing else before
    if entries:
        rows = [
            [each.key, each.stack, f"{each.idle_days:.0f}", f"{each.size / 2**30:.2f}", each.state] for each in entries
        ]
        terminal.table(["environment", "stack", "idle days", "GB", "state"], rows)
    freed = (
        f"{max(0, before - after) / 2**30:.2f} GB were freed" if removing else "free it with --older-than DAYS or --all"
    )
    terminal.say(f"{cache_folder()} takes {after / 2**30:.2f} GB; {freed}.")
    if as_json:
        print_json(
            {
                "cache": str(cache_folder()),
                "bytes": after,
                "environments": [asdict(each) for each in entries],
                "removed_runs": pruned,
            }
        )
