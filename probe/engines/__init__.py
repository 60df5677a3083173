"""What trains the model. The rest of the probe sees only `protocol`, `layout`, `weights` and this table."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .protocol import Adapter

# The module of each adapter, which has it as `ADAPTER`.
ADAPTERS = {"deepspeed": ".deepspeed.adapter", "torch": ".plain.adapter"}


def adapter(name: str = "deepspeed") -> Adapter:
    return importlib.import_module(ADAPTERS[name], __name__).ADAPTER
