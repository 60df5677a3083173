"""`accept` and `check`: the present results against the committed baseline."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from zeromatrix.base.errors import CouldNotTell, StackFault
from zeromatrix.cells.project import Project
from zeromatrix.model.records import Key
from zeromatrix.store.merge import Merged, merge
from zeromatrix.verdict import baseline
from zeromatrix.verdict.facts import Facts, Pair
from zeromatrix.verdict.rules import objections
from zeromatrix.verdict.verdict import Verdict, joined


def _sides(
    project: Project, merged: Merged, names: Sequence[str]
) -> tuple[dict[Key, Facts], dict[Key, Facts], set[str]]:
    chosen = {session.name for session in project.select(names)} if names else set()
    present = {
        key: Facts.of(result)
        for key, result in merged.results.items()
        if not result.row.trial and result.row.status != "skipped" and (not names or key.session in chosen)
    }
    return baseline.accepted(project), present, chosen


def gated(project: Project, pairs: Sequence[Pair]) -> list[Pair]:
    """Gives each pair the gates that matrix.yaml has for its new side."""
    tasks = {task.key: task for task in project.all_tasks()}
    with_gates = []
    for pair in pairs:
        task = next(
            (tasks[side.row.base_key] for side in (pair.new, pair.old) if side and side.row.base_key in tasks), None
        )
        with_gates.append(replace(pair, gates=task.gates()) if task else pair)
    return with_gates


def check(project: Project, names: Sequence[str] = (), merged: Merged | None = None) -> Verdict:
    """Named sessions must have a result, and the baseline's other rows are left out."""
    merged = merged or merge(project, project.select(names) if names else ())
    accepted, present, chosen = _sides(project, merged, names)
    keys = present.keys() | {key for key in accepted if not names or key.session in chosen}
    pairs = [Pair(key, accepted.get(key), present.get(key)) for key in sorted(keys, key=lambda key: key.order)]
    return against_baseline(gated(project, pairs))


def against_baseline(pairs: Sequence[Pair]) -> Verdict:
    """A baseline is what the user has accepted, and keeps no trace. So only the rules on rows apply."""
    names = ("the baseline", "this matrix")
    return joined([Verdict([pair]).adding(objections(pair, names)).gated(pair.gates) for pair in pairs])


@dataclass(frozen=True)
class Accepted:
    written: list[Key]
    kept: list[Key]
    dropped: list[Key]


def accept(project: Project, names: Sequence[str] = ()) -> Accepted:
    merged = merge(project)
    accepted, present, _ = _sides(project, merged, names)
    rows = [facts.row for facts in present.values()]
    if refused := [row for row in rows if row.status in ("failed", "error")]:
        listing = "".join(f"\n  {row.key}: {row.status}: {row.error}" for row in refused)
        error = StackFault if any(row.status == "failed" for row in refused) else CouldNotTell
        raise error(f"nothing was accepted; rerun these, list them as known failures, or name other sessions:{listing}")
    if not present:
        raise CouldNotTell("nothing was accepted: no cell has run")
    defined = {task.key for task in project.all_tasks()}
    kept = {key: facts for key, facts in accepted.items() if key in defined and key not in present}
    baseline.write(baseline.path_of(project), kept | present)
    return Accepted(list(present), list(kept), [key for key in accepted if key not in defined])
