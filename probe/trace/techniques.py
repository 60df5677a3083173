"""Notes whether a run recomputes activations, and which fused kernels it uses. The axes that vary those ask."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch.utils import checkpoint

from zeromatrix.protocol.trace import TraceHeader

from ..audit.watcher import Watcher
from ..base.patching import wrap
from ..engines.protocol import Engine

# By the names of their nodes in autograd's graph.
KERNELS = {"fused attention": re.compile("ScaledDotProduct|FlashAttn|FlexAttention"), "Liger": re.compile("Liger")}
REENTRANT_CHECKPOINT = "CheckpointFunctionBackward"


def note_checkpoints(header: TraceHeader) -> None:
    """One that is not reentrant leaves no node in the graph. Dynamo knows `checkpoint` itself, so that stays."""

    def starting(start: Any, /, *args: Any, **kwargs: Any) -> None:
        header.recomputes = header.recomputes or torch.is_grad_enabled()
        start(*args, **kwargs)

    wrap(checkpoint._CheckpointFrame, "__init__", starting)


class TechniqueWatch(Watcher):
    """Reads the first micro-batch's graph. A compiler hides its inside, so it reads the model too."""

    def __init__(self, header: TraceHeader) -> None:
        self._header = header
        self._has_looked = False
        self._nodes: set[str] = set()

    def engine_started(self, engine: Engine) -> None:
        self._model = engine.module

    def graph_built(self, roots: list[torch.Tensor]) -> None:
        if not self._has_looked:
            self._nodes |= {type(node).__name__ for node in graph_nodes(roots)}

    def backward_ends(self) -> None:
        if self._has_looked:
            return
        self._has_looked = True
        nodes, modules = self._nodes, list(self._model.modules())
        kernels = {name for name, pattern in KERNELS.items() if any(map(pattern.search, nodes))}
        configs = filter(None, (vars(module).get("config") for module in modules))
        if any(getattr(config, "_attn_implementation", None) not in (None, "eager") for config in configs):
            kernels.add("fused attention")
        if any(type(module).__module__.startswith("liger_kernel") for module in modules):
            kernels.add("Liger")
        self._header.kernels = sorted({*self._header.kernels, *kernels})
        is_compiled = any("CompiledFunction" in name for name in nodes)
        if REENTRANT_CHECKPOINT in nodes or (is_compiled and any(map(_asks_for_checkpoints, modules))):
            self._header.recomputes = True


def _asks_for_checkpoints(module: torch.nn.Module) -> bool:
    flags = (value for name, value in vars(module).items() if "checkpoint" in name)
    return type(module).__name__ == "CheckpointWrapper" or any(flag is True for flag in flags)


def graph_nodes(roots: list[torch.Tensor]) -> set[Any]:
    waiting = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(waiting)
    while waiting:
        earlier = {node for node, _ in waiting.pop().next_functions if node is not None} - seen
        seen |= earlier
        waiting += earlier
    return seen
