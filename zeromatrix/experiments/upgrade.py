"""The experiments of `upgrade`: OLD against NEW, the axes that say which is right, and NEW on OLD's checkpoint."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

from zeromatrix.axes.table import RELOAD
from zeromatrix.comparison.excuses import Fix, verified_fixes
from zeromatrix.comparison.reach import THE_LATER_STEPS
from zeromatrix.comparison.statements import Link
from zeromatrix.comparison.trace import opened
from zeromatrix.experiments import ending
from zeromatrix.experiments.attempt import AxisResult
from zeromatrix.experiments.experiment import Experiment, Role
from zeromatrix.experiments.judge import judge
from zeromatrix.experiments.parity import judge_axes
from zeromatrix.experiments.runs import Runs
from zeromatrix.experiments.side_by_side import runs_at_once
from zeromatrix.experiments.spec import Measured, RunSpec, Side
from zeromatrix.matrix.schema import Gates
from zeromatrix.protocol.changes import NO_CHANGES, Changes
from zeromatrix.protocol.checks import ENDING
from zeromatrix.verdict.facts import RESTART, Finding, Unchecked
from zeromatrix.verdict.verdict import Verdict

COMPUTING = ("stage", "accumulation", "ranks", "checkpointing", "kernels", "precision", "compile")
# For each kind of first difference, the axes that may say which side is right.
BEARING = {"start": ("stage",), "forward": ("kernels", "precision"), "loss": COMPUTING, "gradient": COMPUTING}
Axes = Mapping[str, AxisResult]


class Endings(NamedTuple):
    """What came of letting both sides finish."""

    statements: Sequence[Finding | Unchecked] = ()
    ran_every_step: bool = False


@dataclass(frozen=True, kw_only=True)
class Upgrade:
    """One stage and workload. Any side can take NEW's place, as the trials of a search do."""

    old_run: RunSpec
    new_side: Side
    runs: Runs
    gates: Gates
    has_two_commands: bool = False

    @property
    def old(self) -> Measured:
        return self.runs.measured(self.old_run)

    def measured(self, side: Side) -> Measured:
        return self.runs.measured(RunSpec(side, start=self.old_run))

    def verdict(self, side: Side, *, explains: bool, sought: Finding | None = None) -> Verdict:
        """With `explains`, a difference is traced to its module, and the axes are asked which side is right.

        A search gives the finding that it has `sought`. The scripts are then let finish only if that can show it.
        """
        experiment = Experiment(
            reference=self.old_run,
            candidate=RunSpec(side, start=self.old_run),
            may_differ_in_layout=self.has_two_commands,
            locates=explains,
        )
        verdict = judge(experiment, self.runs, self.gates)
        if explains:
            experiment, verdict = self._with_axes(experiment, verdict)
        at_once = min(runs_at_once(run.task, run.result) for run in (self.old, self.measured(side)))
        with ThreadPoolExecutor(at_once) as pool:
            restarted = pool.submit(self._with_restart, experiment, verdict)
            lets_finish = sought is None or sought.symptom[0] in (ENDING, RELOAD)
            endings = pool.submit(self._endings, experiment, verdict).result() if lets_finish else Endings()
        verdict = restarted.result().adding(endings.statements)
        if endings.ran_every_step:
            verdict = replace(
                verdict, unchecked=[limit for limit in verdict.unchecked if limit.what != THE_LATER_STEPS]
            )
        return verdict.gated(self.gates)

    def _endings(self, experiment: Experiment, verdict: Verdict) -> Endings:
        (pair,), comparison = verdict.pairs, verdict.comparison
        if not pair.trained or pair.trained[1].row.kind != "script":
            return Endings()
        why = self.old.task.why_no_ending or self.new_side.task.why_no_ending
        if not why and (verdict.of_part("training") != "go" or not comparison.evidence):
            why = "the measured steps have not passed"
        if why:
            return Endings([Unchecked(pair.key, what, why) for what in (ENDING, RELOAD)])
        fixes = [*verified_fixes(*pair.trained), *experiment.fixes]
        statements = list(ending.of_an_upgrade(replace(experiment, fixes=fixes), self.runs, self.gates))
        return Endings(statements, ending.ran_every_step(experiment, self.runs))

    def _with_axes(self, experiment: Experiment, verdict: Verdict) -> tuple[Experiment, Verdict]:
        (pair,), differences = verdict.pairs, verdict.comparison.differences
        names = BEARING.get(differences[0].kind, ()) if differences else ()
        if not (names and pair.trained) or any(side.row.phase == "numerics" for side in pair.trained):
            return experiment, verdict
        # OLD's weights would hide a fault in how NEW makes its own.
        new_alone = RunSpec(experiment.candidate.side, saves=self.old_run.saves)
        was, now = (judge_axes(names, run, self.runs, self.gates) for run in (self.old_run, new_alone))
        both = {name: (was[name].status, now[name].status) for name in was if name in now}
        fixed = {name: was[name] for name, statuses in both.items() if statuses == ("failed", "passed")}
        broken = [name for name, (before, after) in both.items() if after == "failed" and before != "failed"]
        if broken or not fixed:  # a NEW with a failure of its own has verified nothing
            return experiment, _saying_which_is_correct(verdict, both)
        fixes = [
            Fix(
                f"the axis `{name}`",
                Link.FORWARD,
                of_the_start=bool(axis.difference and axis.difference.kind == "start"),
            )
            for name, axis in fixed.items()
        ]
        experiment = replace(experiment, fixes=fixes)
        verdict = judge(experiment, self.runs, self.gates)
        return experiment, verdict.adding(self._beyond_the_fix(experiment, verdict, fixed))

    def _beyond_the_fix(self, experiment: Experiment, verdict: Verdict, fixed: Axes) -> Iterator[Finding]:
        """NEW trains as its simpler run does. So the fix is all that has changed only if that run is OLD's too."""
        changes = _where_old_is_correct(fixed)
        old = RunSpec(self.old_run.side, changes, origin=self.old_run)
        new = RunSpec(experiment.candidate.side, changes, start=old, origin=experiment.candidate)
        simpler = replace(experiment, reference=old, candidate=new, role=Role.VARIED, fixes=())
        axes = " and ".join(f"`{name}`" for name in fixed)
        for finding in judge(simpler, self.runs, self.gates).findings:
            if finding.level in ("no-go", "could-not-tell"):
                text = f"where both run without what OLD gets wrong on {axes}, {finding.text}"
                # It has no symptom: a search would hold each release to OLD as it is, and find the fix.
                yield replace(finding, key=verdict.pairs[0].key, text=text, symptom=())

    def _with_restart(self, experiment: Experiment, verdict: Verdict) -> Verdict:
        (pair,) = verdict.pairs
        if not (pair.trained and verdict.comparisons) or pair.trained[1].row.kind != "script":
            return verdict
        if why := self._why_no_restart(verdict):
            return verdict.adding([Unchecked(pair.key, RESTART, why)])
        fixes = [*verified_fixes(*pair.trained), *experiment.fixes]
        resumed = self._resumed(replace(experiment, fixes=fixes), experiment.candidate)
        if resumed.outcome == "go" and resumed.warnings:
            is_accepted = any(entry.axis == "restart" for entry in self.new_side.task.known_failures)
            warnings = [] if is_accepted else resumed.warnings
            return verdict.adding(replace(warning, key=pair.key, part="checkpoints") for warning in warnings)
        if resumed.outcome == "go":
            return replace(verdict, restarted=frozenset([pair.key]))
        known = []
        if resumed.outcome == "no-go":
            known = [finding.symptom for finding in self._resumed(replace(experiment, fixes=()), self.old_run).findings]
        findings = []
        for finding in resumed.ranked[:1]:
            text = f"resumed from OLD's checkpoint, {finding.text}"
            if already_there := bool(finding.symptom) and finding.symptom in known:
                text += "; this fault is already there when OLD resumes"
            findings.append(replace(finding, key=pair.key, text=text, part="checkpoints", already_there=already_there))
        return verdict.adding(findings)

    def _resumed(self, experiment: Experiment, run: RunSpec) -> Verdict:
        restart = replace(experiment, candidate=self.old_run.resumed_by(run), role=Role.RESUMED)
        return judge(restart, self.runs, self.gates)

    def _why_no_restart(self, verdict: Verdict) -> str:
        comparison, old = verdict.comparison, self.old
        if not self.old_run.saves:
            return "the `resume` check is turned off"
        if not verdict.pairs[0].same_cell:
            return "the two commands lay the training out otherwise, so a checkpoint of one is not meant for the other"
        if comparison.differences or comparison.doubts or not (comparison.evidence and old.result.trace):
            return "the uninterrupted runs are not the same training"
        header = opened(old.result.trace).header
        if header.saved_after or header.why_unsaved or old.task.section.restart:
            return ""
        if header.trainer and header.trainer.resumes_inside_epochs:
            return "it needs a run of at least two steps"
        if header.trainer:
            return "only the engine's state was tried, as Lightning saves between epochs, and none ended in time"
        return (
            "only the engine's state was tried; name the arguments that resume the script with `restart` or --restart"
        )


def _where_old_is_correct(fixed: Axes) -> Changes:
    """The variants of all those axes at once."""
    changes = NO_CHANGES
    for axis in fixed.values():
        changes |= axis.against
    if "accumulation" in fixed and "ranks" in fixed:
        accumulation, fewer = fixed["accumulation"].against.accumulation, fixed["ranks"].against
        micro_batch = fewer.micro_batch * fewer.accumulation // accumulation
        return replace(changes, micro_batch=micro_batch, accumulation=accumulation)
    return changes


def _saying_which_is_correct(verdict: Verdict, both: Mapping[str, tuple[str, str]]) -> Verdict:
    def axes(*statuses: str) -> str:
        return " and ".join(f"`{name}`" for name in both if both[name] == statuses)

    if names := axes("passed", "failed"):
        said = f"OLD is correct: NEW fails the axis {names} of `parity`, and OLD passes it"
    elif names := axes("failed", "failed"):
        said = f"Neither is correct: both fail {names} in `parity`"
    elif names := axes("passed", "passed"):
        said = f"Both pass {names} in `parity`, so that doesn't say which is correct"
    else:
        return verdict
    first, is_wrong = verdict.comparison.differences[0], any(after == "failed" for _, after in both.values())
    findings = [
        replace(finding, text=f"{finding.text}. {said}", is_proven_wrong=is_wrong)
        if finding.difference is first
        else finding
        for finding in verdict.findings
    ]
    return replace(verdict, findings=findings)
