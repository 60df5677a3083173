"""What a DeepSpeed config, or the settings of a run, show of the features that a fault needs."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from zeromatrix.faults.catalogue import ZERO_STAGES
from zeromatrix.protocol.features import AXES

ZERO = "zero_optimization"
STAGE, ACCUMULATION = f"{ZERO}.stage", "gradient_accumulation_steps"
BATCH, MICRO_BATCH = "train_batch_size", "train_micro_batch_size_per_gpu"
OPTIMIZER, SCHEDULER = "optimizer.type", "scheduler.type"
# Stands for the value of a key that nothing shows.
UNKNOWN = "auto"

# The features that only the script decides.
OF_THE_SCRIPT = {
    "groups=several": "the optimizer has several parameter groups",
    "buckets=small": f"the model is larger than {ZERO}.reduce_bucket_size",
    "persistent=none": f"a weight is larger than {ZERO}.stage3_param_persistence_threshold",
    "init=zero.Init": "the model is built under zero.Init, as from_pretrained does at ZeRO-3",
    "model=tied": "the model has tied weights",
    "model=frozen": "the model has frozen weights, as with LoRA",
    "model=adapters": "the model has fp32 adapters on a frozen base, as with LoRA",
    "model=unused": "some steps don't use every trained weight",
    "model=reused": "the model runs one layer twice",
    "model=buffer": "the model has an fp32 buffer, such as rotary frequencies",
    "model=moe": "the model has DeepSpeed's MoE layers",
    "checkpointing=reentrant": "it uses activation checkpointing with use_reentrant=True",
    "checkpointing=nonreentrant": "it uses activation checkpointing with use_reentrant=False",
    "loss=bypass": "a term of the loss doesn't come from the engine's output, as with a regularizer",
    "driver=accelerate": "it trains with accelerate or Trainer",
    "driver=trainer": "it trains with Trainer",
    "driver=loss.backward": "the script calls loss.backward() in place of engine.backward()",
    "compile=on": "the model is compiled",
    "compile=deepcompile": "the model is compiled with DeepCompile",
    "resume=midway": "it resumes from a checkpoint",
    "export=state_dict": "you export with zero_to_fp32",
    "export=zero_to_fp32": "you export to one file with zero_to_fp32",
    "export=shards": "you export to shards with zero_to_fp32",
    "export=safetensors": "you export to safetensors with zero_to_fp32",
    "export=16bit": "you export with save_16bit_model",
}
# For each value of the axis, its usual name, and the words in the names of the optimizers that are of its kind.
OPTIMIZERS = {
    "adamw": ("Adam or AdamW", "adam"),
    "adam": ("Adam", "adam"),
    "fusedadam": ("FusedAdam", "adam"),
    "cpuadam": ("DeepSpeedCPUAdam", "adam"),
    "adagrad": ("Adagrad", "adagrad"),
    "cpuadagrad": ("DeepSpeedCPUAdagrad", "adagrad"),
    "fusedlion": ("FusedLion", "lion"),
    "cpulion": ("DeepSpeedCPULion", "lion"),
    "muon": ("Muon", "muon"),
}
SCHEDULERS = {each.name: each.sets["scheduler"] for each in AXES["scheduler"] if each.config}


class FaultCondition(NamedTuple):
    """One thing that a fault needs. Where the training is shown not to have it, there is no Condition but None."""

    # The user's setting where it is shown, and else a clause that can follow "if".
    text: str
    is_shown: bool = False


# It is met, and another condition says so already.
IMPLIED = FaultCondition("", True)


@dataclass(frozen=True)
class TrainingTraits:
    # With dotted keys. None where there is no config.
    config: Mapping[str, Any] | None = None
    ranks: int | None = None
    # Trainer or accelerate may add keys that the config lacks.
    is_filled_in: bool = False
    # These are the settings that an engine ran with, which name the script's own optimizer and scheduler too.
    has_run: bool = False
    # Where it is known without a config.
    stage: int | None = None
    uses_deepspeed: bool = True

    @classmethod
    def without_deepspeed(cls) -> "TrainingTraits":
        """DDP or FSDP2. A framework treats those as it does ZeRO-0."""
        return cls({}, is_filled_in=True, uses_deepspeed=False)

    @classmethod
    def of_config(
        cls, config: Mapping[str, Any], ranks: int | None = None, accelerate: bool = False
    ) -> "TrainingTraits":
        flat = dict(_dotted(config))
        return cls(flat, ranks, accelerate or UNKNOWN in flat.values())

    @classmethod
    def of_run(cls, settings: Mapping[str, str], ranks: int | None) -> "TrainingTraits":
        """`settings` are a run's stored conditions, each in JSON."""
        config: dict[str, Any] = dict.fromkeys(settings, UNKNOWN)
        for key, text in settings.items():
            with contextlib.suppress(ValueError):  # a long one was cut
                config[key] = json.loads(text)
        config[OPTIMIZER] = config.get("the optimizer", UNKNOWN)
        config[SCHEDULER] = config.get("the scheduler", UNKNOWN)
        return cls(config, ranks, has_run=True)

    @property
    def stages(self) -> frozenset[int]:
        stage = _number(self._get(STAGE, 0))
        return frozenset([int(stage)]) if stage in ZERO_STAGES and stage is not None else ZERO_STAGES

    def at_stages(self, stages: frozenset[int]) -> FaultCondition:
        """`stages` are those of its own that have the fault."""
        if len(self.stages) == 1:
            return self._shown(STAGE, 0) if self.uses_deepspeed else IMPLIED
        return (
            IMPLIED if stages == ZERO_STAGES else FaultCondition(f"{STAGE} is {' or '.join(map(str, sorted(stages)))}")
        )

    def on_several_ranks(self) -> FaultCondition | None:
        batch, micro, steps = (_number(self._get(key)) for key in (BATCH, MICRO_BATCH, ACCUMULATION))
        ranks = self.ranks or (batch / (micro * steps) if batch and micro and steps else None)
        if ranks is None or (self.has_run and ranks == 1):  # a trial may have fewer ranks than the real job
            return FaultCondition("it runs on several ranks")
        return FaultCondition(f"{ranks:g} ranks", True) if ranks > 1 else None

    def lacks(self, key: str) -> FaultCondition | None:
        if self.config is None or self.has_run or self._get(f"{key.partition('.')[0]}.type") is None:
            return FaultCondition(f"{key.rpartition('.')[2]} is not set")
        return None if key in self.config else FaultCondition(f"no {key}", True)

    def has(self, axis: str, value: str, stages: frozenset[int]) -> FaultCondition | None:
        match axis, value:
            case "dtype", _:
                return self._dtype(value)
            case "accumulation", _:
                return self._accumulates()
            case "accumulation_dtype", _:
                return self._is("data_types.grad_accum_dtype", value, None)
            case "clipping", _:
                return self._clips()
            case "optimizer", _:
                return self._optimizer(value)
            case "given", _:
                named = self._get("optimizer_name" if self.has_run else OPTIMIZER)
                return None if named is None else IMPLIED
            case "scheduler", _:
                return self._scheduler(value)
            case "offload", "both":
                both = [each for name in ("optimizer", "param") if (each := self._offloads(name))]
                text = " and ".join(each.text for each in both)
                return FaultCondition(text, all(each.is_shown for each in both)) if len(both) == 2 else None
            case "offload", _:
                return self._offloads("optimizer" if value == "optimizer" else "param")
            case "overlap_comm", _:
                return self._is(f"{ZERO}.{axis}", True, stages == {3} or (UNKNOWN if 3 in stages else False))
            case "reduce_scatter" | "contiguous_gradients", _:
                return self._is(f"{ZERO}.{axis}", False, True)
        return FaultCondition(OF_THE_SCRIPT[f"{axis}={value}"])

    def _get(self, key: str, default: Any = None) -> Any:
        if key == STAGE and self.stage is not None:
            return self.stage
        value = UNKNOWN if self.config is None else self.config.get(key)
        return default if value is None else value

    def _shown(self, key: str, default: Any = None) -> FaultCondition:
        value = self._get(key, default)
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        return FaultCondition(f"{key}: {json.dumps(value)}{' (the default)' * (self._get(key) is None)}", True)

    def _is(self, key: str, wanted: bool | str, default: Any) -> FaultCondition | None:
        value = self._get(key, default)
        value = _flag(value) if isinstance(wanted, bool) else value
        if value == UNKNOWN:
            return FaultCondition(f"{key} is {json.dumps(wanted)}")
        return self._shown(key, default) if str(value).lower() == str(wanted).lower() else None

    def _dtype(self, dtype: str) -> FaultCondition | None:
        if dtype == "autocast":
            return self._is("torch_autocast.enabled", True, UNKNOWN if self.has_run else False)
        if self._get(f"{'fp16' if dtype == 'bf16' else 'bf16'}.enabled") is True:
            return None
        return self._is(f"{dtype}.enabled", True, UNKNOWN if self.is_filled_in else False)

    def _accumulates(self) -> FaultCondition | None:
        if (steps := _number(self._get(ACCUMULATION))) is not None:
            return self._shown(ACCUMULATION) if steps > 1 else None
        batch, micro = _number(self._get(BATCH)), _number(self._get(MICRO_BATCH))
        if batch and micro:  # DeepSpeed divides one by the other, and by the ranks
            if batch <= micro * (self.ranks or 1):
                return None
            if self.ranks:
                return FaultCondition(f"{BATCH}: {batch:g}, which accumulates on {self.ranks} ranks", True)
            return FaultCondition(f"it runs on fewer than {batch / micro:g} ranks, so that {BATCH} takes accumulation")
        is_open = self.is_filled_in or self._get(ACCUMULATION) is not None
        is_open |= None not in (self._get(BATCH), self._get(MICRO_BATCH))
        return FaultCondition(f"{ACCUMULATION} is above 1") if is_open else None

    def _clips(self) -> FaultCondition | None:
        limit = _number(self._get("gradient_clipping"))
        if limit is None:  # the default differs between releases
            return FaultCondition("gradients are clipped")
        return self._shown("gradient_clipping") if limit > 0 else None

    def _offloads(self, what: str) -> FaultCondition | None:
        key = f"{ZERO}.offload_{what}.device"
        older = f"{ZERO}.cpu_offload{'_param' * (what == 'param')}"
        if _flag(self._get(older, False)) is True:
            return self._shown(older)
        device = str(self._get(key, "none")).lower()
        if device == "nvme":
            return FaultCondition("offload to NVMe does as offload to the CPU, which alone was tried")
        if device == "none":
            return None
        return self._shown(key) if device == "cpu" else FaultCondition(f'{key} is "cpu"')

    def _optimizer(self, value: str) -> FaultCondition | None:
        title, word = OPTIMIZERS[value]
        own = str(self._get(OPTIMIZER, UNKNOWN))
        if own == UNKNOWN:
            return FaultCondition(f"the optimizer is {title}")
        if word in own.lower().replace("muonwithauxadam", "muon"):
            return FaultCondition(f"the optimizer {own}", True) if self.has_run else self._shown(OPTIMIZER)
        # The suite names AdamW in the place of any other optimizer that fails in the same way.
        is_alike = value == "adamw" and own.lower() != "sgd"
        return FaultCondition(f"{own} does as AdamW, which was tried") if is_alike else None

    def _scheduler(self, value: str) -> FaultCondition | None:
        own = self._get(SCHEDULER)
        if own == UNKNOWN or (own is None and not self.has_run):
            name = f"DeepSpeed's {SCHEDULERS[value]}" if value in SCHEDULERS else "one of torch's"
            return FaultCondition(f"the scheduler is {name}")
        kind = str(own).lower() if str(own).lower() in SCHEDULERS else "torch"
        if kind != value:
            return None
        if own is None:  # the engine knows nothing of one that the script steps itself
            return FaultCondition("the scheduler is one of torch's")
        return FaultCondition(f"the scheduler {own}", True) if self.has_run else self._shown(SCHEDULER)


def _dotted(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _number(value: Any) -> float | None:
    """None for what someone else fills in, such as "auto" or "${STEPS}"."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _flag(value: Any) -> bool | str:
    """As pydantic reads it for DeepSpeed."""
    text = str(value).lower()
    return text in ("true", "1", "yes", "on") or (False if text in ("false", "0", "no", "off") else UNKNOWN)
