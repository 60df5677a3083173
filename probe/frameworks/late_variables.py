"""Lets a script's first lines set HF_HOME and its kin, though the stack's import has brought Hugging Face along.

The probe imports DeepSpeed before the script starts, and its earlier releases import transformers.
"""

from __future__ import annotations

import inspect
import os
import runpy
import sys
from typing import Any

from ..base.patching import wrap

CONSTANTS = "huggingface_hub.constants"
VARIABLES = ("HF_", "HUGGINGFACE_", "TRANSFORMERS_", "XDG_CACHE_HOME")
READERS = ("huggingface_hub", "transformers")
# Once the script has imported one of these, its variables come too late in a real run too.
IMPORTERS = (*READERS, "deepspeed", "accelerate", "datasets", "diffusers", "peft", "trl")


def follow() -> None:
    def setting(set_variable: Any, variables: Any, name: Any, value: Any) -> None:
        if not (isinstance(name, str) and name.startswith(VARIABLES)) or _comes_after_an_import():
            set_variable(variables, name, value)
            return
        before = _constants()
        set_variable(variables, name, value)
        _replace({key: (before[key], now) for key, now in _constants().items() if now != before[key]})

    if CONSTANTS in sys.modules:
        wrap(type(os.environ), "__setitem__", setting)


def _comes_after_an_import() -> bool:
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name == "<module>" and any(map(_is_of_an_importer, frame.f_globals.values())):
            return True
        frame = frame.f_back
    return False


def _is_of_an_importer(value: Any) -> bool:
    name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    return isinstance(name, str) and name.partition(".")[0] in IMPORTERS


def _constants() -> dict[str, Any]:
    """As they would be if the hub's library were imported now."""
    values = runpy.run_path(str(sys.modules[CONSTANTS].__file__))
    return {name: value for name, value in values.items() if isinstance(value, (str, bool, int))}


def _replace(changed: dict[str, tuple[Any, Any]]) -> None:
    """Each has its old and its new value. Other modules have copied them, some under other names."""
    texts = {was: now for was, now in changed.values() if isinstance(was, str) and was}
    if "HF_HUB_OFFLINE" in changed:
        changed["_is_offline_mode"] = changed["HF_HUB_OFFLINE"]
    if "HF_HOME" in changed:
        was, now = changed["HF_HOME"]
        texts[os.path.join(was, "modules")] = os.path.join(now, "modules")
    holders: list[Any] = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in READERS]
    holders.append(getattr(sys.modules.get("huggingface_hub.hf_api"), "api", None))
    for holder in filter(None, holders):
        for name, value in list(vars(holder).items()):
            if name in changed:
                setattr(holder, name, changed[name][1])
            elif isinstance(value, str) and value in texts:
                setattr(holder, name, texts[value])
