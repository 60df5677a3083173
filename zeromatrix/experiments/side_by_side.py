"""How many variants of a run this machine can train at the same time."""

import os

from zeromatrix.axes.room import BYTES_OF_A_WEIGHT, count_weights
from zeromatrix.comparison.trace import trace_of
from zeromatrix.devices import room
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.model.records import Result
from zeromatrix.probing import allocation

# A simpler run holds more than the user's, as it has whole weights or one large batch.
GROWTH_OF_A_VARIANT = 8


def runs_at_once(task: TrainingTask, own: Result) -> int:
    """None may run out of memory for another's sake, or meet another in a place that both really write."""
    ranks = own.row.ranks or 1
    trace = trace_of(own)
    if task.section.writes or not (trace and own.steps) or allocation.to_use(task.nodes):
        return 1
    weights = count_weights(trace.header)
    in_tensors = 0 if task.devices else GROWTH_OF_A_VARIANT * max(step.memory_mb or 0 for step in own.steps) * 2**20
    of_a_rank = room.MEMORY_PER_RANK + weights * BYTES_OF_A_WEIGHT + in_tensors
    places = min(room.room(task.stack.accelerator, os.environ), int(room.free_memory() // of_a_rank))
    return max(1, places // ranks)
