"""What zeromatrix changes in every run of a command, so that it can run on this machine."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field

DEVICE, KERNELS, SMALL_MODEL, MATMUL = "device", "kernels", "small-model", "matmul"
REWARDS, GLOO = "rewards", "gloo"
# In the order in which a headline names them, each with what a verdict then doesn't cover.
ADAPTATIONS = {
    SMALL_MODEL: "faults that need the real weights or sizes",
    DEVICE: "CUDA's own kernels, and NCCL",
    KERNELS: "the kernels that were replaced",
    MATMUL: "the processor's own 16-bit products at full size",
    REWARDS: "whether the reward functions tell good answers from bad",
    GLOO: "a training on CPUs, which would have gloo's fault",
}
# The packages for GPUs that a script can do without, by the name of their distribution, each with its import's.
GPU_PACKAGES = {
    "flash-attn": "flash_attn",
    "flash-attn-3": "flash_attn_interface",
    "liger-kernel": "liger_kernel",
    "apex": "apex",
    "xformers": "xformers",
    "bitsandbytes": "bitsandbytes",
    # transformers has layers in plain torch for these.
    "mamba-ssm": "mamba_ssm",
    "causal-conv1d": "causal_conv1d",
    "flash-linear-attention": "fla",
}
# A small copy accumulates just enough for the axis `accumulation`, which needs samples of different lengths in a step.
SMALL_ACCUMULATION, FEWEST_SAMPLES = 2, 4


@dataclass(frozen=True)
class Adapting:
    """How a script is started. The first run of a command finds that out, and the others are told.

    Attributes:
        alone: It gets no RANK and WORLD_SIZE, as when its user starts it without a launcher.
        device: Its calls of CUDA go to the cell's device.
        cuda_tensors: With `device`, its tensors also tell it that they are on CUDA.
        least_gpus: With `device`, it finds so many GPUs even where it has fewer ranks.
        kernels: The keys of GPU_PACKAGES, and torch's own kernels, that have substitutes.
        small: The models of transformers and diffusers are small copies.
        parts: Into so many parts a pipeline or tensor split can divide a copy.
        most_micro_batch: With it, the accumulation is cut too. 0 leaves both as they are.
        most_steps: 0 leaves them as they are.
        matmul: 16-bit products go through fp32, if the processor has no instructions for them.
        trials: The places, from the outermost line on, at which it calls its model before the training begins.
    """

    alone: bool = False
    device: bool = False
    cuda_tensors: bool = False
    least_gpus: int = 1
    kernels: tuple[str, ...] = ()
    small: bool = False
    parts: int = 2
    most_micro_batch: int = 0
    most_steps: int = 0
    matmul: bool = False
    trials: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "kernels", tuple(sorted(set(self.kernels))))
        object.__setattr__(self, "trials", tuple(sorted(set(self.trials))))

    def micro_batch(self, stated: int) -> int:
        return min(stated, self.most_micro_batch or stated)

    def accumulation(self, stated: int, micro_batch: int) -> int:
        most = max(SMALL_ACCUMULATION, FEWEST_SAMPLES // micro_batch)
        return min(stated, most) if self.most_micro_batch else stated

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def loads(text: str) -> Adapting:
        return Adapting(**json.loads(text))


AS_IS = Adapting()


@dataclass(frozen=True)
class Adapted:
    """An adaptation that took effect.

    Attributes:
        label: Its words in a headline.
        detail: What was changed.
        originals: What it has put out of sight. Two runs that differ here can't be shown to be the same training.
    """

    label: str
    detail: str
    originals: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Room:
    """What a run may take. A run that would take more is stopped before it does."""

    # In bytes, for each rank.
    memory: int
    seconds: float


UNLIMITED = Room(memory=1 << 62, seconds=1e18)


@dataclass(frozen=True)
class Obstacles:
    """What a run has met that an adaptation may get around."""

    # What stopped it was the script, and not the stack before it.
    script_has_started: bool = False
    mentions_cuda: bool = False
    # The one of `Adapting.kernels` that has failed.
    kernel: str = ""
    # It has a model of transformers or diffusers, of which there can be a small copy.
    can_shrink: bool = False
    # What it took for the training was a trial, at this place.
    trial: str = ""
