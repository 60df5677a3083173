"""Has the libraries that ask for a GPU before they call a kernel accept its substitute."""

from __future__ import annotations

from typing import Any

from ...base.patching import when_imported, wrap, wrap_everywhere


def _yes(*_: Any, **__: Any) -> bool:
    return True


def _offer_flash_attention(import_utils: Any, release: int) -> None:
    name = f"flash_attention_{release}"
    hub_kernel = f"flash-attn{release}"

    def building(build: Any, model: Any, /, config: Any, *args: Any, **kwargs: Any) -> None:
        if hub_kernel in str(config._attn_implementation):  # the hub's build of the same kernel
            config._attn_implementation = name
        build(model, config, *args, **kwargs)

    def accept(modeling: Any) -> None:
        for check in ("_flash_attn_can_dispatch", f"_flash_attn_{release}_can_dispatch"):
            wrap(modeling.PreTrainedModel, check, _on_any_device)
        wrap(modeling.PreTrainedModel, "__init__", building)

    wrap_everywhere(import_utils, f"is_flash_attn_{release}_available", _yes)
    when_imported("transformers.modeling_utils", accept)


def _on_any_device(check: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An architecture without flash attention is still refused. Only the test of the weights' device is left out."""
    has_release = check.__name__ == "_flash_attn_can_dispatch" and args
    return check(model, *args[: 1 if has_release else 0], **{**kwargs, "is_init_check": True})


def offer_flash_attention_2(import_utils: Any) -> None:
    _offer_flash_attention(import_utils, 2)


def offer_flash_attention_3(import_utils: Any) -> None:
    _offer_flash_attention(import_utils, 3)


def offer_xformers(processors: Any) -> None:
    """diffusers first tries the kernel on a GPU."""

    def choosing(choose: Any, attention: Any, use_xformers: bool, *args: Any, **kwargs: Any) -> None:
        if not use_xformers:
            choose(attention, use_xformers, *args, **kwargs)
        elif type(attention.processor).__name__ in ("AttnProcessor", "AttnProcessor2_0"):
            attention.set_processor(processors.XFormersAttnProcessor())

    wrap(processors.Attention, "set_use_memory_efficient_attention_xformers", choosing)
