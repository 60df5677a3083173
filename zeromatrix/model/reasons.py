"""Why a verdict is not go, or doesn't cover something. Rules and tests read these; the sentences are for people."""

from enum import Enum


class Reason(str, Enum):
    # No-go
    FAILS = "fails"
    DIFFERS = "differs"
    ONLY_THE_LOG = "only the log differs"
    # Some correct trainings look like this.
    WARNING = "warning"
    # A run stopped, and that need not be the training's fault. They are the values of `StopCause`.
    NO_DEVICE = "no device"
    NO_MEMORY = "memory"
    OUT_OF_TIME = "time"
    TOO_LARGE = "too large"
    MISSING_MODULE = "missing module"
    BAD_ARGUMENTS = "arguments"
    NOT_STARTED = "not started"
    # Evidence is lacking.
    NO_RESULT = "no result"
    NO_TRACE = "no trace"
    NOT_AUDITED = "not audited"
    UNLIKE = "unlike"
    NO_EFFECT = "no effect"
    OTHER_SAMPLES = "other samples"
    OTHER_LENGTH = "other length"
    TOO_NOISY = "too noisy"
    INCONCLUSIVE = "inconclusive"
    # An axis is left out, and that doesn't prevent a go.
    DOES_NOT_APPLY = "does not apply"
    TURNED_OFF = "turned off"
    NO_RESTART = "no restart arguments"
    DOES_NOT_FIT = "does not fit"
    NO_SAVED_MODEL = "no saved model"


# The axis applies and has no result. A go names it in its headline.
EXCEPTIONS = (Reason.NO_RESTART, Reason.DOES_NOT_FIT, Reason.NO_SAVED_MODEL)
LEFT_OUT = (Reason.DOES_NOT_APPLY, Reason.TURNED_OFF, *EXCEPTIONS)
