"""Saves, loads and exports by torch's own means: `torch.save` under DDP, and a distributed checkpoint under FSDP2."""

from __future__ import annotations

import importlib
import importlib.util
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from zeromatrix.protocol.stages import FSDP2

from ...tensors import ranks
from ..layout import Weight
from ..protocol import Exports
from .weights import reshard

if TYPE_CHECKING:
    from .engine import TorchEngine

FILE = "checkpoint.pt"
# A distributed checkpoint leaves these out of a weight's name.
WRAPPED = re.compile(r"(_orig_mod|_checkpoint_wrapped_module)\.")


def _distributed(part: str = "") -> Any:
    return importlib.import_module(f"torch.distributed.checkpoint{part}")


class TorchCheckpoints:
    def __init__(self, engine: TorchEngine) -> None:
        self._engine, self._is_sharded = engine, engine.stage == FSDP2

    def why_not(self) -> str:
        if type(self._engine.optimizer).__name__ == "ZeroRedundancyOptimizer":
            return "zeromatrix doesn't know how ZeroRedundancyOptimizer keeps its state"
        if self._is_sharded and self._renames_weights():
            return "the model renames its weights in its state dict, which only its own code can save"
        lacks_numpy = self._is_sharded and not importlib.util.find_spec("numpy")
        return "torch's distributed checkpoints need NumPy; add it to `install`" if lacks_numpy else ""

    def _renames_weights(self) -> bool:
        module = self._engine.module
        tensors = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
        own = {WRAPPED.sub("", name) for name, _ in tensors}
        return any(WRAPPED.sub("", key) not in own and not key.endswith("_extra_state") for key in module.state_dict())

    def counters(self) -> dict[str, Any]:
        return {}

    def _state(self) -> dict[str, Any]:
        engine = self._engine
        if self._is_sharded:
            reshard(engine.module)
            model, optimizer = _distributed(".state_dict").get_state_dict(engine.module, engine.optimizer)
        else:
            model, optimizer = engine.module.state_dict(), engine.optimizer.state_dict()
        scheduler = {"scheduler": engine.scheduler.state_dict()} if engine.scheduler else {}
        return {"model": model, "optimizer": optimizer, **scheduler}

    def save(self, folder: str) -> None:
        if self._is_sharded:
            _distributed().save(self._state(), checkpoint_id=folder)
        elif ranks.rank_in(ranks.world()) == 0:
            Path(folder).mkdir(parents=True, exist_ok=True)
            torch.save(self._state(), Path(folder, FILE))

    def new_engine(self) -> TorchEngine:
        return self._engine.started_anew()

    def load(self, folder: str) -> bool:
        engine = self._engine
        if not Path(folder, ".metadata" if self._is_sharded else FILE).exists():
            return False
        if self._is_sharded:
            # A weight that has had no gradient has no state. Whatever else is missing, the check will find.
            state, planner = self._state(), _distributed().DefaultLoadPlanner(allow_partial_load=True)
            _distributed().load(state, checkpoint_id=folder, planner=planner)
            _distributed(".state_dict").set_state_dict(
                engine.module, engine.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
            )
        else:
            state = torch.load(Path(folder, FILE), map_location="cpu", weights_only=False)
            engine.module.load_state_dict(state["model"], strict=False)
            engine.optimizer.load_state_dict(state["optimizer"])
        if engine.scheduler:
            engine.scheduler.load_state_dict(state["scheduler"])
        return True

    def why_unsaved(self, weight: Weight) -> str:
        return ""

    def exports(self, shard_bytes: int) -> Exports | str:
        if not self._is_sharded:
            return "the checkpoint holds the weights as they are"
        return Exports("dcp_to_torch_save", {"one file": self._export}, "", lambda weight: True)

    def _export(self, source: str, target: Path) -> None:
        _distributed(".format_utils").dcp_to_torch_save(source, target / FILE)
        saved = torch.load(target / FILE, map_location="cpu", mmap=True, weights_only=False)["model"]
        module = self._engine.module
        names = [name for name, _ in (*module.named_parameters(remove_duplicate=False), *module.named_buffers())]
        found = {name: saved[key] for name in names if (key := WRAPPED.sub("", name)) in saved}
        torch.save(found, target / "pytorch_model.bin")
