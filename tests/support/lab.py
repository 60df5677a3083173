"""The real experiments, on runs whose traces are made up."""

import functools
import tempfile
from dataclasses import replace
from pathlib import Path

from tests.support.rows import bare_result
from tests.support.traces import STEPS, Run, usual_trace
from tests.support.workspace import Workspace
from zeromatrix.actions import parity_row
from zeromatrix.actions.bisect import Ladder
from zeromatrix.base.log import Log
from zeromatrix.experiments.experiment import Experiment
from zeromatrix.experiments.judge import judge
from zeromatrix.experiments.parity_answer import ParityAnswer
from zeromatrix.experiments.runs import Runs
from zeromatrix.experiments.spec import RunSpec, Side, StoredSide
from zeromatrix.experiments.upgrade import Upgrade
from zeromatrix.kinds.parity import ParityTask
from zeromatrix.matrix.schema import Gates
from zeromatrix.model.records import Result, Row
from zeromatrix.protocol import changes as switches
from zeromatrix.store.merge import Merged
from zeromatrix.verdict.verdict import joined

SCRATCH = tempfile.TemporaryDirectory()
MICRO, ACCUMULATION = 2, 4
SPLIT_SCRIPT = f"train.py {{micro_batch={MICRO}}} {{accumulation={ACCUMULATION}}}"
# What each switch does to a correct training.
USUAL = {
    switches.PERTURBED: lambda run: replace(run, noise=0.01 if run.dtype == "bfloat16" else 3e-5, rounding="nudged"),
    switches.NO_DROPOUT: lambda run: replace(run, draws=0),
    switches.FP32: lambda run: replace(run, dtype="float32", noise=0.0),
    switches.RESUMED: lambda run: replace(run, steps=range(4, STEPS + 1)),
}


def result(*args, **keys):
    """Of a correct training, with the figures and checks that are given."""
    return bare_result(*args, **keys)._replace(trace=usual_trace())


@functools.cache
def _project(script, restart, stage, ranks):
    work = Workspace(Path(tempfile.mkdtemp(dir=SCRATCH.name)))
    work.write("train.py", "")
    workload = {"script": script, **({"restart": restart} if restart else {})}
    work.matrix({"one": ["torch"]}, workloads={"mlp": workload}, stages=[stage], ranks=ranks, steps=STEPS)
    return work.project


def side(script="train.py", restart="", stage=2, ranks=1):
    project = _project(script, restart, stage, ranks)
    return Side(project, project.tasks(project.sessions[0])[0])


def made(training, changes, **ways):
    """That training with these changes. Each of `ways` stands in for what a switch usually does."""
    for switch in changes.switches:
        if isinstance(training, Run):
            training = (ways.get(switch.replace("-", "_")) or USUAL.get(switch, lambda run: run))(training)
    return training


class Lab:
    """`train` gets a side and a run's changes, and gives a `Run`, a result, or None for a run that can't be made."""

    def __init__(self, train):
        self._train, self.asked = train, []
        self.runs = Runs(self._make, Path(SCRATCH.name))

    def _make(self, order):
        task = order.task
        self.asked.append((order.side, task.changes))
        training = self._train(order.side, task.changes)
        if training is None:
            return Result(Row.of(order.side.task.key, "skipped")), {}
        result = training.result() if isinstance(training, Run) else training
        return result.with_row(stage=task.stage, ranks=task.world), {}

    def upgrade(self, old, new, gates=None, **options):
        upgrade = Upgrade(
            old_run=RunSpec(old, saves=True), new_side=new, runs=self.runs, gates=Gates(**gates or {}), **options
        )
        return joined([upgrade.verdict(new, explains=True)])

    def stored(self, side):
        """As `compare` and `bisect` find it."""
        (result,) = self.runs.get(RunSpec(side))
        return RunSpec(StoredSide(result, Merged(side.project.results), lambda: side))

    def compare(self, old, new, gates=None):
        experiment = Experiment(reference=self.stored(old), candidate=self.stored(new))
        return joined([judge(experiment, self.runs, Gates(**gates or {}))])

    def parity(self, side, only=(), allowed=()):
        task = ParityTask.of(side.task, only=tuple(only), allowed=tuple(allowed))
        row = parity_row.derive(side.project, task, RunSpec(side, saves=True), self.runs, Log())
        return ParityAnswer([row.result], outcomes={(task.key, name): axis for name, axis in row.axes.items()})


class StoredLadder(Ladder):
    """`run_of` gives each version's stored run, in place of installing it."""

    def __init__(self, run_of, runs):
        self._run_of, self._runs, self._gates, self.asked = run_of, runs, {"mlp": Gates()}, {}

    def _measured(self, version):
        if version not in self.asked:
            self.asked[version] = {"mlp": self._run_of(version)}
        return self.asked[version]


def judged(new, old=None, gates=None, lacking=(), in_upgrade=True, **ways):
    """The verdict on two trainings or results, and the control runs that it asked for.

    `ways` are as in `made`, and may begin with `old_` or `new_`.
    """
    old = old or (Run(dtype=new.dtype) if isinstance(new, Run) else result())
    sides = {side(): ("old", old), side(): ("new", new)}

    def name(side, changes):
        return "+".join([sides[side][0], *changes.switches])

    def train(side, changes):
        role, training = sides[side]
        if changes and not isinstance(training, Run):
            training = Run()
        own = {way.removeprefix(f"{role}_"): change for way, change in ways.items()}
        return None if name(side, changes) in lacking else made(training, changes, **own)

    lab = Lab(train)
    verdict = (lab.upgrade if in_upgrade else lab.compare)(*sides, gates)
    controls = [(side, changes) for side, changes in lab.asked if changes.switches and not changes.settings]
    return verdict, [name(side, changes) for side, changes in controls if switches.FINISHING not in changes]


def verdict(*args, **keys):
    return judged(*args, **keys)[0]
