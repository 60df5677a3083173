"""The parts of a model through which, by design, a sample's loss depends on the others in its micro-batch."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch

from zeromatrix.protocol.trace import BATCH_NORM, ROUTER_LOSS

# As transformers names the weights of its routers' losses, in a model or in its config.
ROUTER_COEFFICIENT = re.compile(r"(router_|moe_)?aux_loss_(coef|coeff|alpha)|router_z_loss_coef")


def _batch_norms(model: torch.nn.Module) -> list[Any]:
    norms = (each for each in model.modules() if isinstance(each, torch.nn.modules.batchnorm._BatchNorm))
    return [each for each in norms if each.training or each.running_mean is None]


def _router_coefficients(model: torch.nn.Module) -> Iterator[tuple[Any, str]]:
    for module in model.modules():
        config = vars(module).get("config")
        for owner in (module, config, getattr(config, "text_config", None)):
            for name, value in getattr(owner, "__dict__", {}).items():
                if isinstance(value, float) and value and ROUTER_COEFFICIENT.fullmatch(name):
                    yield owner, name


def couplings(model: torch.nn.Module) -> list[str]:
    present = {BATCH_NORM: bool(_batch_norms(model)), ROUTER_LOSS: any(_router_coefficients(model))}
    return [name for name, is_there in present.items() if is_there]


def uncouple(model: torch.nn.Module) -> None:
    for owner, name in list(_router_coefficients(model)):
        setattr(owner, name, 0.0)
    for norm in _batch_norms(model):
        # Before each call, as the script may call `train()` at any time.
        norm.register_forward_pre_hook(_use_running_statistics)


def _use_running_statistics(norm: Any, inputs: Any) -> None:
    norm.training = False
    if norm.running_mean is None:
        like = inputs[0] if norm.weight is None else norm.weight
        norm.running_mean, norm.running_var = like.new_zeros(norm.num_features), like.new_ones(norm.num_features)
