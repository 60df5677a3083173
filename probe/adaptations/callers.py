"""Tells the script's own code, which is told that CUDA is there, from the libraries, which are told the truth."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Callable

from ..base.imports import is_the_users

# They are installed, but are the training itself, and are written for CUDA as a script is.
TRAINING_PACKAGES = {
    *("axolotl", "litgpt", "llamafactory", "nanotron", "open_clip", "open_clip_train", "openrlhf", "swift", "timm"),
    *("torchtitan", "torchtune"),
}
# These choose their device well, even where the command starts one of their own programs.
DEVICE_AWARE = (
    "accelerate",
    "deepspeed",
    "diffusers",
    "lightning",
    "pytorch_lightning",
    "torch",
    "transformers",
    "trl",
)
# Dynamo calls a constant function from here, in the place of the code that it compiles.
ON_DYNAMOS_BEHALF = "invoke_and_store_as_constant"


def _package_of(file: str) -> str:
    _, installed, inner = file.rpartition("-packages/")
    return inner.partition("/")[0] if installed else ""


def count_as_the_script(command: list[str]) -> None:
    """Also the installed package that the command starts."""
    package = command[1].partition(".")[0] if command[0] == "-m" else _package_of(command[0])
    if package and package not in DEVICE_AWARE:
        TRAINING_PACKAGES.add(package)


@functools.cache
def is_the_scripts(file: str) -> bool:
    if file.startswith("<frozen") or any(f"/{package}/" in file for package in _checked_out_libraries()):
        return False
    return _package_of(file) in TRAINING_PACKAGES or is_the_users(file)


def _checked_out_libraries() -> Iterator[str]:
    """The folders of the libraries that are installed from a checkout, and so lie among the user's files."""
    for name in DEVICE_AWARE:
        if file := getattr(sys.modules.get(name), "__file__", None):
            yield os.path.dirname(file).strip("/")


def called_by_the_script() -> bool:
    """Of the function that calls this one."""
    caller = sys._getframe(1).f_back
    return caller is not None and (
        is_the_scripts(caller.f_code.co_filename) or caller.f_code.co_name == ON_DYNAMOS_BEHALF
    )


def for_the_script(owner: Any, name: str, answer: Callable[..., Any]) -> None:
    """Has `answer` called in that function's place, but only by the script."""
    if (truth := getattr(owner, name, None)) is None:
        return

    @functools.wraps(truth)
    def by_its_caller(*args: Any, **kwargs: Any) -> Any:
        return (answer if called_by_the_script() else truth)(*args, **kwargs)

    # Dynamo then calls it once as it compiles, where tracing it would break the graph.
    vars(by_its_caller)["_dynamo_marked_constant"] = True
    setattr(owner, name, by_its_caller)


def sources(imported: Iterable[str]) -> Iterator[str]:
    """The texts of those of the user's files, and of the training packages' modules that have been imported."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in TRAINING_PACKAGES]
    for file in (*imported, *(vars(module).get("__file__") or "" for module in modules)):
        if file.endswith(".py") and os.path.isfile(file):
            yield Path(file).read_text("utf-8", "replace")
