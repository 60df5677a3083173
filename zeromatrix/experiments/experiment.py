"""Two runs that should be the same training, and what may differ between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from zeromatrix.comparison.excuses import Fix
from zeromatrix.experiments.spec import RunSpec
from zeromatrix.model.records import Result
from zeromatrix.model.terms import Terms
from zeromatrix.protocol.changes import Changes

WITH_SURROUNDINGS = Terms(with_surroundings=True)


class Role(Enum):
    """What the candidate is, which says whose fault it is if it fails."""

    # The user's own change. Its crash is no-go, and its checks, graph breaks and memory are held to the reference's.
    CHANGED = auto()
    # Of zeromatrix's making, as the reference may be. Only a difference in what the two compute is evidence.
    VARIED = auto()
    # It goes on from the reference's checkpoint. Its crash is no-go, and so are other samples.
    RESUMED = auto()
    # The user's own change, with both sides let go on to their end. Whatever differs there is evidence.
    FINISHING = auto()


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """What `judge` is asked about.

    Attributes:
        reference: The run that messages call OLD. The noise is measured on it.
        candidate: The run that messages call NEW.
        role: What the candidate is.
        may_differ_in_layout: The two may differ in ranks, batch split, engine and dtype.
        fixes: Faults of the reference that the candidate was shown not to have. They excuse what they cause.
        why_no_effect: Gets both results, and says so if the change between them took no effect.
        locates: A difference is traced to its module, at the cost of two short runs.
        terms: How strictly the two are held together.
        names: What the findings on the two rows call them.
    """

    reference: RunSpec
    candidate: RunSpec
    role: Role = Role.CHANGED
    may_differ_in_layout: bool = False
    fixes: Sequence[Fix] = ()
    why_no_effect: Callable[[Result, Result], str] = lambda reference, candidate: ""
    locates: bool = True
    terms: Terms = WITH_SURROUNDINGS
    names: tuple[str, str] = ("OLD", "NEW")

    def changed(self, changes: Changes) -> "Experiment":
        """With both runs changed alike."""
        return replace(self, reference=self.reference.changed(changes), candidate=self.candidate.changed(changes))
