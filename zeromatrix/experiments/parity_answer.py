"""All that `parity` has found."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from zeromatrix.base.errors import Exit
from zeromatrix.experiments.attempt import AxisResult
from zeromatrix.model.records import Item, Key, Result, Row
from zeromatrix.verdict.facts import EXIT_CODES, Finding, Unchecked
from zeromatrix.verdict.verdict import outcome_of


@dataclass(frozen=True)
class ParityAnswer:
    results: list[Result] = field(default_factory=list)
    # Beyond the checks and the axes that the rows themselves skipped.
    unchecked: list[Unchecked] = field(default_factory=list)
    # Each row's side, as the user knows it.
    sides: dict[Key, str] = field(default_factory=dict)
    # What each axis of each row saw, of which the row keeps only the words.
    outcomes: dict[tuple[Key, str], AxisResult] = field(default_factory=dict)
    # Each name with its version.
    packages: set[tuple[str, str]] = field(default_factory=set)

    # The rows whose warnings are no-go.
    strict: set[Key] = field(default_factory=set)

    @property
    def warnings(self) -> list[tuple[Row, str, str]]:
        """Each with the name of its check or axis, and its detail."""
        of_checks = [
            (result.row, check.name, check.detail)
            for result in self.results
            for check in result.checks
            if check.status == "warning"
        ]
        return [*of_checks, *((row, item.name, item.error) for row, item in self.axes if item.status == "warning")]

    @property
    def axes(self) -> Iterator[tuple[Row, Item]]:
        return ((result.row, item) for result in self.results for item in result.items)

    @property
    def outcome(self) -> str:
        """A row's status is that of its experiments' verdicts and its checks, less the known failures."""
        return outcome_of(self._objections())

    def _objections(self) -> Iterator[Finding]:
        if not self.results:
            yield Finding("could-not-tell", None, "nothing ran")
        yield from (Finding("no-go", row.key, detail) for row, _, detail in self.warnings if row.key in self.strict)
        for result in self.results:
            if result.row.status == "failed":
                yield Finding("no-go", result.row.key, result.row.error)
            elif result.row.status not in ("passed", "xfailed") or not result.items:
                yield Finding("could-not-tell", result.row.key, result.row.error)

    @property
    def exit_code(self) -> Exit:
        return EXIT_CODES[self.outcome]
