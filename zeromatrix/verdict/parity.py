"""The verdict of `parity`, which follows from its rows."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from zeromatrix.base.errors import Exit
from zeromatrix.model.records import Item, Key, Result, Row
from zeromatrix.parity.axes import Outcome
from zeromatrix.verdict.facts import EXIT_CODES, Unchecked


@dataclass(frozen=True)
class ParityAnswer:
    results: Sequence[Result]
    # Beyond the checks and the axes that the rows themselves skipped.
    unchecked: Sequence[Unchecked] = ()
    # Each row's side, as the user knows it.
    sides: Mapping[Key, str] = field(default_factory=dict)
    # What each axis of each row saw, of which the row keeps only the words.
    outcomes: Mapping[tuple[Key, str], Outcome] = field(default_factory=dict)
    # Each name with its version.
    packages: Collection[tuple[str, str]] = ()

    @property
    def axes(self) -> Iterator[tuple[Row, Item]]:
        return ((result.row, item) for result in self.results for item in result.items)

    @property
    def outcome(self) -> str:
        """Go needs an axis that was judged in every row."""
        if any(result.row.status == "failed" for result in self.results):
            return "no-go"
        return "go" if self.results and all(map(_is_proved, self.results)) else "could-not-tell"

    @property
    def exit_code(self) -> Exit:
        return EXIT_CODES[self.outcome]


def _is_proved(result: Result) -> bool:
    return result.row.status in ("passed", "xfailed") and any(item.status != "skipped" for item in result.items)
