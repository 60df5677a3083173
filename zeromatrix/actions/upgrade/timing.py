"""For `gates.time`: OLD and NEW take turns. These runs are not stored, as a time holds only beside its neighbours."""

import statistics
from dataclasses import replace

from zeromatrix.actions.task_run import Installing, TaskRun
from zeromatrix.base import interrupts
from zeromatrix.base.log import Log
from zeromatrix.experiments.spec import Side
from zeromatrix.experiments.upgrade import Upgrade
from zeromatrix.pages import names
from zeromatrix.pages.terminal import Terminal
from zeromatrix.verdict import cost
from zeromatrix.verdict.facts import Turns
from zeromatrix.verdict.verdict import Verdict


def timed_verdict(upgrade: Upgrade, side: Side, terminal: Terminal, *, explains: bool) -> Verdict:
    verdict, limit = upgrade.verdict(side, explains=explains), upgrade.gates.time
    if limit == "off" or not verdict.comparisons:
        return verdict
    turns = _in_turns(upgrade.old, side, limit, terminal)
    pair = replace(verdict.pairs[0], turns=turns)
    return replace(verdict, pairs=[pair]).adding(cost.time_findings(pair, turns, limit))


def _in_turns(old: Side, new: Side, limit: float, terminal: Terminal) -> Turns:
    times: tuple[list[float], list[float]] = [], []
    while not cost.is_decided(Turns(*times), limit):
        for side, medians in zip((old, new), times, strict=True):
            name = names.run(side.task.key, side.task.stack.trial)
            with terminal.progress(f"{name}, timing {len(medians) + 1}") as progress:
                result = TaskRun(side.project, side.task, Installing(), Log(), progress).run()
            interrupts.check()
            if not (seconds := cost.settled_seconds(result)):
                return Turns([], [])
            medians.append(statistics.median(seconds))
    return Turns(*times)
