"""The adaptation `kernels`: torch's own operations take the place of kernels that can't run on the cell's device."""

from __future__ import annotations

import functools
import importlib
import traceback
from collections.abc import Sequence
from typing import Any

from zeromatrix.protocol.adaptations import GPU_PACKAGES, KERNELS, Adapted
from zeromatrix.protocol.blame import kernel_named
from zeromatrix.protocol.jobs import TrainingJob

from ...base.patching import when_imported
from ...base.reporter import Reporter
from . import packages

# For a package that is replaced whole: its release, and the file here that has its contents.
REPLACED = {
    "flash-attn": ("2.8.3", "flash"),
    "flash-attn-3": ("3.0.0", "flash"),
    "apex": ("0.1", "apex"),
    "xformers": ("0.0.32", "xformers"),
}
# For each kernel, the modules that are patched once they are imported, with the file and the function that do it.
PATCHED = {
    "flash-attn": [("transformers.utils.import_utils", "availability", "offer_flash_attention_2")],
    "flash-attn-3": [("transformers.utils.import_utils", "availability", "offer_flash_attention_3")],
    "xformers": [("diffusers.models.attention_processor", "availability", "offer_xformers")],
    "flex-attention": [("torch.nn.attention.flex_attention", "flex", "replace")],
    "varlen-attention": [("torch.nn.attention.varlen", "varlen", "replace")],
    "liger-kernel": [("liger_kernel.ops", "liger", "replace")],
    "bitsandbytes": [("bitsandbytes.optim", "optimizers", "replace")],
    "axolotl": [(f"axolotl.kernels.{name}", "axolotl", "replace") for name in ("swiglu", "geglu")],
}
# The frames of a traceback, from the innermost, in which a kernel's package is looked for.
FRAMES_SEARCHED = 40


def apply(job: TrainingJob, reporter: Reporter) -> None:
    substitute(job.adapting.kernels)
    names = " and ".join(job.adapting.kernels)
    detail = f"torch's own operations took the place of {names}, which can't run on this device"
    reporter.publish(adaptations={KERNELS: Adapted(f"without the kernels of {names}", detail)})


def substitute(names: Sequence[str]) -> None:
    for name in names:
        if name in REPLACED:
            release, file = REPLACED[name]
            packages.provide(name, GPU_PACKAGES[name], release, f"{__name__}.{file}")
        for module, file, function in PATCHED.get(name, ()):
            when_imported(module, functools.partial(_patch, file, function))


def _patch(file: str, function: str, module: Any) -> None:
    getattr(importlib.import_module(f"{__name__}.{file}"), function)(module)


def at_fault(stop: BaseException) -> str:
    """The kernel that the script's exception names, or that raised it."""
    error = stop.__cause__
    if error is None:
        return ""
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)[::-1][:FRAMES_SEARCHED]]
    installed = [file.rpartition("-packages/")[2].partition("/")[0] for file in files if "-packages/" in file]
    if any(file.endswith(("axolotl/kernels/swiglu.py", "axolotl/kernels/geglu.py")) for file in files):
        return "axolotl"
    return next(filter(None, map(kernel_named, [str(error)[:1000], *installed])), "")
