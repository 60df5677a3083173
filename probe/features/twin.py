"""The one case that has a running engine's features, with that engine's own config."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import Any

from zeromatrix.protocol.checks import Outcome
from zeromatrix.protocol.features import AXES, HALF, OPTIONS

from ..base.stops import as_stop
from .cases import PLAIN, VALUES, Case, features_of, is_valid, merged, recipe_of
from .driving import Driving
from .recipe import Recipe

# The keys that bear on the weights. The rest are about logs, files and other things that a twin must not touch.
KEPT = (
    "zero_optimization",
    "data_types",
    "communication_data_type",
    "torch_autocast",
    "prescale_gradients",
    "gradient_predivide_factor",
    "disable_allgather",
)
# Under these the weights differ from torch's on purpose.
UNLIKE_TORCH = (
    *("zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients", "zenflow"),
    *("fp16_master_weights_and_grads", "bf16_master_weights_and_grads"),
)
# A twin's tensors are tiny, so its sizes come from the case.
SIZES = ("bucket_size", "threshold", "max_live_parameters", "max_reuse_distance", "sub_group_size")
# A case's features as a user knows them from a config or a script. The key is a feature, or else its axis.
WORDS = {
    "stage": "ZeRO-{}",
    "accumulation": "gradient accumulation",
    "clipping": "gradient clipping",
    "offload": "CPU offload of {}",
    "offload=both": "CPU offload of optimizer and parameters",
    "given": "the optimizer from the config",
    "groups": "several parameter groups",
    "scheduler": "a {} scheduler",
    "buckets": "several reduce buckets",
    "persistent": "non-persistent parameters",
    "model": "{} weights",
    "loss": "a loss term outside the model's output",
    "driver": "stepped through {}",
}


@dataclass(frozen=True)
class Twin:
    features: str
    recipe: Recipe


def twin_of(engine: Any, driving: Driving, ranks: int) -> Twin | Outcome:
    """The small training with this engine's features; where there can be none, the outcome of `settings`."""
    try:
        if key := _unlike_torch(engine._config._param_dict):
            return Outcome("skipped", detail=f"plain torch has nothing like the config's {key}")
        case = _case(engine, driving)
        features, recipe = _in_words(features_of(case)), _recipe(engine, case, ranks)
        if engine.pipeline_parallelism:  # it scales the loss itself, and has optimizers of its own
            return Twin(f"{features}, as a pipeline", replace(recipe, driver="pipeline"))
        return Twin(features, recipe)
    except Exception as error:  # the other checks have no need of a twin
        return Outcome("error", detail=str(as_stop(error)), crashed=True)


def _in_words(features: Case) -> str:
    return ", ".join(WORDS.get(f"{axis}={name}", WORDS.get(axis, "{}")).format(name) for axis, name in features.items())


def _unlike_torch(config: dict[str, Any]) -> str:
    """The first key that rules a twin out, if any."""
    for key, value in config.items():
        if key in UNLIKE_TORCH and value:
            return key
        if isinstance(value, dict) and (found := _unlike_torch(value)):
            return found
    return ""


def _case(engine: Any, driving: Driving) -> Case:
    """A buffer, checkpointing, compiling and checkpoints stay plain: the script's own run and its audit show those."""
    parameters = list(engine.module.parameters())
    sizes = [getattr(parameter, "ds_numel", parameter.numel()) for parameter in parameters]
    tied = len(list(engine.module.named_parameters(remove_duplicate=False))) > len(parameters)
    offload = [_offloads(engine.zero_offload_optimizer()), _offloads(engine.zero_offload_param())]
    autocast = getattr(engine, "torch_autocast_enabled", bool)()
    scheduler = (engine.scheduler_name() or "").lower() if engine.client_lr_scheduler is None else "torch"
    dtypes = {"fp16": engine.fp16_enabled(), "bf16": engine.bfloat16_enabled(), "autocast": autocast}
    models = {"tied": tied, "frozen": not all(parameter.requires_grad for parameter in parameters)}
    has_groups = len(engine.basic_optimizer.param_groups) > 1 and not _takes_optimizers_rate(engine)
    wanted = {
        "stage": str(int(engine.zero_optimization_stage())),
        "dtype": next((name for name, is_on in dtypes.items() if is_on), ""),
        "accumulation": "3" if engine.gradient_accumulation_steps() > 1 else "",
        "clipping": "on" if engine.gradient_clipping() > 0 else "",
        "offload": ("", "optimizer", "parameters", "both")[offload[0] + 2 * offload[1]],
        "optimizer": _optimizer(engine.basic_optimizer),
        "given": "named" if engine.client_optimizer is None else "",
        "groups": "several" if has_groups else "",
        "scheduler": scheduler,
        "buckets": "small" if sum(sizes) > engine.zero_reduce_bucket_size() else "",
        "persistent": "none" if not all(getattr(parameter, "ds_persist", True) for parameter in parameters) else "",
        "model": next((name for name, holds in models.items() if holds), ""),
        "driver": driving.driver,
        "loss": "bypass" if driving.bypasses else "",
    }
    case = dict(PLAIN)
    for axis, name in wanted.items():
        if (axis, name) in VALUES and is_valid({**case, axis: name}):
            case[axis] = name
    return case


def _offloads(section: Any) -> bool:
    return section is not None and section.device != "none"


def _optimizer(optimizer: Any) -> str:
    return next((each.name for each in AXES["optimizer"] if each.sets["optimizer"] == type(optimizer).__name__), "")


def _takes_optimizers_rate(engine: Any) -> bool:
    return engine.scheduler_name() == "WarmupLR" and "warmup_max_lr" not in (engine.scheduler_params() or {})


def _recipe(engine: Any, case: Case, ranks: int) -> Recipe:
    recipe = recipe_of(case, ranks, "")
    own = {key: copy.deepcopy(value) for key, value in engine._config._param_dict.items() if key in KEPT}
    zero = own.get("zero_optimization", {})
    own["zero_optimization"] = {key: value for key, value in zero.items() if not key.endswith(SIZES)}
    for name in ("offload_optimizer", "offload_param"):  # its tensors are too small to be swapped
        if (zero.get(name) or {}).get("device") == "nvme":
            own["zero_optimization"][name] = {"device": "cpu", "pin_memory": zero[name].get("pin_memory", False)}
    own["zero_optimization"]["overlap_comm"] = bool(engine.zero_overlap_comm())
    if recipe.scheduler == "WarmupLR" and not _takes_optimizers_rate(engine):
        rate = OPTIONS[recipe.rule]["lr"]
        own["scheduler"] = {"params": {"warmup_max_lr": [rate, rate / 4] if recipe.groups else rate}}
    if recipe.autocast:
        recipe = replace(recipe, autocast=str(engine.torch_autocast_dtype()).removeprefix("torch."))
    rounds = "16" in str(engine.communication_data_type) + str(engine.get_data_types()[1])
    return replace(recipe, config=merged(recipe.config, own), limit=max(recipe.limit, HALF * rounds))
