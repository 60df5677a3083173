"""What an axis is made of."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from zeromatrix.model.reasons import Reason
from zeromatrix.model.records import Row
from zeromatrix.model.terms import USUAL_TERMS, Terms
from zeromatrix.protocol import options
from zeromatrix.protocol.changes import NO_CHANGES, UNCOMPILED, Changes, switched
from zeromatrix.protocol.stages import is_zero
from zeromatrix.protocol.trace import TraceHeader


@dataclass(frozen=True, kw_only=True)
class OwnRun:
    """The user's own run, once it has trained."""

    row: Row
    header: TraceHeader
    # Its engine's, its framework's where that has its own, or else what the script was seen to do.
    micro_batch: int
    accumulation: int
    # The names of those of {micro_batch} and {accumulation} that its command has.
    placeholders: frozenset[str]
    has_restart_arguments: bool
    may_restart: bool
    why_no_ending: str
    timeout: float
    # The bytes that are free on this machine once the run has ended.
    free_memory: int
    # Its DeepSpeed config has an optimizer or a scheduler, which a script has no means to use without DeepSpeed.
    config_optimizes: bool
    # In all of its steps; 0 for a model without tokens.
    tokens: float
    # It trains on tokens that it has sampled.
    generates: bool

    @property
    def is_script(self) -> bool:
        return self.row.kind == "script"

    @property
    def has_handle(self) -> bool:
        """Whether it is meant to train on the same samples in another split."""
        is_told = self.header.trainer or self.header.split_options or len(self.placeholders) == 2
        return bool(is_told or not self.is_script or (self._batch_options and self._accumulation_options))

    @property
    def may_take_batch(self) -> bool:
        return self.has_handle or is_zero(self.row.stage) or bool(self._batch_options or self.placeholders)

    @property
    def may_take_accumulation(self) -> bool:
        return self.has_handle or is_zero(self.row.stage) or bool(self._accumulation_options or self.placeholders)

    @property
    def _batch_options(self) -> dict[str, bool]:
        return self._options(options.BATCH, self.micro_batch) if "micro_batch" not in self.placeholders else {}

    @property
    def _accumulation_options(self) -> dict[str, bool]:
        return self._options(options.ACCUMULATION, self.accumulation) if "accumulation" not in self.placeholders else {}

    def _options(self, pattern: re.Pattern[str], seen: int) -> dict[str, bool]:
        """Those with a name and a value that fit, each with whether it counts for all ranks together."""
        named = {} if self.header.trainer or self.header.split_options else self.header.feeding.options
        return {
            name: value != seen
            for name, value in named.items()
            if pattern.fullmatch(name) and value in (seen, seen * self.data_ranks)
        }

    @property
    def model_parallelism(self) -> dict[str, int]:
        return self.header.engines[0].model_parallelism

    @property
    def data_ranks(self) -> int:
        """How many micro-batches the ranks work on at once."""
        return (self.row.ranks or 1) // math.prod(self.model_parallelism.values())

    @property
    def uncompiled(self) -> Changes:
        """For both runs: the compiler draws its own random numbers, and brings its own kernels."""
        return switched(UNCOMPILED) if self.row.compiled else NO_CHANGES

    def split(self, micro_batch: int, accumulation: int, *, ranks: int = 0) -> Changes:
        last_step = self.header.trainer.last_step if self.header.trainer else 0
        values = {
            name: value * ((ranks or self.data_ranks) if is_for_all else 1)
            for value, named in ((micro_batch, self._batch_options), (accumulation, self._accumulation_options))
            for name, is_for_all in named.items()
        }
        return Changes(
            ranks=ranks,
            micro_batch=micro_batch,
            accumulation=accumulation,
            last_step=last_step,
            options=options.dumps(values),
        )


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
        terms: In place of its axis's.
    """

    changes: Changes
    description: str
    name: str
    shared: Changes = NO_CHANGES
    why_right: str = ""
    why_unsure: str = ""
    is_reference: bool = False
    terms: Terms | None = None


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
