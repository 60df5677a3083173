"""The adaptation `small-model`: the script's own call loads or builds a small copy of its model."""

from __future__ import annotations

import hashlib
import json
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from zeromatrix.protocol.adaptations import SMALL_MODEL, Adapted
from zeromatrix.protocol.jobs import ScriptJob, TrainingJob

from ...base import rank_variables
from ...base.patching import when_imported, wrap_everywhere
from ...base.reporter import Reporter
from ...base.stops import NotMeasured
from ...base.wording import weights
from . import configs, copying, loaders
from .copying import Copy, Order
from .loaders import Wanted
from .sources import SNAPSHOTS, WEIGHT_FILES

# The options of `from_pretrained` that say where the real model's files are.
OF_THE_REAL_FILES = ("subfolder", "revision", "variant", "use_safetensors", "_commit_hash", "gguf_file", "from_tf")


def apply(job: TrainingJob, reporter: Reporter) -> None:
    assert isinstance(job, ScriptJob)
    shrinker = _Shrinker(job, reporter)
    loaders.follow(shrinker.load, shrinker.build)
    when_imported(SNAPSHOTS, lambda hub: wrap_everywhere(hub, "snapshot_download", _without_weights))


def _without_weights(download: Any, /, *args: Any, ignore_patterns: Any = None, **kwargs: Any) -> Any:
    """A pipeline, or the script, fetches a whole repository first."""
    if kwargs.get("repo_type") in (None, "model"):
        ignored = [ignore_patterns] if isinstance(ignore_patterns, str) else ignore_patterns or []
        ignore_patterns = [*ignored, *WEIGHT_FILES]
    return download(*args, ignore_patterns=ignore_patterns, **kwargs)


class _Shrinker:
    def __init__(self, job: ScriptJob, reporter: Reporter) -> None:
        self._job, self._reporter = job, reporter
        # Each copy, with what messages call its model, in the order in which the script has asked for them.
        self._copies: list[tuple[str, Copy]] = []

    def load(self, wanted: Wanted, load: Any, options: dict[str, Any]) -> Any:
        assert wanted.source is not None
        folder, copy = self._copy_of(wanted)
        options = {name: value for name, value in options.items() if name not in (*OF_THE_REAL_FILES, *copy.changes)}
        if hasattr(config := options.get("config"), "to_dict"):
            configs.change(config, copy.changes)
        loaded = load(str(folder), **options)
        # A script finds the tokenizer by this name, and an adapter its base.
        loaders.name_after(loaded[0] if isinstance(loaded, tuple) else loaded, wanted.source.place)
        return loaded

    def build(self, wanted: Wanted) -> dict[str, Any]:
        return self._copy_of(wanted)[1].changes

    def _copy_of(self, wanted: Wanted) -> tuple[Path, Copy]:
        # By what both sides of an upgrade see alike. A later release may complete the config otherwise.
        known_by = [wanted.source.config_text, wanted.source.name] if wanted.source else configs.sizes(wanted.values)
        key = json.dumps([known_by, wanted.values.get("model_type"), self._job.adapting.parts], sort_keys=True)
        folder = Path(self._job.copies, hashlib.sha256(key.encode()).hexdigest()[:16])
        if not folder.exists():
            self._make(Order(wanted, self._job.adapting.parts, str(folder)))
        copy = Copy.read(folder)
        if copy.error:
            raise NotMeasured(f"no small copy of {wanted.name} could be made: {copy.error}", cause="too large")
        self._note(wanted, copy)
        return folder, copy

    def _make(self, order: Order) -> None:
        """In a new process, which has none of the script's patches, seeds and sharding."""
        self._reporter.publish(doing=f"making a small copy of {order.wanted.name}")
        program = f"from {copying.__name__} import main; main()"
        variables = rank_variables.for_a_lone_process()
        made = subprocess.run(
            [sys.executable, "-c", program], input=pickle.dumps((sys.path, pickle.dumps(order))), env=variables
        )
        if made.returncode:
            raise NotMeasured(
                f"no small copy of {order.wanted.name} could be made; the log says why", cause="too large"
            )

    def _note(self, wanted: Wanted, copy: Copy) -> None:
        if (wanted.name, copy) not in self._copies:
            self._copies.append((wanted.name, copy))
        largest = max((copy for _, copy in self._copies), key=lambda copy: copy.real_weights)
        label = (
            f"for a small copy ({largest.layers} of {largest.real_layers} layers)"
            if largest.real_layers
            else "for a small copy"
        )
        details = [
            f"{name} was a copy with {weights(copy.weights)} random weights, for its {weights(copy.real_weights)}"
            for name, copy in self._copies
        ]
        real = [
            wanted.name,
            *(f"{key} {value}" for key, value in configs.overwritten(wanted.values, copy.changes).items()),
        ]
        place = self._copies.index((wanted.name, copy)) + 1
        originals = {"the model" if place == 1 else f"model {place}": ", ".join(real)}
        earlier = self._reporter.state.adaptations.get(SMALL_MODEL, Adapted("", ""))
        adapted = Adapted(label, "; ".join(details), originals | earlier.originals)
        obstacles = replace(self._reporter.state.obstacles, can_shrink=True)
        self._reporter.publish(adaptations={SMALL_MODEL: adapted}, obstacles=obstacles)


def note_cuts(cuts: dict[str, tuple[int, int]], reporter: Reporter) -> None:
    """`cuts` has each size of the run that was cut, as it was and as it is. They belong to the copy's adaptation."""
    if (adapted := reporter.state.adaptations.get(SMALL_MODEL)) and cuts:
        said = [f"the {name} from {was} to {now}" for name, (was, now) in cuts.items() if was != now]
        detail = f"{adapted.detail}; it also cut {', '.join(said)}" if said else adapted.detail
        originals = {f"the {name}": str(was) for name, (was, _) in cuts.items()}
        reporter.publish(adaptations={SMALL_MODEL: Adapted(adapted.label, detail, adapted.originals | originals)})
