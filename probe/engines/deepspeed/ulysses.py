"""Before DeepSpeed 0.18.2, Ulysses' `mpu` lacks a function without which `save_checkpoint` raises."""

from __future__ import annotations

import sys
import traceback
from pathlib import Path
from typing import Any

from ...base.imports import is_the_users
from ...base.own_files import is_the_probe

MISSING = "get_model_parallel_rank"
ADVICE = f"this release's Ulysses can't save a checkpoint unless its `mpu` is given `{MISSING}`, as the checks did"
# Their files stand between a script and its engine in every run.
CALLERS = ("/deepspeed/runtime/", "/deepspeed/__init__.py", "/deepspeed/utils/", "/torch/_dynamo/", "runpy")


def is_harmlessly_incomplete(mpu: Any) -> bool:
    """Whether it lacks that, in a script that never saves. If the script may, the checks must fail as it would."""
    if not hasattr(mpu, "initialize_sequence_parallel") or hasattr(mpu, MISSING):
        return False
    frames = [each.filename for each in traceback.extract_stack() if not is_the_probe(each.filename)]
    has_framework = any(not (is_the_users(path) or any(part in path for part in CALLERS)) for path in frames)
    loaded = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
    own = [Path(path) for path in {*frames, *loaded} if isinstance(path, str) and is_the_users(path)]
    return not (has_framework or any(path.is_file() and b"save_checkpoint" in path.read_bytes() for path in own))
