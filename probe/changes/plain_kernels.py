"""Attention is computed by plain matrix products, and Liger's kernels are left out."""

from __future__ import annotations

from typing import Any

import torch

from ..base.patching import Patches, when_imported, wrap

FUSED_ATTENTION = ("flash", "mem_efficient", "cudnn")


def apply(patches: Patches) -> None:
    for name in FUSED_ATTENTION:  # these switches are for every device
        if switch := getattr(torch.backends.cuda, f"enable_{name}_sdp", None):
            switch(False)
    when_imported("transformers.modeling_utils", _with_eager_attention)
    when_imported("transformers.training_args", _without_trainers_liger)
    when_imported("liger_kernel.transformers.monkey_patch", _without_liger)


def _with_eager_attention(module: Any) -> None:
    def building(build: Any, model: Any, /, config: Any, *args: Any, **kwargs: Any) -> None:
        config._attn_implementation = "eager"
        build(model, config, *args, **kwargs)

    wrap(module.PreTrainedModel, "__init__", building)


def _without_trainers_liger(module: Any) -> None:
    def checking(check: Any, arguments: Any, /, *args: Any, **kwargs: Any) -> None:
        vars(arguments).update({name: False for name in vars(arguments) if name.startswith("use_liger")})
        check(arguments, *args, **kwargs)

    wrap(module.TrainingArguments, "__post_init__", checking)


def _without_liger(module: Any) -> None:
    for name in [name for name in vars(module) if name.lstrip("_").startswith("apply_liger_kernel")]:
        wrap(module, name, lambda *_, **__: None)
