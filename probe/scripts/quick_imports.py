"""Makes a script's imports of large libraries cheaper, without changing what they do or their order."""

from __future__ import annotations

import gc
import inspect
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from ..base.objects import derives_from, live_objects
from ..base.patching import wrap
from ..inspection.passes import TOKENIZERS

# Their imports make some hundred thousand objects that stay, and no model.
LARGE_LIBRARIES = (
    *("accelerate", "datasets", "diffusers", "huggingface_hub", "lightning", "pandas", "peft", "pytorch_lightning"),
    *("torchvision", "transformers", "trl"),
)


def start() -> None:
    """Freezes what imports make, so that neither a collection nor a search for the script's objects visits it."""
    may_freeze = True

    def importing(execute: Any, loader: SourceFileLoader, module: ModuleType) -> None:
        nonlocal may_freeze
        # torch asks where each custom operator is defined, and `inspect` would resolve every module's path for that.
        inspect.modulesbyfile[loader.path] = module.__name__
        is_outermost = may_freeze and gc.isenabled() and module.__name__.partition(".")[0] in LARGE_LIBRARIES
        if is_outermost:
            may_freeze = not _has_objects_of_a_training()
        if not (is_outermost and may_freeze):
            execute(loader, module)
            return
        gc.disable()
        try:
            execute(loader, module)
            gc.freeze()
        finally:
            gc.enable()

    gc.freeze()
    gc.enable()
    wrap(SourceFileLoader, "exec_module", importing)


def _has_objects_of_a_training() -> bool:
    """Once frozen, they would be neither found nor collected. An optimizer, a scheduler or an average has tensors."""
    return bool(live_objects(lambda kind: derives_from(kind, "Tensor", "Module", *TOKENIZERS)))
