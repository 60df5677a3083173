"""Hears of each model that a script saves, and notes what the live models were at that moment."""

from __future__ import annotations

import functools
import inspect
import os
import traceback
from pathlib import Path
from typing import Any, Callable

import torch

from zeromatrix.protocol.checks import Outcome, worst
from zeromatrix.protocol.stages import shards_weights
from zeromatrix.protocol.trace import OBSERVATION_WIDTH, Observation

from ..audit.audit import Audit
from ..base.models import models_beside, name_of
from ..base.objects import derives_from
from ..base.patching import when_imported, wrap
from ..base.stops import describe
from ..inspection.origins import SOURCE
from ..inspection.passes import PassWatch
from ..tensors import ranks
from ..trace.surroundings import SurroundingsWatch
from . import states
from .fingerprints import fingerprints, is_whole, sampled
from .folders import SavedFolder
from .history import WeightHistory
from .loading import Recipe

# Each library's module, class and method.
SAVING_METHODS = (
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained"),
    ("peft.peft_model", "PeftModel", "save_pretrained"),
    ("diffusers.models.modeling_utils", "ModelMixin", "save_pretrained"),
    ("diffusers.loaders.peft", "PeftAdapterMixin", "save_lora_adapter"),
)
# Their checkpoints hold shards, and the `resume` check tries them.
ENGINES = ("/deepspeed/", "/torch/distributed/")
LIBRARIES = ("transformers", "peft", "diffusers")


class Saves:
    """Make it before the script imports its libraries. `guarded` stands around the probe's own work."""

    def __init__(self, guarded: Callable[..., Any]) -> None:
        # Set once a step has been taken. What is saved before that is no trained model.
        self.audit: Audit | None = None
        self._guarded = guarded
        self._states: dict[str, states.SavedState] = {}
        self._folder: SavedFolder | None = None
        # The steps taken and a mark of this rank's weights at that save.
        self._moment: tuple[int, float] | None = None
        self._depth = 0
        wrap(torch, "save", self._saving_state)
        when_imported("safetensors.torch", lambda module: wrap(module, "save_file", self._saving_state))
        for module, kind, method in SAVING_METHODS:
            when_imported(module, functools.partial(self._follow, kind, method))
        when_imported("diffusers.loaders.lora_base", self._follow_pipelines)

    def _follow(self, kind: str, method: str, module: Any) -> None:
        wrap(getattr(module, kind, None), method, self._saving_model)

    def _follow_pipelines(self, module: Any) -> None:
        def writing(write: Any, /, *args: Any, **kwargs: Any) -> None:
            write(*args, **kwargs)
            if self.audit:
                self._guarded(self._note_pipelines_lora)(inspect.signature(write).bind(*args, **kwargs).arguments)

        wrap(module.LoraBaseMixin, "write_lora_layers", writing)
        module.LoraBaseMixin.write_lora_layers = staticmethod(module.LoraBaseMixin.write_lora_layers)

    def _saving_state(self, save: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = save(*args, **kwargs)
        if self.audit and not _is_an_engines_checkpoint():
            content, place, *_ = inspect.signature(save).bind(*args, **kwargs).arguments.values()
            is_path = isinstance(place, (str, os.PathLike))
            self._guarded(self._note_state)(content, os.path.basename(place) if is_path else "a checkpoint")
        return result

    def _note_state(self, content: Any, file: str) -> None:
        assert self.audit is not None
        if next(states.tensors_in(content), None) is None and file not in self._states:
            return
        model, history = self.audit.engine.module, self.audit.watcher(WeightHistory)
        others = {name_of(other): list(other.parameters()) for other in models_beside(model)}
        self._states.pop(file, None)  # the newest stands last
        state = self._states[file] = states.read(file, content, history, model, others)
        if self._depth:  # a library names and cuts its files as it likes
            return
        shares = {"the trained weights": len(state.trained) / max(len(history.untrained), 1)}
        shares |= {f"the weights of {name}": share for name, share in state.of_others.items()}
        for what, share in shares.items():
            observation = Observation("file", file, len(self.audit.trajectory) + 1, "", 0, holds=what)
            self.audit.watcher(SurroundingsWatch).add(observation, [share] * OBSERVATION_WIDTH)

    def _saving_model(self, save: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            result = save(model, *args, **kwargs)
        finally:
            self._depth -= 1
        folder = os.path.abspath(args[0] if args else kwargs["save_directory"])
        # Where ZeRO-3 gathers no weights, Trainer saves the config alone, beside the engine's checkpoint.
        has_no_weights = kwargs.get("state_dict") is not None and not kwargs["state_dict"]
        if self.audit and not (self._depth or has_no_weights) and os.path.isdir(folder):
            options = {"prefix": None, "weight_name": kwargs.get("weight_name") or _lora_file(folder)}
            is_lora = save.__name__ == "save_lora_adapter"
            self._guarded(self._note_folder)(model, _recipe(model, folder, options if is_lora else None))
        return result

    def _note_pipelines_lora(self, arguments: dict[str, Any]) -> None:
        assert self.audit is not None
        folder = os.path.abspath(arguments["save_directory"])
        prefixes = {key.partition(".")[0] for key in arguments["state_dict"]} & {"unet", "transformer"}
        models = [module for module in self.audit.engine.module.modules() if hasattr(module, "load_lora_adapter")]
        if prefixes and models and os.path.isdir(folder):
            options = {"prefix": prefixes.pop(), "weight_name": arguments.get("weight_name") or _lora_file(folder)}
            self._note_folder(models[0], _recipe(models[0], folder, options))

    def _note_folder(self, model: Any, recipe: Recipe | None) -> None:
        """The last folder of the trained model, or of one like it, counts. A pipeline also saves its frozen parts."""
        assert self.audit is not None
        engine, history = self.audit.engine, self.audit.watcher(WeightHistory)
        inside = set(map(id, model.parameters()))
        trained = {name: weight for name, weight in engine.module.named_parameters() if id(weight) in inside}
        if recipe is None or not (trained or type(model) in map(type, engine.module.modules())):
            return
        is_sharded = shards_weights(engine.stage) or bool(engine.mesh.degrees)
        # Shards can't be read by one rank. Any trained value will do then, as the script may have loaded its best.
        weights = {
            name: history.trained[name] if is_sharded else fingerprints(sampled(weight))
            for name, weight in trained.items()
            if name in history.untrained and (is_sharded or is_whole(weight))
        }
        dtypes = {engine.dtype, *(weight.dtype for weight in model.parameters())}
        recipe.narrow = next((dtype for dtype in (torch.bfloat16, torch.float16) if dtype in dtypes), None)
        self._folder = SavedFolder(model, recipe, f"the folder {Path(recipe.folder).name}", weights)
        self._moment = self._now()
        if is_sharded:
            self._folder.why_no_output = "the model is sharded, and could not be called as it was saved"
        else:
            self._try(self._folder)

    def _now(self) -> tuple[int, float]:
        assert self.audit is not None and self.audit.layout is not None
        shards = [weight.shard()[1] for weight in self.audit.layout.optimized]
        return len(self.audit.trajectory), sum(float(shard.sum(dtype=torch.float32)) for shard in shards)

    def _try(self, folder: SavedFolder) -> None:
        assert self.audit is not None
        calls = [call for one in self.audit.watcher(PassWatch).kept[:1] for call in one.calls]
        alike = [call for call in calls if type(folder.model) in map(type, call.module.modules())]
        if not alike:
            return
        surroundings = self.audit.watcher(SurroundingsWatch)
        surroundings.is_muted = True
        try:
            with torch._dynamo.config.patch(disable=True):
                folder.try_on(alike[0])
        except Exception as error:  # it may be only a part of the model that was called
            folder.why_no_output = f"it can't be called as the training's model was: {describe(error)}"
        finally:
            surroundings.is_muted = False

    def try_sharded(self) -> None:
        """Every rank calls it at the script's end. Only one has saved, but a sharded model needs all for a pass."""
        if self.audit is None or not shards_weights(self.audit.engine.stage) or self.audit.engine.mesh.degrees:
            return
        model, folder = self.audit.engine.module, self._folder
        is_as_saved = folder is not None and folder.model is model and self._moment == self._now()
        if ranks.gathered(is_as_saved, ranks.world())[0]:
            self._try(folder or SavedFolder(model, Recipe("", "model", ("", "")), "", {}))
            self.audit.engine.weights.release()

    def judged(self, scratch: Path, seconds: float) -> Outcome | None:
        """None if the script has saved no model. It calls no collective."""
        if self.audit is None:
            return None
        of_states = states.judged(list(self._states.values()))
        if self._folder is None or not os.path.isdir(self._folder.recipe.folder):
            return of_states
        of_folder = self._folder.judged(scratch, seconds)
        # A library renames and joins tensors as it saves them, so only a wrong value counts.
        return worst([of_folder, of_states]) if of_states and of_states.status == "failed" else of_folder


def _is_an_engines_checkpoint() -> bool:
    codes = [frame.f_code for frame, _ in traceback.walk_stack(None)]
    is_whole_model = any(code.co_name == "save_16bit_model" for code in codes)
    return not is_whole_model and any(folder in code.co_filename for code in codes for folder in ENGINES)


def _lora_file(folder: str) -> str | None:
    return next((name for name in sorted(os.listdir(folder)) if name.startswith("pytorch_lora_weights.")), None)


def _recipe(model: Any, folder: str, lora_options: dict[str, Any] | None) -> Recipe | None:
    """None if a new process would not find the model's class or the base of its adapter, or needs a GPU for them."""
    is_peft = derives_from(type(model), "PeftModel")
    base = model.get_base_model() if is_peft else model
    # FSDP2 gives a model a class of its own making.
    kind = next(kind for kind in type(base).__mro__ if not kind.__name__.startswith("FSDP"))
    if kind.__module__.partition(".")[0] not in LIBRARIES or getattr(base, "is_quantized", False):
        return None
    names = kind.__module__, kind.__name__
    if not is_peft and lora_options is None:
        return Recipe(folder, "model", names)
    if SOURCE not in vars(base):
        return None
    if lora_options is not None:
        return Recipe(folder, "lora", names, vars(base)[SOURCE], lora_options)
    return Recipe(folder, "peft", names, vars(base)[SOURCE], vocabulary=getattr(base.config, "vocab_size", 0))
