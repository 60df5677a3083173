"""What a comparison can say."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from zeromatrix.model.differences import Control, DifferenceKind
from zeromatrix.model.reasons import Reason


class Link(IntEnum):
    """The chain of one optimizer step. A difference in one link spreads to all that follow."""

    INPUT = 0
    FORWARD = 1
    LOSS = 2
    AUTOGRAD_GRAD = 3
    OPTIMIZER_GRAD = 4
    UPDATE = 5


class Position(NamedTuple):
    step: int
    link: Link


BEGINNING, END = Position(1, Link.INPUT), Position(1 << 62, Link.UPDATE)


@dataclass(frozen=True)
class Difference:
    kind: DifferenceKind
    # The tensor, input, setting or module; empty where the kind has none.
    name: str
    # The first link that it changes.
    position: Position
    text: str
    figure: float | None = None
    limit: float | None = None
    # NEW's figure over OLD's, where that is steady.
    factor: float | None = None
    # It has changed no weight in the steps that ran.
    is_dormant: bool = False

    @property
    def step(self) -> int:
        return self.position.step

    def as_json(self) -> dict[str, object]:
        figure, limit = (
            number if number is not None and math.isfinite(number) else None for number in (self.figure, self.limit)
        )
        return {"kind": self.kind, "name": self.name, "step": self.step, "figure": figure, "limit": limit}


@dataclass(frozen=True)
class Doubt:
    """Nothing can be told from `position` on. `kind` is what the user could allow to go without it."""

    kind: DifferenceKind | None
    text: str
    position: Position = BEGINNING
    reason: Reason = Reason.INCONCLUSIVE


@dataclass(frozen=True)
class Remark:
    """A difference that leaves the training the same."""

    text: str
    factor: float | None = None


@dataclass(frozen=True)
class Caveat:
    """A difference that leaves the training valid, but not the same. Nothing is compared from `position` on."""

    text: str
    position: Position = END


@dataclass(frozen=True)
class NotCompared:
    what: str
    reason: str
    # The reason is how far the run itself was followed, whatever it is compared with.
    is_beyond_reach: bool = False


@dataclass(frozen=True)
class Agreement:
    """The evidence that the losses, gradients and updates were held together, and agree as far as they must."""

    text: str


@dataclass(frozen=True)
class Need:
    """A further run that would let the comparison go on."""

    control: Control
    # The verdict stands without it, and it only names the module.
    only_places: bool = False


@dataclass(frozen=True)
class Distance:
    """How far the first gradients lie apart, where the start, the samples and the random numbers are the same."""

    figure: float


@dataclass(frozen=True)
class Tolerance:
    """How far the first gradients could have lain apart without counting as different."""

    figure: float


@dataclass(frozen=True)
class Gap:
    """How far the whole gradient or update lies apart where it first differs, or else at the first step."""

    kind: DifferenceKind
    figure: float
    noise: float
    differs: bool


@dataclass(frozen=True)
class Compared:
    """Both runs show this kind, so it agrees unless a difference or a doubt says otherwise. It decides nothing."""

    kind: DifferenceKind


@dataclass(frozen=True)
class Profile:
    """Each tensor's or module's relative distance at one link of one step, for a picture. It decides nothing."""

    position: Position
    names: Sequence[str]
    figures: Sequence[float]
    # Zeros, where no run has measured it.
    noise: Sequence[float]
    limits: Sequence[float]


Statement = (
    Gap
    | Distance
    | Tolerance
    | Difference
    | Doubt
    | Remark
    | Caveat
    | NotCompared
    | Agreement
    | Need
    | Compared
    | Profile
)
