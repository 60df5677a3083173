"""The optimizers of bitsandbytes, whose 8-bit and paged states need its kernels."""

from __future__ import annotations

import inspect
import re
from typing import Any

import torch

ADAM = re.compile(r"(Paged)?AdamW?(8bit|32bit)?")
OPTIONS = ("lr", "betas", "eps", "weight_decay")


def replace(module: Any) -> None:
    for name, kind in vars(module).items():
        if ADAM.fullmatch(name):
            kind.__new__ = _torchs_adam


def _torchs_adam(kind: Any, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
    """Its Adam decays the weights as AdamW does."""
    given = inspect.signature(kind.__init__).bind(None, *args, **kwargs)
    given.apply_defaults()
    return torch.optim.AdamW(given.arguments["params"], **{name: given.arguments[name] for name in OPTIONS})
