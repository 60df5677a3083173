"""A workload module, seeded and moved to the cell's device and dtype."""

from __future__ import annotations

import importlib.util
import math
import sys
import weakref
from collections.abc import Mapping
from importlib import machinery
from pathlib import Path
from typing import Any

import torch

from zeromatrix.protocol.stages import Stage

from ..base.stops import NotMeasured, describe
from ..engines.protocol import Adapter, Engine
from ..engines.weights import DTYPES
from ..trace.randomness import seed


class LoadedWorkload:
    def __init__(self, adapter: Adapter, path: str, dtype: str, builtin: bool, stage: Stage) -> None:
        self.adapter, self.dtype = adapter, DTYPES[dtype]
        # The dtype in which the engine computes with each weight.
        self.dtypes: dict[str, torch.dtype] = {}
        self.sizes: dict[str, int] = {}
        self.trained: list[str] = []
        self._plain = False
        adapter.steer_building(lambda: stage == 3 and not self._plain, self.dtype)
        self._file = Path(path)
        self._handed_out: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        if not builtin:
            sys.path.insert(0, str(self._file.parent))
        taken = self._file.stem in sys.modules
        name = "zeromatrix_workload" if builtin or taken or "." in self._file.stem else self._file.stem
        try:
            spec = importlib.util.spec_from_loader(name, machinery.SourceFileLoader(name, path))
            assert spec is not None and spec.loader is not None
            self._module = sys.modules[name] = importlib.util.module_from_spec(spec)
            seed(0)
            spec.loader.exec_module(self._module)
        except (Exception, SystemExit) as error:
            raise NotMeasured(f"{self._file.name} can't be loaded: {describe(error)}") from error
        for function in ("model", "batch"):
            if not callable(getattr(self._module, function, None)):
                raise NotMeasured(f"{self._file.name} defines no {function}()")

    def note_weights(self, engine: Engine) -> None:
        self.dtypes, model, weights = self.adapter.compute_dtypes(engine), engine.module, engine.weights
        self.sizes = {name: math.prod(weights.shape(name)) for name in self.dtypes}
        self.trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]

    def model(self, plain: bool = False) -> torch.nn.Module:
        """A `plain` one is for plain torch."""
        seed(0)
        self._plain = plain
        try:
            model = self._module.model()
        finally:
            self._plain = False
        if not isinstance(model, torch.nn.Module):
            raise NotMeasured(f"model() in {self._file.name} returned {type(model).__name__}, not a torch.nn.Module")
        if model in self._handed_out:
            raise NotMeasured(f"model() in {self._file.name} must build a new module at each call")
        self._handed_out.add(model)
        return model.train()

    def batch(self, number: int) -> Any:
        seed(number)
        batch = self._module.batch()
        if not isinstance(batch, (torch.Tensor, tuple, list, Mapping)):
            raise NotMeasured(
                f"batch() in {self._file.name} returned {type(batch).__name__}, not a tensor, a tuple or a dict"
            )
        return batch

    def loss(self, model: Any, batch: Any, device: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
        batch = moved(batch, device, dtype or self.dtype)
        if isinstance(batch, Mapping):
            output = model(**batch)
        else:
            output = model(batch) if isinstance(batch, torch.Tensor) else model(*batch)
        if hasattr(self._module, "loss"):
            return self._module.loss(output)
        own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        if own is not None:
            return own
        squares = [tensor.float().square().mean() for tensor in _float_tensors(output)]
        if not squares:
            raise NotMeasured(f"the model's output holds no float tensor: define loss(output) in {self._file.name}")
        return sum(squares[1:], squares[0])


def moved(value: Any, device: Any, dtype: torch.dtype | None = None) -> Any:
    """Always a copy, so that a model that writes to its input can't change the next run's data."""
    if isinstance(value, torch.Tensor):
        return value.to(device=device, dtype=dtype if value.is_floating_point() else None, copy=True)
    if isinstance(value, Mapping):
        return {key: moved(item, device, dtype) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        items = [moved(item, device, dtype) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _float_tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value] if value.is_floating_point() else []
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return [tensor for item in value for tensor in _float_tensors(item)]
    return []
