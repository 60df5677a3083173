"""What `accelerate launch` would tell a script beyond its rank and the address."""

from collections.abc import Mapping
from pathlib import Path

from zeromatrix.protocol.stages import Stage, is_zero

MIXED_PRECISION = {"bf16": "bf16", "fp16": "fp16", "fp32": "no"}


def variables(config: Path | None, stage: Stage, dtype: str | None, from_file: Mapping[str, str]) -> dict[str, str]:
    """Only a workload that names a config has asked for DeepSpeed. Without one, the script decides."""
    precision = {"ACCELERATE_MIXED_PRECISION": MIXED_PRECISION[dtype]} if dtype else {}
    if not is_zero(stage):
        return {**from_file, **precision}
    found = {"ACCELERATE_DEEPSPEED_ZERO3_INIT": "true", **from_file}
    if stage != 3:
        found["ACCELERATE_DEEPSPEED_ZERO3_INIT"] = "false"
    if config is None:
        found["ACCELERATE_DEEPSPEED_ZERO_STAGE"] = str(stage)
    else:
        found |= {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_CONFIG_FILE": str(config)}
    return found | precision
