"""The rules that `upgrade`, `compare`, `check` and `bisect` share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from zeromatrix.base.errors import Exit
from zeromatrix.comparison.compare import Comparison
from zeromatrix.comparison.statements import Need
from zeromatrix.matrix.schema import TOLERANCES
from zeromatrix.model.records import PARITY, Key, Result
from zeromatrix.verdict import axes, compiling, cost, evidence, failures, features, handover, restart, sameness
from zeromatrix.verdict.evidence import Names
from zeromatrix.verdict.facts import EXIT_CODES, LEVELS, PARTS, SETTINGS, Facts, Finding, Pair, Part, Unchecked

WORKING = ("passed", "built")


@dataclass(frozen=True)
class Verdict:
    pairs: Sequence[Pair]
    findings: Sequence[Finding]
    # Beyond the checks that the rows themselves skipped.
    unchecked: Sequence[Unchecked] = ()
    comparisons: Mapping[Key, Comparison] = field(default_factory=dict)

    @property
    def outcome(self) -> str:
        return _outcome(self.findings)

    def of_part(self, part: Part) -> str:
        """A part of which nothing was measured is not go."""
        outcome = _outcome([finding for finding in self.findings if finding.part == part])
        return outcome if outcome != "go" or any(_shows(pair, part) for pair in self.pairs) else "not checked"

    @property
    def ranked(self) -> list[Finding]:
        """The one that decides comes first."""
        return sorted(self.findings, key=lambda finding: (LEVELS.index(finding.level), PARTS.index(finding.part)))

    @property
    def results(self) -> list[Result]:
        """The results of the new side."""
        return [pair.new.detail for pair in self.pairs if pair.new and pair.new.detail]

    @property
    def exit_code(self) -> Exit:
        return EXIT_CODES[self.outcome]


def _outcome(findings: Sequence[Finding]) -> str:
    levels = {finding.level for finding in findings}
    return next((level for level in ("no-go", "could-not-tell") if level in levels), "go")


def _shows(pair: Pair, part: Part) -> bool:
    if not (pair.old and pair.new):
        return False
    return {
        "training": True,
        "checkpoints": any(failures.part_of(check) == part for check in pair.new.checks),
        "compile": None not in (pair.old.row.breaks, pair.new.row.breaks),
        "cost": pair.trained is not None,
    }[part]


def judge(pairs: Sequence[Pair], names: Names = ("OLD", "NEW"), doubts: Sequence[object] = ()) -> Verdict:
    comparisons = {pair.key: found for pair in pairs if (found := comparison_of(pair))}
    said = [each for pair in pairs for each in _with_evidence(pair, comparisons.get(pair.key), names)]
    findings = [each for each in said if isinstance(each, Finding)]
    findings += [Finding("could-not-tell", None, str(doubt)) for doubt in doubts]
    if not pairs:
        findings.append(Finding("could-not-tell", None, "there is no result to compare"))
    elif all(pair.old and pair.old.detail and evidence.is_known_crash(pair) for pair in pairs):
        findings.append(Finding("could-not-tell", None, "every row is a known failure that doesn't train"))
    return Verdict(pairs, findings, [each for each in said if isinstance(each, Unchecked)], comparisons)


def comparison_of(pair: Pair) -> Comparison | None:
    """None where a side didn't train, or the two were not asked to train alike."""
    if not pair.trained or _unlike(pair) or "error" in (side.row.status for side in pair.trained):
        return None
    old, new = pair.trained
    if old.row.accelerator != new.row.accelerator and not (old.trace or new.trace):
        return None  # such rows never had the same random numbers
    return sameness.comparison_of(pair, old, new)


def needs_of(pair: Pair) -> list[Need]:
    """The further runs that this pair's verdict asks for."""
    comparison = comparison_of(pair)
    if not (comparison and pair.trained):
        return []
    return comparison.needs or [
        each for each in restart.findings(pair, *pair.trained, comparison) if isinstance(each, Need)
    ]


def _with_evidence(pair: Pair, comparison: Comparison | None, names: Names) -> list[Finding | Unchecked]:
    """The objections to a pair. Without one that decides, it is go only if no evidence is lacking."""
    said: list[Finding | Unchecked] = [
        Finding("could-not-tell", pair.key, each) for each in evidence.missing_results(pair, names)
    ]
    said += _objections(pair, comparison, names, usable=not said)
    of_training = [each for each in said if isinstance(each, Finding) and each.part == "training"]
    if _outcome(of_training) == "go" and (lack := evidence.lacking(pair, comparison, names)):
        said.insert(0, Finding("could-not-tell", pair.key, lack))
    return said


def _objections(pair: Pair, comparison: Comparison | None, names: Names, usable: bool) -> Iterator[Finding | Unchecked]:
    key, old, new, decides = pair.key, pair.old, pair.new, pair.same_cell
    if new:
        yield from failures.findings(key, old, new, names[0])
    if old is None or new is None:
        return
    if old.items and new.items:
        yield from (features.findings if key.column == "features" else _items)(key, old, new, decides)
    if not usable:
        return
    for name, (was, now) in _unlike(pair).items():
        yield Finding("could-not-tell", key, f"the two differ in {name}: {was} and {now}")
    yield from _checks(key, old, new, names[1], decides)
    yield from _commits(key, old, new)
    yield from compiling.findings(key, old, new, decides, pair.gates.breaks)
    if comparison and pair.trained:
        yield from sameness.findings(pair, *pair.trained, comparison)
        yield from axes.beyond_the_fix(pair, comparison_of(pair.simpler) if pair.simpler else None)
        yield from (each for each in restart.findings(pair, *pair.trained, comparison) if not isinstance(each, Need))
        for rules in (handover, cost) if decides else ():
            yield from rules.findings(pair, *pair.trained)
    elif new.row.status == "passed" and not key.is_suite:
        why = "a side has no trajectory" if decides and not _unlike(pair) else "the two didn't run alike"
        yield Unchecked(key, "trajectory and cost", why if old.detail else "a baseline keeps neither")


def _unlike(pair: Pair) -> dict[str, tuple[object, object]]:
    """The settings in which two rows differ, and must not. Of two cells, only traces need the same dtype."""
    if not (pair.old and pair.new):
        return {}
    old, new = pair.old.row, pair.new.row
    if not pair.same_cell:
        has_trace = pair.trained and any(side.trace for side in pair.trained)
        return {"dtype": (old.dtype, new.dtype)} if has_trace and old.dtype != new.dtype else {}
    settings = {name: (getattr(old, name), getattr(new, name)) for name in SETTINGS}
    settings["nodes"] = old.nodes or 1, new.nodes or 1  # an older baseline has no such column
    # A script that stopped early has not said which backend and dtype it would have had.
    return {name: (was, now) for name, (was, now) in settings.items() if was != now and "" not in (was, now)}


def _checks(key: Key, old: Facts, new: Facts, name: str, decides: bool) -> Iterator[Finding]:
    details = {check.name: check.detail for check in (new.detail.checks if new.detail else ())}
    for check, was in old.checks.items():
        now = new.checks.get(check)
        if now is None and (new.row.status == "passed" or (was, new.row.status) == ("passed", "xfailed")):
            why = f": {details[check]}" if details.get(check) else ""
            yield Finding(
                "could-not-tell" if decides else "change",
                key,
                f"{name} ran without the {check} check{why}",
                part=failures.part_of(check),
            )
        elif (was, now) == ("passed", "xfailed") and old.row.status != "passed":
            yield Finding(
                "no-go",
                key,
                f"newly fails the `{check}` check: {details.get(check)}",
                ("check", check),
                part=failures.part_of(check),
            )
    before, now_allowed = old.row.tolerance or TOLERANCES.get(old.row.dtype), new.row.tolerance
    if "numerics" in new.checks and before and now_allowed and now_allowed > before:
        origin = f"rose from {before:g}" if old.row.tolerance else f"is above the default of {before:g}, set"
        figure = "" if new.row.weight_error is None else f"; the weight error is {new.row.weight_error:.2g}"
        yield Finding("change", key, f"the tolerance {origin} to {now_allowed:g}{figure}")


def _commits(key: Key, old: Facts, new: Facts) -> Iterator[Finding]:
    branches = {each.name for each in (new.detail.inputs if new.detail else ()) if each.kind == "branch"}
    for name, commit in new.commits.items():
        if old.commits.get(name, commit) != commit:
            yield Finding("change", key, f"the git ref {name} moved from {old.commits[name][:10]} to {commit[:10]}")
        elif name in branches:
            yield Finding("change", key, f"the branch {name} was measured at {commit[:10]}, and may have moved since")


def _items(key: Key, old: Facts, new: Facts, decides: bool) -> Iterator[Finding]:
    errors = {item.name: item.error for item in (new.detail.items if new.detail else ())}
    for name in sorted(old.items.keys() | new.items.keys()):
        was, now = old.items.get(name), new.items.get(name)
        if was == now or (was is None and now != "failed"):
            continue
        text = f"{name} went from {was or 'absent'} to {now}{f': {errors[name]}' if errors.get(name) else ''}"
        if key.suite == PARITY and was == "passed" and now in (None, "skipped"):
            why = errors.get(name) or "it was left out"
            yield Finding("could-not-tell" if decides else "change", key, f"the axis {name} has not run: {why}")
        elif now is None:
            # A suite that stopped early has not lost the tests that it didn't reach.
            if not new.row.phase:
                yield Finding("change", key, f"{name} vanished; it was {was}")
        elif now == "failed" or (was in WORKING and now in ("xfailed", "incompatible") and decides):
            yield Finding("no-go", key, text, ("item", name))
        else:
            yield Finding("gain" if now in WORKING and was != "skipped" else "change", key, text)
