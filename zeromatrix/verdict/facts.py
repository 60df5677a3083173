"""What the rules need of one row, which is all that a baseline keeps; and what the rules say of it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from zeromatrix.base.errors import Exit
from zeromatrix.comparison.samples import differ_in_split
from zeromatrix.comparison.statements import Difference
from zeromatrix.matrix.schema import Gates
from zeromatrix.model.reasons import Reason
from zeromatrix.model.records import Break, Key, Result, Row

Level = Literal["no-go", "could-not-tell", "warning", "gain", "change"]
Part = Literal["training", "checkpoints", "compile", "cost"]
LEVELS: tuple[Level, ...] = get_args(Level)
PARTS: tuple[Part, ...] = get_args(Part)
EXIT_CODES = {"go": Exit.PASSED, "no-go": Exit.FAILED, "could-not-tell": Exit.UNKNOWN}
# The first word of the symptom of a difference, and of a restart that goes wrong.
DIFFERS, RESTART = "differs", "a restart of the script"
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
        lines = {
            (_place(graph_break), graph_break.line) for graph_break in result.breaks if graph_break.kind != "recompile"
        }
        return cls(
            result.row,
            compiled=result.row.compiled,
            checks={check.name: _without_warning(check.status) for check in result.checks if check.status != "skipped"},
            places=dict(Counter(place for place, _ in sorted(lines))),
            items={item.name: _without_warning(item.status) for item in result.items},
            commits={read.name: read.digest for read in result.inputs if read.kind in ("branch", "tag")},
            files=sorted({read.name for read in result.inputs if read.kind == "project file"}),
            detail=result,
        )

    def breaks_at(self, place: Place) -> list[Break]:
        breaks = self.detail.breaks if self.detail else ()
        by_line = {
            graph_break.line: graph_break
            for graph_break in reversed(breaks)
            if _place(graph_break) == place and graph_break.kind != "recompile"
        }
        return [by_line[line] for line in sorted(by_line)]


def _without_warning(status: str) -> str:
    """A warning is a finding of its own, and no part of what a baseline keeps."""
    return "passed" if status == "warning" else status


def _place(graph_break: Break) -> Place:
    return Place(graph_break.owner, graph_break.file, graph_break.function)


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
    reason: Reason | None = None
    # NEW fails an axis, so the difference is none to allow.
    is_proven_wrong: bool = False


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
    # NEW was run from OLD's start, and on OLD's checkpoint.
    in_upgrade: bool = False
    turns: Turns | None = None
    # Each side has a command of its own, so they may differ in ranks, split, engine and dtype.
    has_two_commands: bool = False

    @property
    def same_cell(self) -> bool:
        """Whether both ran in one layout. If not, breaks, checks and cost may well differ."""
        if not (self.old and self.new):
            return True
        columns = ["accelerator", "stage"]
        if self.has_two_commands and self.trained:
            columns += ["ranks", "dtype", "backend"]
            if differ_in_split(*self.trained):
                return False
        return all(getattr(self.old.row, name) == getattr(self.new.row, name) for name in columns)

    @property
    def trained(self) -> tuple[Result, Result] | None:
        """Both results, if both have a trajectory. A baseline has none."""
        old, new = (side and side.detail for side in (self.old, self.new))
        return (old, new) if old and new and old.steps and new.steps else None
