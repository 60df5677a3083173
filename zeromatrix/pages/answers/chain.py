"""The chain from a run's start to its update, and where two runs diverge in it."""

from typing import NamedTuple

from zeromatrix.comparison.compare import Comparison
from zeromatrix.comparison.statements import END, Difference, Link, Position
from zeromatrix.comparison.trace import percent
from zeromatrix.model.differences import KINDS, SURROUNDING_KINDS, DifferenceKind

MEANINGS: dict[DifferenceKind, str] = {
    "start": "initial weights",
    "data": "samples, labels",
    "settings": "decay, dropout",
    "schedule": "learning rate",
    "forward": "module outputs",
    "loss": "of each step",
    "gradient": "of each weight",
    "update": "of each weight",
    "length": "number of steps",
    "state": "buffers, EMA",
    "evaluation": "its input, output",
    "saved": "weights in files",
}
LINKS = {"forward": Link.FORWARD, "loss": Link.LOSS, "gradient": Link.AUTOGRAD_GRAD, "update": Link.UPDATE}
# Each state's symbol, and the outcome whose colour it has.
STATES = {
    "same": ("✓", "go"),
    "differs": ("✗", "no-go"),
    "fixed": ("+", "gain"),
    "allowed": ("≈", "warning"),
    "unclear": ("?", "could-not-tell"),
    "downstream": ("·", "change"),
    "not compared": ("–", "change"),
}


class ChainLink(NamedTuple):
    kind: DifferenceKind
    state: str
    note: str = ""

    @property
    def symbol(self) -> str:
        return STATES[self.state][0]

    @property
    def style(self) -> str:
        return STATES[self.state][1]

    @property
    def meaning(self) -> str:
        return MEANINGS[self.kind]

    @property
    def text(self) -> str:
        return f"{self.state} {self.note}".rstrip()


def _differences(found: Comparison) -> list[tuple[str, Difference]]:
    return [
        *(("differs", each) for each in found.differences),
        *(("fixed", each) for each, _ in found.fixed),
        *(("allowed", each) for each in found.allowed),
    ]


def first_difference(found: Comparison) -> Difference | None:
    """The one that decides, or else the first that is excused."""
    return next((each for _, each in _differences(found)), None)


def stops(found: Comparison) -> list[ChainLink]:
    """The last kinds are no links of a step, so they stand only where they differ."""
    every = (_stop(kind, found) for kind in KINDS)
    return [each for each in every if each.kind not in ("length", *SURROUNDING_KINDS) or each.state != "not compared"]


def _stop(kind: DifferenceKind, found: Comparison) -> ChainLink:
    for state, each in _differences(found):
        if each.kind == kind:
            return ChainLink(kind, state, "" if kind == "start" else f"at step {each.step}")
    if kind in found.doubted:
        return ChainLink(kind, "unclear")
    if kind not in LINKS:
        return ChainLink(kind, "same" if kind in found.compared else "not compared")
    horizon = min((each.position for _, each in _differences(found)), default=END)
    gap = found.gaps.get(kind)
    if gap and gap.differs:
        return ChainLink(kind, "downstream", f"({percent(gap.figure)} off)")
    if horizon <= Position(found.resumed_after + 1, LINKS[kind]):
        return ChainLink(kind, "downstream")
    if kind == "forward" and kind not in found.compared:  # the modules are traced only to place a difference
        return (
            ChainLink(kind, "same", "by the loss")
            if _stop("loss", found).state == "same"
            else ChainLink(kind, "not compared")
        )
    if kind not in found.compared:
        return ChainLink(kind, "not compared")
    if found.runs and horizon.step <= len(found.runs[0].steps):
        return ChainLink(kind, "same", f"up to step {horizon.step - (horizon.link <= LINKS[kind])}")
    factors = [each.factor for each in found.remarks if each.factor and kind in ("loss", "gradient")]
    return ChainLink(kind, "same", f"up to a factor of {factors[0]:g}" if factors else "")
