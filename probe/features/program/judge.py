"""Compares what DeepSpeed trained with what plain torch did."""

from __future__ import annotations

import math
from typing import Any

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param

from ..recipe import Recipe
from .export import exported
from .model import Net, parameters_of, start_value

# What was compared, how far it is off, and a sentence with both figures.
Finding = tuple[str, float, str]


def partitioned_master(engine: Any, parameter: torch.nn.Parameter) -> torch.Tensor | None:
    """With `round_robin_gradients` the weights are reordered, and DeepSpeed's own function reads another's master."""
    zero = engine.optimizer
    if not getattr(zero, "round_robin_gradients", False):
        return safe_get_full_fp32_param(parameter)
    group = next(at for at, members in enumerate(zero.bit16_groups) if any(each is parameter for each in members))
    flat, own = zero.bit16_groups_flat[group], zero.single_partition_of_fp32_groups[group].detach()
    ranks = zero.real_dp_process_group[group]
    first = flat.numel() // torch.distributed.get_world_size(ranks) * torch.distributed.get_rank(ranks)
    offset = (parameter.data_ptr() - flat.data_ptr()) // flat.element_size() - first
    whole = torch.zeros(parameter.numel(), dtype=torch.float32, device=parameter.device)
    start, end = max(offset, 0), min(offset + parameter.numel(), own.numel())
    if start < end:
        whole[start - offset : end - offset] = own[start:end]
    torch.distributed.all_reduce(whole, group=ranks)
    return whole.view_as(parameter)


def master_of(engine: Any, parameter: torch.nn.Parameter) -> torch.Tensor:
    """The module's 16-bit weights are too coarse to show a small update."""
    master = partitioned_master(engine, parameter)
    if master is not None:
        return master
    # Stage 0 keeps the masters in its wrapper: one for each parameter, or one for each group.
    for group, masters in zip(engine.optimizer.fp16_groups, engine.optimizer.optimizer.param_groups):
        flat = torch.cat([master.flatten() for master in masters["params"]])
        for candidate, master in zip(group, flat.split([member.numel() for member in group])):
            if candidate is parameter:
                return master.view_as(parameter)
    raise LookupError("DeepSpeed's fp32 master weights were not found")


def compared(what: str, name: str, found: torch.Tensor, right: torch.Tensor, size: float) -> Finding:
    error = float((found - right).norm()) / size if found.shape == right.shape else math.inf
    error = math.inf if math.isnan(error) else error
    norms = f"its norm is {found.norm():.4g} under DeepSpeed, and should be {right.norm():.4g}"
    return what, error, f"the {what} of {name} is off by {error:.2g}: {norms}"


def worst_finding(recipe: Recipe, engine: Any, right: dict[str, torch.Tensor], folder: str) -> Finding:
    starts = {name: start_value(name, value.shape) for name, value in right.items()}
    sizes = {name: float((value - starts[name]).norm()) for name, value in right.items()}
    # A tensor that hardly moves holds mostly rounding, so it is judged against a share of the largest update.
    sizes = {name: max(size, max(sizes.values()) / 10) for name, size in sizes.items()}
    found, trained = [], {}
    for name, parameter in parameters_of(recipe, engine.module).items():
        with deepspeed.zero.GatheredParameters([parameter]):
            weight = trained[name] = parameter.detach().to("cpu", torch.float32, copy=True)
        if recipe.dtype != "float32" and parameter.requires_grad:
            trained[name] = master_of(engine, parameter).detach().float().cpu()
            rounded = trained[name].to(parameter.dtype).float()
            found.append(compared("16-bit copy", name, weight, rounded, sizes[name]))
        found.append(compared("update", name, trained[name] - starts[name], right[name] - starts[name], sizes[name]))
        if recipe.export == "16bit":
            trained[name] = weight
    if recipe.model == "buffer":
        cosines = [(4095 * net.frequencies.float().cpu()).cos() for net in (engine.module, Net(recipe, plain=True))]
        off = (cosines[0] - cosines[1]).abs()
        if off.max() > recipe.limit:
            wrong, true = (float(values[off.argmax()]) for values in cosines)
            return "buffer", float(off.max()), f"a cosine of the fp32 buffer is {wrong:.3f}, and should be {true:.3f}"
    if recipe.export != "none":
        state = exported(recipe, engine, folder)
        for name, parameter in engine.module.named_parameters(remove_duplicate=False):
            owner = next(key for key, value in engine.module.named_parameters() if value is parameter)
            if name in state:
                found.append(compared("export", name, state[name].detach().float(), trained[owner], sizes[owner]))
            else:
                found.append(("export's names", 1.0, f"the export has {len(state)} tensors, and lacks {name}"))
    # A wrong update comes first, as it may bring the others after it.
    return max(found, key=lambda finding: (finding[0] == "update" and finding[1] > recipe.limit, finding[1]))
