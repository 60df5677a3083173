"""The table of features. The first value of each axis is its simplest, and a cause names only the others."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Value:
    name: str
    # What it changes in the ds_config, and in the recipe.
    config: dict[str, Any] = field(default_factory=dict)
    sets: dict[str, Any] = field(default_factory=dict)
    # The values of other axes without which it means nothing, separated by spaces.
    only: dict[str, str] = field(default_factory=dict)
    # A more common value that often shares its faults. Where that fails too, the cause names it instead.
    like: str = ""
    # How much more often than its neighbours it fills a free place: demanding values bring out faults of three.
    weight: float = 1.0
    # Slow, or lacking on many stacks. It gets cases of its own, so that no other pair depends on it.
    apart: bool = False
    # What the stack must offer: a key of `support.NEEDS`, and the builder of a C++ op.
    needs: str = ""
    op: str = ""
    # Rounding alone gives about a quarter of this at most. A case's limit is the highest of its values'.
    limit: float = 0.001


def _zero(**settings: Any) -> dict[str, Any]:
    return {"zero_optimization": settings}


def _optimizer(name: str, rule: str, passed: str, named: dict[str, Any], **more: Any) -> Value:
    sets = {"rule": rule, "options": OPTIONS[rule], "optimizer": passed}
    return Value(name, {"optimizer": {"type": rule, "params": {**OPTIONS[rule], **named}}}, sets, **more)


def _built(name: str, rule: str, passed: str, op: str, offload: str, **more: Any) -> Value:
    return _optimizer(name, rule, passed, {}, only={"offload": offload}, apart=True, op=op, **more)


def _scheduler(kind: str, **params: Any) -> Value:
    return Value(kind.lower(), {"scheduler": {"type": kind, "params": params}}, {"scheduler": kind, "steps": 5})


def _plainly(axis: str, name: str, **more: Any) -> Value:
    return Value(name, sets={axis: name}, **more)


# With a large eps Adam follows the size of the gradient, and doesn't amplify rounding.
_ADAM = {"lr": 0.02, "betas": (0.8, 0.9), "eps": 0.03, "weight_decay": 0.1}
OPTIONS: dict[str, dict[str, Any]] = {
    "SGD": {"lr": 0.05, "momentum": 0.5},
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "Adagrad": {"lr": 0.02, "eps": 0.03, "weight_decay": 0.1},
    "Lion": {"lr": 0.002, "betas": (0.8, 0.9), "weight_decay": 0.5},
    "Muon": {**_ADAM, "momentum": 0.8},
}
CPU = {"device": "cpu"}
ZERO, ZERO3 = {"stage": "1 2 3"}, {"stage": "3"}
OFFLOADED, NOT_OFFLOADED = "optimizer both", "none parameters"
# The limits for 16-bit weights, and for Lion, in which rounding can flip the sign of an update.
HALF, SIGNS = 0.05, 0.5
SMALL = 100  # elements; a weight has 225

AXES: dict[str, tuple[Value, ...]] = {
    "stage": tuple(Value(str(stage), _zero(stage=stage), {"stage": stage}) for stage in range(4)),
    "dtype": (
        Value("fp32"),
        Value("bf16", {"bf16": {"enabled": True}}, {"dtype": "bfloat16"}, weight=2, limit=HALF),
        Value(
            "fp16",
            {"fp16": {"enabled": True, "initial_scale_power": 7}},
            {"dtype": "float16"},
            like="bf16",
            apart=True,
            needs="fp16",
            limit=HALF,
        ),
        Value(
            "autocast",
            {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
            {"autocast": "bfloat16"},
            needs="autocast",
            limit=HALF,
        ),
    ),
    "accumulation": (
        Value("1"),
        Value("3", {"gradient_accumulation_steps": 3}, {"accumulation": 3}, weight=3),
    ),
    "accumulation_dtype": (
        Value("default", weight=3),
        Value("fp32", {"data_types": {"grad_accum_dtype": "fp32"}}),
        Value("bf16", {"data_types": {"grad_accum_dtype": "bf16"}}, only={"dtype": "bf16"}, weight=0.5),
    ),
    "clipping": (Value("off"), Value("on", {"gradient_clipping": 0.5}, {"clipping": 0.5})),
    "optimizer": (
        _optimizer("sgd", "SGD", "SGD", {}),
        _optimizer("adamw", "AdamW", "AdamW", {"torch_adam": True}),
        _optimizer("adam", "Adam", "Adam", {"torch_adam": True, "adam_w_mode": False}, like="adamw"),
        _optimizer("adagrad", "Adagrad", "Adagrad", {}, like="adamw"),
        _built("fusedadam", "AdamW", "FusedAdam", "FusedAdamBuilder", NOT_OFFLOADED, like="adamw"),
        _built("cpuadam", "AdamW", "DeepSpeedCPUAdam", "CPUAdamBuilder", OFFLOADED, like="adamw"),
        _built("cpuadagrad", "Adagrad", "DeepSpeedCPUAdagrad", "CPUAdagradBuilder", OFFLOADED, like="adamw"),
        _built("fusedlion", "Lion", "FusedLion", "FusedLionBuilder", NOT_OFFLOADED, like="adamw", limit=SIGNS),
        _built("cpulion", "Lion", "DeepSpeedCPULion", "CPULionBuilder", OFFLOADED, like="adamw", limit=SIGNS),
        _optimizer(
            "muon",
            "Muon",
            "",
            {"torch_adam": True},
            only={"given": "named"},
            like="adamw",
            apart=True,
            needs="muon",
            limit=0.3,
        ),
    ),
    "given": (Value("passed"), Value("named", sets={"named": True})),
    "groups": (Value("one"), Value("several", sets={"groups": True})),
    # Only the lengths are given: at their defaults, five steps would never leave the warm-up.
    "scheduler": (
        Value("none", weight=3),
        _scheduler("WarmupLR", warmup_num_steps=2),
        _scheduler("WarmupDecayLR", warmup_num_steps=2, total_num_steps=5),
        _scheduler("WarmupCosineLR", warmup_num_steps=2, total_num_steps=5),
        _scheduler("OneCycle", cycle_min_lr=0.002, cycle_max_lr=0.01, cycle_first_step_size=3),
        _scheduler("LRRangeTest", lr_range_test_step_size=2),
        _plainly("scheduler", "torch"),
    ),
    "offload": (
        Value("none"),
        Value("optimizer", _zero(offload_optimizer=CPU), only=ZERO),
        Value("parameters", _zero(offload_param=CPU), only=ZERO3),
        Value("both", _zero(offload_optimizer=CPU, offload_param=CPU), only=ZERO3, like="optimizer"),
    ),
    "buckets": (
        Value("large"),
        Value(
            "small",
            _zero(
                reduce_bucket_size=SMALL,
                allgather_bucket_size=SMALL,
                stage3_prefetch_bucket_size=SMALL,
                sub_group_size=SMALL,
            ),
            only=ZERO,
            weight=3,
        ),
    ),
    "overlap_comm": (Value("off"), Value("on", _zero(overlap_comm=True), only=ZERO)),
    "reduce_scatter": (Value("on", weight=2), Value("off", _zero(reduce_scatter=False), only=ZERO)),
    "contiguous_gradients": (Value("on", weight=2), Value("off", _zero(contiguous_gradients=False), only=ZERO)),
    "persistent": (
        Value("all"),
        Value(
            "none",
            _zero(stage3_param_persistence_threshold=0, stage3_max_reuse_distance=0, stage3_max_live_parameters=0),
            only=ZERO3,
            weight=3,
        ),
    ),
    "init": (Value("plain"), Value("zero.Init", sets={"zero_init": True}, only=ZERO3)),
    "model": (
        Value("plain"),
        _plainly("model", "tied"),
        _plainly("model", "frozen"),
        _plainly("model", "adapters", like="frozen"),
        _plainly("model", "unused"),
        _plainly("model", "reused"),
        _plainly("model", "buffer"),
        # zero_to_fp32 and save_16bit_model know nothing of experts that lie on other ranks.
        _plainly("model", "moe", only={"stage": "0 1 2", "export": "none"}),
    ),
    "checkpointing": (
        Value("none"),
        _plainly("checkpointing", "reentrant"),
        _plainly("checkpointing", "nonreentrant"),
    ),
    "loss": (Value("output", weight=2), Value("bypass", sets={"bypass": True})),
    "driver": (
        Value("engine"),
        _plainly("driver", "accelerate"),
        _plainly("driver", "trainer", like="accelerate"),
        _plainly("driver", "loss.backward", only=ZERO, needs="loss.backward"),
    ),
    "compile": (
        Value("off"),
        Value("on", apart=True, needs="compile"),
        Value("deepcompile", {"compile": {"deepcompile": True}}, only=ZERO, apart=True, needs="deepcompile"),
    ),
    "resume": (Value("none", weight=3), Value("midway", sets={"resume": True})),
    "export": (
        Value("none", weight=8),
        _plainly("export", "state_dict", only=ZERO),
        _plainly("export", "zero_to_fp32", only=ZERO, like="state_dict"),
        _plainly("export", "shards", only=ZERO, like="state_dict", needs="shards"),
        _plainly("export", "safetensors", only=ZERO, like="state_dict", apart=True, needs="safetensors"),
        Value("16bit", _zero(stage3_gather_16bit_weights_on_model_save=True), {"export": "16bit"}),
    ),
}

# What every case starts from. Defaults that have changed between releases are spelled out.
BASE_CONFIG: dict[str, Any] = {
    "train_micro_batch_size_per_gpu": 32,
    "gradient_clipping": 0.0,
    "zero_allow_untested_optimizer": True,
    "zero_force_ds_cpu_optimizer": False,
    **_zero(overlap_comm=False, reduce_bucket_size=100_000),
}

# Combinations that are no case.
EXCLUDED: tuple[dict[str, str], ...] = (
    # loss.backward() is divided by the accumulation at the engine's output, which this term never passes.
    {"accumulation": "3", "loss": "bypass", "driver": "loss.backward"},
    # ZeRO clips Muon's orthogonalised update, not the gradient.
    {"optimizer": "muon", "clipping": "on"},
    # Muon blows up the rounding in the gate's gradient, which has rank 1.
    {"optimizer": "muon", "model": "moe"},
    # Muon's own arithmetic would be compiled too, by Inductor.
    {"optimizer": "muon", "compile": "on"},
    {"optimizer": "muon", "compile": "deepcompile"},
    # DeepSpeed makes cpuadagrad of these.
    {"optimizer": "adagrad", "given": "named", "offload": "optimizer"},
    {"optimizer": "adagrad", "given": "named", "offload": "both"},
)

# Every pair of these axes' values is also tried with accumulation, and every triple of each further line.
WITH_ACCUMULATION = ("dtype", "offload", "buckets", "model", "checkpointing", "loss", "driver", "resume")
TRIPLES = (
    ("model", "checkpointing", "persistent"),
    ("model", "dtype", "init"),
    ("model", "dtype", "persistent"),
    ("scheduler", "groups", "resume"),
    ("dtype", "clipping", "offload"),
)
# It ends the name of a case that builds an op.
BUILD_MARK = "(C++ build)"


def spelled(features: dict[str, str]) -> str:
    return " ".join(f"{axis}={features[axis]}" for axis in AXES if axis in features)


def features_in(name: str) -> dict[str, str]:
    """The features that a case's or a cause's name spells out."""
    return dict(word.partition("=")[::2] for word in name.split() if "=" in word)
