"""What trains the model. The rest of the probe sees only `protocol`, this table, and the modules beside them."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .protocol import Adapter

# The module of each adapter, which has it as `ADAPTER`.
ADAPTERS = {"deepspeed": ".deepspeed.adapter", "torch": ".pytorch.adapter"}
_selected = "deepspeed"


def select(name: str) -> None:
    global _selected
    _selected = name


def adapter() -> Adapter:
    return importlib.import_module(ADAPTERS[_selected], __name__).ADAPTER
