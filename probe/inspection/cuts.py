"""Why do some weights never get a gradient? Their module may be idle or unused, or something cuts the gradient off."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch.nn import Module

from ..audit.audit import Audit
from ..tensors import ranks
from ..trace.techniques import graph_nodes
from .passes import PassWatch
from .replay import Call, float_outputs, hooked, replaying

Cut = Literal["detached", "in a checkpoint", "under no_grad"]
MOST_FAMILIES = 12
# An output has moved if it did so by this share, and by far more than between two equal calls.
LEAST_CHANGE, MARGIN = 1e-5, 10


def cut_off(audit: Audit, modules: dict[str, Module]) -> dict[str, Cut]:
    """Those of the modules that run, and whose output matters to the loss. Every rank must call it with the same."""
    watch = audit.watcher(PassWatch)
    cuts: dict[str, Cut] = {}
    with replaying(audit.engine, watch.modes):
        for call in watch.kept[0].calls:
            inside = set(call.module.modules())
            if suspects := {name: module for name, module in modules.items() if module in inside}:
                cuts |= _of_call(call, suspects)
    return cuts


def _of_call(call: Call, suspects: dict[str, Module]) -> dict[str, Cut]:
    ran: dict[Module, Cut] = {}
    made_by: dict[Any, Module] = {}

    def running(module: Module, args: Any, output: Any) -> None:
        made_by.update({tensor.grad_fn: module for tensor in float_outputs(output) if tensor.grad_fn})
        if torch.is_grad_enabled():
            ran[module] = "detached"
        else:  # the forward pass of an autograd function turns both kinds of gradient off
            ran[module] = "under no_grad" if torch._C._is_fwd_grad_enabled() else "in a checkpoint"

    with hooked(dict.fromkeys(suspects.values(), running)):
        usual = _used_outputs(call)
    if call.used_outputs:  # an expert that was idle in the training may be chosen now
        for node in graph_nodes(usual).intersection(made_by):
            ran.pop(made_by[node], None)
    if not ranks.over_ranks(len(ran))[0]:
        return {}
    least = max(LEAST_CHANGE, MARGIN * _distance(usual, _used_outputs(call)))
    families: dict[str, list[str]] = {}
    for name in suspects:
        families.setdefault(re.sub(r"\d+", "*", name), []).append(name)

    def matter(names: Sequence[str]) -> bool:
        with hooked({suspects[name]: _disturbed for name in names}):
            return bool(ranks.over_ranks(_distance(usual, _used_outputs(call)) > least)[0])

    if not matter(list(suspects)):
        return {}
    names = [name for family in list(families.values())[:MOST_FAMILIES] if matter(family) for name in family]
    return {name: ran[suspects[name]] for name in names if suspects[name] in ran}


def _used_outputs(call: Call) -> list[torch.Tensor]:
    """If the loss has used none, the script itself has cut them all off. Else the others are only beside the point."""
    outputs = float_outputs(call.again())
    used = sorted(call.used_outputs or range(1))
    return [outputs[place] for place in used if place < len(outputs)]


def _distance(usual: Sequence[torch.Tensor], other: Sequence[torch.Tensor]) -> float:
    pairs = [(was.detach().double(), now.detach().double()) for was, now in zip(usual, other) if was.shape == now.shape]
    return max(
        (
            float((now - was).nan_to_num(0).norm() / was.nan_to_num(0, 0, 0).norm().clamp(min=1e-30))
            for was, now in pairs
        ),
        default=0.0,
    )


def _disturbed(module: Module, args: Any, output: Any) -> Any:
    if type(output) is tuple and output:
        return (_disturbed(module, args, output[0]), *output[1:])
    if not (torch.is_tensor(output) and output.is_floating_point()):
        return output
    noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(output)
    return output + noise * output.detach().abs().mean().clamp(min=1)
