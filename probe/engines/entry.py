"""Hears of each training call of the module through which a script starts a forward pass."""

from __future__ import annotations

from typing import Any, Callable

import torch
import torch._dynamo

from ..base.patching import Patches


def before_forward(entry: torch.nn.Module, call: Callable[[dict[Any, Any]], None]) -> Callable[[], None]:
    """`call` gets the arguments by position or keyword. Gives the function that ends it."""

    def hook(module: Any, args: Any, kwargs: Any) -> None:
        # While Dynamo traces the module, the call would be a break.
        if not torch._dynamo.is_compiling() and torch.is_grad_enabled():
            call({**dict(enumerate(args)), **kwargs})

    def compiled(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        hook(entry, args, kwargs)
        return original(*args, **kwargs)

    if getattr(entry, "_compiled_call_impl", None) is None:
        return entry.register_forward_pre_hook(hook, with_kwargs=True).remove
    patches = Patches()  # `Module.compile` compiles the hooks too
    patches.wrap(entry, "_compiled_call_impl", compiled)
    return patches.undo
