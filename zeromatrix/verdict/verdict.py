"""What was found, and the one step from findings to go, no-go or could-not-tell."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from zeromatrix.base.errors import Exit
from zeromatrix.comparison.compare import Comparison
from zeromatrix.matrix.schema import Gates
from zeromatrix.model.reasons import Reason
from zeromatrix.model.records import Key, Result
from zeromatrix.verdict import evidence, failures
from zeromatrix.verdict.facts import EXIT_CODES, LEVELS, PARTS, Finding, Pair, Part, Unchecked


def outcome_of(findings: Iterable[Finding]) -> str:
    levels = {finding.level for finding in findings}
    return next((level for level in ("no-go", "could-not-tell") if level in levels), "go")


@dataclass(frozen=True)
class Verdict:
    pairs: Sequence[Pair] = ()
    findings: Sequence[Finding] = ()
    # Beyond the checks that the rows themselves skipped.
    unchecked: Sequence[Unchecked] = ()
    comparisons: Mapping[Key, Comparison] = field(default_factory=dict)
    # The rows whose script was resumed, and went on as it should.
    restarted: frozenset[Key] = frozenset()

    def adding(self, statements: Iterable[Finding | Unchecked]) -> "Verdict":
        added = list(statements)
        return replace(
            self,
            findings=[*self.findings, *(one for one in added if isinstance(one, Finding))],
            unchecked=[*self.unchecked, *(one for one in added if isinstance(one, Unchecked))],
        )

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "warning"]

    def gated(self, gates: Gates) -> "Verdict":
        """With its warnings as no-go, if the gates say so."""
        if gates.warnings != "fail":
            return self
        findings = [replace(one, level="no-go") if one.level == "warning" else one for one in self.findings]
        return replace(self, findings=findings)

    @property
    def outcome(self) -> str:
        return outcome_of(self.findings)

    def of_part(self, part: Part) -> str:
        """A part of which nothing was measured is not go."""
        outcome = outcome_of(finding for finding in self.findings if finding.part == part)
        return outcome if outcome != "go" or any(_measures(pair, part) for pair in self.pairs) else "not checked"

    @property
    def ranked(self) -> list[Finding]:
        """The one that decides comes first."""
        return sorted(self.findings, key=lambda finding: (LEVELS.index(finding.level), PARTS.index(finding.part)))

    @property
    def comparison(self) -> Comparison:
        """For the verdict of one experiment. It is empty if the two runs were not compared."""
        return next(iter(self.comparisons.values()), Comparison())

    @property
    def both_sides(self) -> list[Result]:
        return [side.detail for pair in self.pairs for side in (pair.old, pair.new) if side and side.detail]

    @property
    def results(self) -> list[Result]:
        """The results of the new side."""
        return [pair.new.detail for pair in self.pairs if pair.new and pair.new.detail]

    @property
    def exit_code(self) -> Exit:
        return EXIT_CODES[self.outcome]


def joined(verdicts: Sequence[Verdict], doubts: Sequence[object] = ()) -> Verdict:
    """The verdict of a command, from those of its rows. `doubts` concern none of them in particular."""
    pairs = [pair for verdict in verdicts for pair in verdict.pairs]
    if not pairs:
        doubts = [*doubts, "there is no result to compare"]
    elif all(pair.old and pair.old.detail and evidence.is_known_crash(pair) for pair in pairs):
        doubts = [*doubts, "every row is a known failure that doesn't train"]
    return Verdict(
        pairs=pairs,
        findings=[finding for verdict in verdicts for finding in verdict.findings],
        unchecked=[limit for verdict in verdicts for limit in verdict.unchecked],
        comparisons={key: comparison for verdict in verdicts for key, comparison in verdict.comparisons.items()},
        restarted=frozenset(key for verdict in verdicts for key in verdict.restarted),
    ).adding(Finding("could-not-tell", None, str(doubt), reason=Reason.NO_RESULT) for doubt in doubts)


def _measures(pair: Pair, part: Part) -> bool:
    if not (pair.old and pair.new):
        return False
    return {
        "training": True,
        "checkpoints": any(failures.part_of(check) == part for check in pair.new.checks),
        "compile": None not in (pair.old.row.breaks, pair.new.row.breaks),
        "cost": pair.trained is not None,
    }[part]
