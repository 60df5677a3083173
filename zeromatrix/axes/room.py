"""Whether a simpler run fits this machine, by the sizes in the trace of the user's own. Trying may take a host down."""

import math

from zeromatrix.axes.axis import NoVariant, OwnRun
from zeromatrix.base.text import counted
from zeromatrix.model.reasons import Reason
from zeromatrix.protocol.stages import FSDP2, Stage
from zeromatrix.protocol.trace import TraceHeader

# A weight, and what its gradient and Adam add to one that is trained.
BYTES_OF_A_WEIGHT, BYTES_OF_ITS_STATE = 4, 16
# What one core does in a second, and what a weight costs for each token that is trained on.
CORE_FLOPS, FLOPS_OF_A_WEIGHT = 3e10, 6
# About how often ResNet-50 and ViT-B use each weight for one image.
USES_FOR_AN_IMAGE = 200
SHARDING_WEIGHTS, SHARDING_STATE = (3, FSDP2), (1, 2, 3, FSDP2)


def count_weights(header: TraceHeader, *, only_trained: bool = False) -> int:
    tensors = [tensor for engine in header.engines for tensor in engine.tensors]
    return sum(math.prod(tensor.shape) for tensor in tensors if tensor.trained or not only_trained)


def _host_bytes(own_run: OwnRun, stage: Stage | None, *, on_cpu: bool) -> float:
    """Of one node. A device says itself when it is full, but each rank first loads its weights on the host."""
    world = own_run.row.ranks or 1
    weights = count_weights(own_run.header) * BYTES_OF_A_WEIGHT / math.prod(own_run.model_parallelism.values())
    state: float = count_weights(own_run.header, only_trained=True) * BYTES_OF_ITS_STATE if on_cpu else 0
    if not on_cpu and own_run.row.dtype != "fp32":
        weights /= 2
    if stage in SHARDING_WEIGHTS:
        weights /= world
    if stage in SHARDING_STATE:
        state /= world
    return (weights + state) * world / (own_run.row.nodes or 1)


def _lack(own_run: OwnRun, needed: float) -> str:
    if needed <= own_run.free_memory:
        return ""
    sizes = f"about {needed / 2**30:.0f} GiB of the {own_run.free_memory / 2**30:.0f} that are free"
    return f"it would take {sizes}; try a model with fewer layers, or fewer ranks"


def lack_at_stage(own_run: OwnRun, stage: Stage) -> str:
    """Empty if it fits, as does whatever takes no more than the user's own run."""
    on_cpu = own_run.row.accelerator == "cpu"
    needed = _host_bytes(own_run, stage, on_cpu=on_cpu)
    return _lack(own_run, needed) if needed > _host_bytes(own_run, own_run.row.stage, on_cpu=on_cpu) else ""


def require_room_on_the_cpu(own_run: OwnRun) -> None:
    """Raises NoVariant."""
    if lack := _lack(own_run, _host_bytes(own_run, own_run.row.stage, on_cpu=True)):
        raise NoVariant(Reason.DOES_NOT_FIT, f"on the CPU {lack}")
    seconds = FLOPS_OF_A_WEIGHT * count_weights(own_run.header) * _uses_on_a_rank(own_run) / CORE_FLOPS
    if seconds > own_run.timeout:
        minutes = counted(round(seconds / 60), "minute")
        advice = "try fewer --steps or a model with fewer layers, or raise `timeout`"
        raise NoVariant(Reason.DOES_NOT_FIT, f"on the CPU it would take about {minutes}; {advice}")


def _uses_on_a_rank(own_run: OwnRun) -> float:
    """How often each weight is used in all steps. A model with convolutions is taken to see images."""
    samples = own_run.micro_batch * own_run.accumulation * (own_run.row.steps or 1)
    sees_images = any(len(tensor.shape) >= 4 for tensor in own_run.header.engines[0].tensors if not tensor.is_buffer)
    return max(own_run.tokens / (own_run.row.ranks or 1), samples * (USES_FOR_AN_IMAGE if sees_images else 1))
