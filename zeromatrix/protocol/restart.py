"""After which step a run saves the checkpoint that another resumes from."""

from __future__ import annotations

from zeromatrix.protocol.trace import TrainerPlan

# An epoch is shortened to this many steps, so that a restart can stop inside the second.
SHORT_EPOCH = 3
MOST_STEPS_TO_A_CHECKPOINT = 100


def restart_steps(steps: int) -> int:
    """How many steps are compared after a restart."""
    return steps - steps // 2


def stop_step(steps: int, planned: int, plan: TrainerPlan) -> int | None:
    """The step after which a run saves: inside an epoch, and inside the second if that begins early enough."""
    epoch_steps = plan.epoch_steps
    if not plan.resumes_inside_epochs:
        return first_epochs_end(steps, planned, plan)
    if _has_later_epochs(planned, epoch_steps) and epoch_steps <= max(steps // 2, SHORT_EPOCH):
        return epoch_steps + 1
    middle = min(steps, planned) // 2
    return middle - 1 if epoch_steps > 1 and middle % epoch_steps == 0 else middle


def first_epochs_end(steps: int, planned: int, plan: TrainerPlan) -> int | None:
    """None unless it comes early enough, and a step follows."""
    return plan.epoch_steps if 0 < plan.epoch_steps <= min(max(steps // 2, SHORT_EPOCH), planned - 1) else None


def _has_later_epochs(planned: int, epoch_steps: int) -> bool:
    """Whether a step would follow a stop inside the second epoch."""
    return 1 < epoch_steps < planned - 1


def needs_shorter_epochs(steps: int, planned: int, plan: TrainerPlan) -> bool:
    stop = stop_step(steps, planned, plan)
    return stop is None or (_has_later_epochs(planned, plan.epoch_steps) and stop < plan.epoch_steps)
