"""What the rules need of one row, which is all that a baseline keeps; and what the rules say of it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, get_args

from zeromatrix.base.errors import Exit
from zeromatrix.comparison.statements import Difference
from zeromatrix.matrix.schema import Gates
from zeromatrix.model.differences import Witness
from zeromatrix.model.records import Break, Key, Result, Row

Level = Literal["no-go", "could-not-tell", "gain", "change"]
Part = Literal["training", "checkpoints", "compile", "cost"]
LEVELS: tuple[Level, ...] = get_args(Level)
PARTS: tuple[Part, ...] = get_args(Part)
EXIT_CODES = {"go": Exit.PASSED, "no-go": Exit.FAILED, "could-not-tell": Exit.UNKNOWN}
# Two rows can be compared only if they agree in these.
SETTINGS = ("ranks", "backend", "dtype", "steps")


class Place(NamedTuple):
    """Where a break is. It has no line or reason, so that a break that only moved or was reworded is not new."""

    owner: str
    file: str
    function: str


@dataclass(frozen=True)
class Facts:
    row: Row
    # Whether it made any graph; None where that isn't known, as in a baseline of format 1.
    compiled: bool | None = None
    # The status of each check that was not skipped.
    checks: dict[str, str] = field(default_factory=dict)
    places: dict[Place, int] = field(default_factory=dict)
    items: dict[str, str] = field(default_factory=dict)
    # The commit of each `package@ref`.
    commits: dict[str, str] = field(default_factory=dict)
    # The project's files that it read, relative to matrix.yaml.
    files: list[str] = field(default_factory=list)
    detail: Result | None = None

    @classmethod
    def of(cls, result: Result) -> "Facts":
        lines = {(_place(found), found.line) for found in result.breaks if found.kind != "recompile"}
        return cls(
            result.row,
            compiled=result.row.compiled,
            checks={check.name: check.status for check in result.checks if check.status != "skipped"},
            places=dict(Counter(place for place, _ in sorted(lines))),
            items={item.name: item.status for item in result.items},
            commits={each.name: each.digest for each in result.inputs if each.kind in ("branch", "tag")},
            files=sorted({each.name for each in result.inputs if each.kind == "project file"}),
            detail=result,
        )

    def breaks_at(self, place: Place) -> list[Break]:
        breaks = self.detail.breaks if self.detail else ()
        by_line = {
            found.line: found for found in reversed(breaks) if _place(found) == place and found.kind != "recompile"
        }
        return [by_line[line] for line in sorted(by_line)]


def _place(found: Break) -> Place:
    return Place(found.owner, found.file, found.function)


@dataclass(frozen=True)
class Finding:
    level: Level
    key: Key | None
    text: str
    # Equal for the same fault in two versions; bisect looks for it.
    symptom: tuple[str, ...] = ()
    breaks: Sequence[Break] = ()
    part: Part = "training"
    # NEW's figure over OLD's, where that is steady.
    factor: float | None = None
    # OLD has the same fault, so the upgrade is not its cause.
    already_there: bool = False
    # For a failure, the check in which it came, if any.
    check: str = ""
    difference: Difference | None = None
    # A change with which a further run was free of it.
    remedy: str = ""


@dataclass(frozen=True)
class Unchecked:
    """A question that was not answered, and that the verdict therefore doesn't speak for."""

    key: Key | None
    what: str
    reason: str

    def as_json(self) -> dict[str, object]:
        return {**(self.key._asdict() if self.key else {}), "check": self.what, "reason": self.reason}


class Turns(NamedTuple):
    """The step time of each run, where OLD and NEW took turns."""

    old: Sequence[float]
    new: Sequence[float]


@dataclass(frozen=True)
class Pair:
    key: Key
    old: Facts | None
    new: Facts | None
    gates: Gates = field(default_factory=Gates)
    # `upgrade` has run NEW from OLD's start, and on OLD's checkpoint.
    in_upgrade: bool = False
    witnesses: Mapping[Witness, Result] = field(default_factory=dict)
    turns: Turns | None = None
    # OLD's and NEW's parity rows, for the axes that bear on their first difference.
    parity: tuple[Result, Result] | None = None
    # Both once more, in the simpler way in which an axis that NEW has fixed shows OLD to be correct too.
    simpler: "Pair | None" = None

    def allowing(self, allowed: Sequence[str]) -> "Pair":
        return replace(self, gates=self.gates.allowing(allowed))

    @property
    def same_cell(self) -> bool:
        """Whether both ran on one accelerator at one stage. If not, breaks, checks and cost may well differ."""
        return len({(side.row.accelerator, side.row.stage) for side in (self.old, self.new) if side}) <= 1

    @property
    def trained(self) -> tuple[Result, Result] | None:
        """Both results, if both have a trajectory. A baseline has none."""
        old, new = (side and side.detail for side in (self.old, self.new))
        return (old, new) if old and new and old.steps and new.steps else None
