"""An accelerate YAML file as a workload's `ds_config`: the config and the variables that accelerate would make."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveInt,
    model_validator,
)

from zeromatrix.matrix import ds_config
from zeromatrix.matrix.yaml_lines import Document

SUFFIXES = (".yaml", ".yml")
FOLDED = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Offload = Annotated[Literal["none", "cpu", "nvme"], FOLDED]
Precision = Annotated[Literal["no", "bf16", "fp16"], FOLDED]
AUTO_IS_UNSET = BeforeValidator(lambda value: None if str(value).lower() in ("auto", "none") else value)


class Launcher(NamedTuple):
    """What the file says beyond DeepSpeed's config."""

    # For a script, as `accelerate launch` would set them.
    variables: dict[str, str]
    # The files that the accelerate file names.
    files: list[Path]


class _Keys(BaseModel):
    """The keys that bear on DeepSpeed. accelerate's others are for launching, and for other engines."""

    model_config = ConfigDict(defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _folded(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key.lower(): value for key, value in data.items() if value is not None}


class _DeepSpeed(_Keys):
    deepspeed_config_file: str | None = None
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 2
    gradient_accumulation_steps: Annotated[PositiveInt | None, AUTO_IS_UNSET] = None
    gradient_clipping: Annotated[NonNegativeFloat | None, AUTO_IS_UNSET] = None
    offload_optimizer_device: Offload = "none"
    offload_param_device: Offload = "none"
    offload_optimizer_nvme_path: str | None = None
    offload_param_nvme_path: str | None = None
    zero3_save_16bit_model: bool = False
    zero3_init_flag: bool | None = None
    deepspeed_moe_layer_cls_names: str | None = None


def _of_deepspeed(kind: str) -> str:
    if kind.lower() != "deepspeed":
        advice = "name it in `script`, after `accelerate launch --config_file`, and set `stages` to ddp or fsdp2"
        raise ValueError(f"a `ds_config` must have DEEPSPEED here, not {kind!r}; for another engine, {advice}")
    return kind


class AccelerateFile(_Keys):
    distributed_type: Annotated[str, AfterValidator(_of_deepspeed)]
    deepspeed_config: _DeepSpeed = Field(default_factory=_DeepSpeed)
    mixed_precision: Precision | None = None
    dynamo_config: dict[str, str | None] = {}
    parallelism_config: dict[str, Any] = {}


def resolved(document: Document, file: AccelerateFile, root: Path, for_script: bool) -> tuple[dict[str, Any], Launcher]:
    section = file.deepspeed_config
    if file.parallelism_config:
        advice = "set its PARALLELISM_CONFIG_ variables under `env`, and take it out of this file"
        raise document.error(("parallelism_config",), f"zeromatrix doesn't pass it on; {advice}")
    files = []
    if named := section.deepspeed_config_file:
        # accelerate looks in the working folder, which for a cell is that of matrix.yaml.
        files = [place / named for place in (root, document.path.parent) if (place / named).is_file()][:1]
        if not files:
            raise document.error(("deepspeed_config", "deepspeed_config_file"), f"no file {named!r}")
    config = ds_config.read(files[0], for_script) if files else _built(section)
    stated, wanted = ds_config.stated_dtype(config), file.mixed_precision
    if wanted and wanted != "no":
        if stated not in (None, "fp32", wanted):
            raise document.error(("mixed_precision",), f"{wanted!r} contradicts {named}, which sets {stated}")
        block = config.setdefault(wanted, {"enabled": "auto", **({"auto_cast": True} if wanted == "fp16" else {})})
        block["enabled"] = block.get("enabled", False) in ("auto", True)
    elif wanted and not stated and not for_script:  # a script may still ask for 16 bits, as Trainer's --bf16 does
        config["bf16"] = {"enabled": False}
    return config, Launcher(_variables(file), files)


def _built(section: _DeepSpeed) -> dict[str, Any]:
    zero: dict[str, Any] = {
        "stage": section.zero_stage,
        "stage3_gather_16bit_weights_on_model_save": section.zero3_save_16bit_model,
    }
    for offload in ds_config.OFFLOADS:
        if (device := getattr(section, f"{offload}_device")) != "none":
            path = {"nvme_path": getattr(section, f"{offload}_nvme_path")} if device == "nvme" else {}
            zero[offload] = {"device": device, **path}
    return {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": section.gradient_accumulation_steps or "auto",
        "gradient_clipping": "auto" if section.gradient_clipping is None else section.gradient_clipping,
        "zero_optimization": zero,
    }


def _variables(file: AccelerateFile) -> dict[str, str]:
    section = file.deepspeed_config
    values = {
        "MIXED_PRECISION": file.mixed_precision,
        "GRADIENT_ACCUMULATION_STEPS": section.gradient_accumulation_steps,
        "DEEPSPEED_ZERO3_INIT": None if section.zero3_init_flag is None else str(section.zero3_init_flag).lower(),
        "DEEPSPEED_MOE_LAYER_CLS_NAMES": section.deepspeed_moe_layer_cls_names,
        **{f"DYNAMO_{key.upper().removeprefix('DYNAMO_')}": value for key, value in file.dynamo_config.items()},
    }
    return {f"ACCELERATE_{name}": str(value) for name, value in values.items() if value is not None}
