"""What an axis is made of."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from zeromatrix.model.reasons import Reason
from zeromatrix.model.records import Row
from zeromatrix.model.terms import USUAL_TERMS, Terms
from zeromatrix.protocol.changes import NO_CHANGES, Changes
from zeromatrix.protocol.trace import TraceHeader


@dataclass(frozen=True, kw_only=True)
class OwnRun:
    """The user's own run, once it has trained."""

    row: Row
    header: TraceHeader
    # Its engine's, or its framework's where that has its own.
    micro_batch: int
    accumulation: int
    # The names of those of {micro_batch} and {accumulation} that its command has.
    placeholders: frozenset[str]
    has_restart_arguments: bool
    may_restart: bool
    why_no_ending: str
    timeout: float
    # Its DeepSpeed config has an optimizer or a scheduler, which a script has no means to use without DeepSpeed.
    config_optimizes: bool
    # In all of its steps; 0 for a model without tokens.
    tokens: float

    @property
    def is_script(self) -> bool:
        return self.row.kind == "script"

    @property
    def has_handle(self) -> bool:
        """Whether it is meant to train on the same samples in another split."""
        has_options = bool(self.header.trainer or self.header.split_options)
        return has_options or len(self.placeholders) == 2 or not self.is_script

    @property
    def model_parallelism(self) -> dict[str, int]:
        return self.header.engines[0].model_parallelism

    @property
    def data_ranks(self) -> int:
        """How many micro-batches the ranks work on at once."""
        return (self.row.ranks or 1) // math.prod(self.model_parallelism.values())

    def split(self, micro_batch: int, accumulation: int, *, ranks: int = 0) -> Changes:
        last_step = self.header.trainer.last_step if self.header.trainer else 0
        return Changes(ranks=ranks, micro_batch=micro_batch, accumulation=accumulation, last_step=last_step)


@dataclass(frozen=True, kw_only=True)
class Variant:
    """A run that should be the same training as the user's own.

    Attributes:
        changes: How it differs from the user's run.
        description: Completes "your gradient differs from ...".
        name: Completes "in ..., the loss is".
        shared: Changes that both runs get, so that only `changes` lie between them.
        why_right: Why it is the one to believe where the two differ. Empty if nothing says so.
        why_unsure: Why a difference may be zeromatrix's own doing. It is then could-not-tell.
        is_reference: The noise is measured on it, and not on the user's run.
    """

    changes: Changes
    description: str
    name: str
    shared: Changes = NO_CHANGES
    why_right: str = ""
    why_unsure: str = ""
    is_reference: bool = False


class NoVariant(Exception):
    """An axis has no run to offer. The message says what would give it one, and `reason` whether go needs that."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def one_variant(
    variant: Variant, *, applies: Callable[[OwnRun], object], why_not: str
) -> Callable[[OwnRun], Iterator[Variant]]:
    """The `variants` of an axis that always offers the same run, if it applies."""

    def variants(own_run: OwnRun) -> Iterator[Variant]:
        if not applies(own_run):
            raise NoVariant(Reason.DOES_NOT_APPLY, why_not)
        yield variant

    return variants


@dataclass(frozen=True, kw_only=True)
class Axis:
    """One way in which the user's run can be made simpler without becoming another training.

    Attributes:
        variants: Gives the runs to compare with, the best first. The next is tried if one doesn't train or fails its
            own checks. It raises NoVariant if there is none.
        why_no_effect: The proof that the change took effect. It gets the user's run and the variant's row and trace
            header, and gives an empty text if it did, or else what the user can do. Without such a proof, a change
            that the script ignores would compare a run with itself, and always pass.
        lead: Opens a sentence on the user's run, as in "With accumulation 4".
        question: What the axis asks, for the list of what was not checked.
        workaround: What to do if it fails.
        splits: Its variants divide a step's samples otherwise.
        terms: How strictly the two runs are held together.
    """

    variants: Callable[[OwnRun], Iterator[Variant]]
    why_no_effect: Callable[[OwnRun, Row, TraceHeader], str]
    lead: Callable[[OwnRun], str]
    question: str
    workaround: str
    splits: bool = False
    terms: Terms = USUAL_TERMS
