"""The parts of a model through which, by design, a sample's loss depends on the others in its micro-batch."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch

from zeromatrix.protocol.trace import BATCH_NORM, ROUTER_LOSS

from ..audit.watcher import AuditedStep, Watcher
from ..engines.protocol import Engine
from ..tensors.views import to_host
from .sketches import fold_of

# As transformers names the weights of its routers' losses, in a model or in its config.
ROUTER_COEFFICIENT = re.compile(r"(router_|moe_)?aux_loss_(coef|coeff|alpha)|router_z_loss_coef")
LEAST_SQUARE = 0.1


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


class CouplingWatch(Watcher):
    """A buffer that a pass changes makes each micro-batch depend on those before it, as in spectral norm.

    Args:
        uncouples: It turns off what it finds.
    """

    def __init__(self, *, uncouples: bool) -> None:
        self.couplings: list[str] = []
        self._uncouples = uncouples
        self._buffers: dict[str, torch.Tensor] | None = None
        # For each, the fold of its first value less that after the first pass.
        self._moves: dict[str, torch.Tensor] = {}
        self._has_looked = False

    def engine_started(self, engine: Engine) -> None:
        self._model = engine.module

    def _state(self) -> dict[str, torch.Tensor]:
        """Batch norm's running statistics don't enter its training."""
        norms = set(_batch_norms(self._model))
        return {
            f"{prefix}.{name}".lstrip("."): buffer
            for prefix, module in self._model.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if module not in norms and type(buffer) is torch.Tensor and buffer.layout == torch.strided
            if buffer.is_floating_point() and not buffer.is_meta
        }

    def forward_starts(self, arguments: dict[Any, Any]) -> None:
        if self._buffers is not None:
            return
        model, state = self._model, self._state()
        present = {BATCH_NORM: bool(_batch_norms(model)), ROUTER_LOSS: any(_router_coefficients(model))}
        self.couplings = [name for name, is_there in present.items() if is_there]
        self._moves = {name: fold_of(buffer) for name, buffer in state.items()}
        self._buffers = {name: buffer.clone() for name, buffer in state.items() if self._uncouples}
        if self._uncouples:
            _uncouple(model)

    def backward_ends(self) -> None:
        if self._has_looked and not self._uncouples:
            return
        state = self._state()
        if not self._has_looked:
            self._moves = {name: fold - fold_of(state[name]) for name, fold in self._moves.items() if name in state}
        self._has_looked = True
        for name, first in (self._buffers or {}).items():
            if name in state and state[name].shape == first.shape:
                state[name].data.copy_(first)

    def step_ends(self, step: AuditedStep) -> None:
        to_host(self._moves)
        if moved := [name for name, move in self._moves.items() if move.nan_to_num(0, 0, 0).any()]:
            owner = type(self._model.get_submodule(moved[0].rpartition(".")[0])).__name__.lstrip("_")
            self.couplings.append(f"the buffer {moved[0]} of {owner}, which every pass changes")
        self._moves = {}


def _uncouple(model: torch.nn.Module) -> None:
    for owner, name in list(_router_coefficients(model)):
        setattr(owner, name, 0.0)
    for norm in _batch_norms(model):
        norm.register_forward_pre_hook(_normalize_alone)


def _normalize_alone(norm: Any, inputs: Any) -> tuple[Any, ...]:
    """Each position is scaled by its own channels. With no normalization at all, a deep network would diverge."""
    values, like = inputs[0], inputs[0] if norm.weight is None else norm.weight
    norm.training = False  # before each call, as the script may call `train()` at any time
    norm.running_mean, norm.running_var = like.new_zeros(norm.num_features), like.new_ones(norm.num_features)
    size = (values.float().square().mean(1, keepdim=True) + LEAST_SQUARE).sqrt()
    return (values / size.to(values.dtype), *inputs[1:])
