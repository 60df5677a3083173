"""Resumes a checkpoint on other ranks as a user would: through `ds_to_universal` and `load_universal`."""

from __future__ import annotations

import argparse
import importlib
import inspect
import tempfile
from pathlib import Path
from typing import Any, Callable

import torch

from zeromatrix.protocol.state import RESUME_NOTE

from ...base.stops import NotMeasured, describe


def load_as_universal(
    reshards: bool, note: Callable[[str, str], None], load: Any, engine: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Stands around `load_checkpoint` in a resumed run. Each rank converts for itself."""
    call = inspect.signature(load).bind(engine, *args, **kwargs)
    folder = Path(call.arguments["load_dir"])
    latest, is_the_users_way = folder / "latest", engine.load_universal_checkpoint()
    tag = str(call.arguments.get("tag") or (latest.read_text("utf-8").strip() if latest.exists() else ""))
    if not (tag and (reshards or is_the_users_way)) or (folder / tag / "zero").exists():
        return load(engine, *args, **kwargs)
    with tempfile.TemporaryDirectory() as converted:
        options = argparse.Namespace(
            input_folder=str(folder / tag),
            output_folder=str(Path(converted, tag)),
            num_extract_workers=1,
            num_merge_workers=1,
            keep_temp_folder=False,
            strict=True,
            inject_missing_state=True,
        )
        try:
            importlib.import_module("deepspeed.checkpoint.ds_to_universal").main(options)
        except Exception as error:
            raise NotMeasured(f"ds_to_universal can't convert the checkpoint: {describe(error)}") from error
        engine._config.load_universal_checkpoint = True
        call.arguments.update(load_dir=converted, tag=tag)
        loaded = load(*call.args, **call.kwargs)
        if engine.zero_optimization_stage() == 3 and not is_the_users_way:
            _restore_groups(engine, Path(converted, tag, "zero", "optimizer_state.pt"), note)
        return loaded


def _restore_groups(engine: Any, file: Path, note: Callable[[str, str], None]) -> None:
    """ZeRO-3 gives every group the first one's settings and step counter.

    That can't harm a config that loads no universal checkpoint, but it would hide whatever else goes wrong.
    """
    saved = torch.load(file, map_location="cpu", weights_only=False)["optimizer_state_dict"]["param_groups"]
    lost: set[str] = set()
    for group, saved_group in zip(engine.basic_optimizer.param_groups, saved):
        differing = {key: value for key, value in saved_group.items() if key != "params" and group.get(key) != value}
        group.update(differing)
        lost.update(differing)
    counted = [state for state in engine.basic_optimizer.state.values() if torch.is_tensor(state.get("step"))]
    if len({id(state["step"]) for state in counted}) < len(counted):  # each would then count the others' steps too
        lost.add("step counter")
        for state in counted:
            state["step"] = state["step"].clone()
    if lost:
        fault = "from a universal checkpoint, ZeRO-3 gives every parameter group the first one's"
        remedy = "which was set back here, as your script must do too"
        note(RESUME_NOTE, f"{fault} {' and '.join(sorted(lost))}, {remedy}")
