"""datasets: each side of a comparison computes its own tokens, once, and none of them reaches the user's cache.

The library knows a result by a hash of the function. That hash doesn't cover the packages that it calls.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import inspect
import os
import random
import sys
from collections.abc import Iterator
from typing import Any

from zeromatrix.protocol.state import CACHE_NOTE

from ..base.patching import wrap_required
from ..sandbox.guards import Guards
from .slow_maps import SlowMaps

# Its rows come from the script's own code. The other builders only convert files.
GENERATOR_BUILDER = "Generator"


def guard(guards: Guards) -> None:
    cache = _SideCache(guards)
    guards.on_import("datasets.arrow_dataset", functools.partial(_guard_dataset, guards, cache))
    guards.on_import("datasets.builder", functools.partial(_guard_builder, guards, cache))
    guards.on_import("datasets.utils.extract", functools.partial(_guard_extracting, guards, cache))


class _SideCache:
    def __init__(self, guards: Guards) -> None:
        self._guards = guards
        self._folder = guards.sandbox.preprocessing.folder
        self.trusts_the_users = guards.sandbox.preprocessing.trusts_the_cache

    def has(self, path: str) -> bool:
        return path.startswith(f"{self._folder}/")

    def in_place_of(self, path: str) -> str:
        if self.has(path):
            return path
        own = self._folder + os.path.abspath(path)
        os.makedirs(os.path.dirname(own), exist_ok=True)
        return own

    def for_results(self, path: str) -> str:
        """With several processes, a result lies in several files whose names start alike."""
        if self.trusts_the_users and (glob.glob(f"{glob.escape(os.path.splitext(path)[0])}*") or self.is_named(path)):
            self.note_if_the_users(path)
            return path
        return self.in_place_of(path)

    def note_if_the_users(self, path: str) -> None:
        if not self.has(path):
            self._guards.note(CACHE_NOTE, "it used what the datasets cache of your real runs holds")

    def is_named(self, path: str) -> bool:
        return self._guards.places.is_named(os.path.realpath(path))

    def is_from_another_run(self, path: str) -> bool:
        real = os.path.realpath(os.path.splitext(path)[0])
        own = real if self.has(path) else self._guards.sandbox.upper + real
        return not (self.trusts_the_users or glob.glob(f"{glob.escape(own)}*"))


def _guard_dataset(guards: Guards, cache: _SideCache, module: Any) -> None:
    dataset = module.Dataset
    signature, slow_maps = inspect.signature(dataset.map), SlowMaps(guards, dataset)

    def naming(name: Any, /, *args: Any, **kwargs: Any) -> str:
        return cache.for_results(name(*args, **kwargs))

    def mapping(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        named_file = call.arguments.get("cache_file_name")
        if named_file and cache.is_from_another_run(os.fspath(named_file)):
            call.arguments["load_from_cache_file"] = False
        elif named_file and cache.trusts_the_users and glob.glob(f"{glob.escape(os.path.splitext(named_file)[0])}*"):
            cache.note_if_the_users(os.fspath(named_file))
        with _same_draws_afterwards():
            return slow_maps.limited(args[0], lambda: original(*call.args, **call.kwargs))

    wrap_required(dataset, "_get_cache_file_path", naming)
    wrap_required(dataset, "map", mapping)


def _guard_builder(guards: Guards, cache: _SideCache, module: Any) -> None:
    def naming(name: Any, builder: Any) -> str:
        folder = name(builder)
        if "://" in folder:
            return folder
        is_computed = type(builder).__name__ == GENERATOR_BUILDER and not cache.trusts_the_users
        # With a `cache_dir` of the script's own, the rows may name files that are discarded with this run.
        is_in_usual_place = builder._cache_dir_root == str(module.config.HF_DATASETS_CACHE)
        is_missing = not os.path.exists(os.path.join(folder, module.config.DATASET_INFO_FILENAME))
        if is_computed or (is_missing and is_in_usual_place and not cache.is_named(folder)):
            return cache.in_place_of(folder)
        if type(builder).__name__ == GENERATOR_BUILDER and not is_missing:
            cache.note_if_the_users(folder)
        return folder

    def preparing(prepare: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _same_draws_afterwards():
            return prepare(*args, **kwargs)

    wrap_required(module.DatasetBuilder, "_build_cache_dir", naming)
    wrap_required(module.DatasetBuilder, "download_and_prepare", preparing)


def _guard_extracting(guards: Guards, cache: _SideCache, module: Any) -> None:
    def naming(name: Any, /, *args: Any, **kwargs: Any) -> str:
        """The prepared rows name the extracted files, so those must last as long."""
        path = name(*args, **kwargs)
        return path if os.path.exists(path) or cache.is_named(path) else cache.in_place_of(path)

    wrap_required(module.ExtractManager, "_get_output_path", naming)


@contextlib.contextmanager
def _same_draws_afterwards() -> Iterator[None]:
    """A run that computes the rows must go on as one that finds them computed."""
    generators = [(random.getstate, random.setstate)]
    if numpy := sys.modules.get("numpy"):
        generators.append((numpy.random.get_state, numpy.random.set_state))
    if torch := sys.modules.get("torch"):
        generators.append((torch.get_rng_state, torch.set_rng_state))
    states = [(restore, get()) for get, restore in generators]
    try:
        yield
    finally:
        for restore, state in states:
            restore(state)
