"""Holds a folder that transformers, PEFT or diffusers has saved against the model as it was at that moment."""

from __future__ import annotations

import pickle
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from zeromatrix.protocol.blame import NOT_THE_STACK, cause_of
from zeromatrix.protocol.checks import Outcome

from .. import device
from ..base import rank_variables
from ..base.wording import some
from ..inspection.replay import Call, in_modes, mapped
from ..trace import randomness
from ..trace.inputs import MASK, POSITIONS, named_tensors
from . import loading
from .loading import Loaded, Recipe

# `generate` and a pipeline pass a batch's tensors, but not these, and none of a trainer's flags.
OF_THE_LOSS = ("labels", "shift_labels")
OF_PACKING = ("cu_seq", "seq_idx", "max_length_", "max_seqlen")
# Another device or kernel moves an output by less than this, and rounding by less than this multiple of its noise.
FLOORS, MARGIN = {"cpu": 1e-3, "other": 1e-2}, 4


@dataclass
class SavedFolder:
    model: Any
    recipe: Recipe
    # What messages call it.
    name: str
    # The fingerprints that each of the model's weights may have.
    weights: dict[str, set[int]]
    output: torch.Tensor | None = None
    # Why there is no output to compare.
    why_no_output: str = "the training's call of it was not seen"

    def try_on(self, call: Call) -> None:
        """Notes what the live model gives for that call's batch, without dropout."""
        kwargs = {
            name: value for name, value in call.kwargs.items() if named_tensors(value) and name not in OF_THE_LOSS
        }
        if "labels" in call.kwargs and getattr(getattr(self.model, "config", None), "is_encoder_decoder", False):
            kwargs["labels"] = call.kwargs["labels"]  # it makes its decoder's input from them
        kwargs = _unpacked(kwargs)
        call = replace(call, module=self.model, kwargs=kwargs)
        with torch.no_grad(), in_modes(dict.fromkeys(self.model.modules(), False)), randomness.kept():
            # The new process draws as the first of these does, but only if this one runs on the CPU too.
            first, second = (_seeded_output(call, seed) for seed in (0, 0 if device.is_cpu() else 1))
        if first is None or second is None or _distance(first, second) > FLOORS["cpu"]:
            self.why_no_output = "it gives no output that is the same twice"
            return
        self.output = first
        self.recipe.args, self.recipe.kwargs = mapped((call.args, kwargs), torch.Tensor.cpu)

    def judged(self, scratch: Path, seconds: float) -> Outcome:
        try:
            loaded = _loaded_elsewhere(self.recipe, scratch, seconds)
        except (subprocess.SubprocessError, pickle.PicklingError, AttributeError, TypeError) as error:
            return Outcome("skipped", detail=f"{self.name} could not be tried in a new process: {type(error).__name__}")
        if error_text := loaded.load_error:
            is_the_folders = loaded.has_base and not (NOT_THE_STACK.search(error_text) or cause_of(error_text))
            detail = f"{self.name} can't be loaded in a new process: {error_text}"
            return Outcome("failed" if is_the_folders else "skipped", detail=detail)
        if lost := [name for name, marks in self.weights.items() if not marks & loaded.fingerprints]:
            detail = f"loaded from {self.name}, {len(lost)} of {len(self.weights)} trained weights have other values"
            return Outcome("failed", len(lost), 0, f"{detail}: {some(lost)}")
        if self.output is None or loaded.output is None or self.output.shape != loaded.output.shape:
            why = loaded.call_error if self.output is not None else self.why_no_output
            detail = f"{self.name} holds the trained weights, but the model's output was not compared"
            return Outcome("skipped", detail=f"{detail}: {why or 'it has another shape'}")
        return self._of_the_output(self.output, loaded.output, loaded.narrow_output)

    def _of_the_output(self, live: torch.Tensor, wide: torch.Tensor, narrow: torch.Tensor | None) -> Outcome:
        noise = 0.0 if narrow is None else _distance(wide, narrow)
        limit = max(FLOORS["cpu" if device.is_cpu() else "other"], MARGIN * noise)
        distance = _distance(live, wide)
        if distance <= limit:
            detail = f"loaded from {self.name} in a new process, the model has the trained weights and the same output"
            return Outcome("passed", distance, limit, detail)
        detail = (
            f"loaded from {self.name} in a new process, the model's output is off by {distance:.2%} on a batch that it "
            f"trained on, where rounding explains {limit:.2%}. The trained weights are there, so look for a setting, "
            "a frozen weight or a patch that the folder lacks"
        )
        return Outcome("failed", distance, limit, detail)


def _unpacked(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Each packed row as one sample. The marks between samples need the training's own attention kernel."""
    plain = {name: value for name, value in kwargs.items() if not name.startswith(OF_PACKING)}
    positions, mask = kwargs.get(POSITIONS), kwargs.get(MASK)
    if isinstance(positions, torch.Tensor) and positions.dim() == 2 and (positions[:, 1:] == 0).any():
        del plain[POSITIONS]
    if isinstance(mask, torch.Tensor) and mask.dim() == 2:
        plain[MASK] = (mask != 0).to(mask.dtype)
    return plain


def _seeded_output(call: Call, seed: int) -> torch.Tensor | None:
    torch.manual_seed(seed)
    return loading.main_output(call.again(), call.kwargs)


def _distance(reference: torch.Tensor, other: torch.Tensor) -> float:
    return float((other - reference).norm() / reference.norm().clamp(min=1e-30))


def _loaded_elsewhere(recipe: Recipe, scratch: Path, seconds: float) -> Loaded:
    question, answer = scratch / "recipe.pickle", scratch / "loaded.pickle"
    question.write_bytes(pickle.dumps(recipe))
    # Every Python that a rank starts has the probe registered.
    program = f"import sys; from {loading.__name__} import main; main(*sys.argv[1:])"
    variables = rank_variables.for_a_lone_process()
    subprocess.run([sys.executable, "-c", program, question, answer], env=variables, timeout=seconds, check=True)
    loaded: Loaded = pickle.loads(answer.read_bytes())
    return loaded
