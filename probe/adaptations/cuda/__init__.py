"""The adaptation `device`: a script that was written for CUDA runs on the cell's device."""

from __future__ import annotations

import contextlib
import importlib
import os

import torch

from zeromatrix.protocol.adaptations import DEVICE, Adapted
from zeromatrix.protocol.jobs import CommandJob, TrainingJob

from ... import device
from ...base.reporter import Reporter
from ...engines.pytorch.groups import backend
from . import distributed, hardware, libraries, precision, tensors

NAMES = {"cpu": "the CPU", "xpu": "the XPU", "hpu": "the Gaudi"}
# Importing it turns Habana's own migration on. Newer releases also want PT_HPU_GPU_MIGRATION, which the ranks have.
HABANAS_MIGRATION = "habana_frameworks.torch.gpu_migration"
# What a command finds as it counts the GPUs for its launcher.
GPUS_OF_A_COMMAND = 2


def apply(job: TrainingJob, reporter: Reporter) -> None:
    place = NAMES[device.kind()]
    if _vendor_migrates():
        detail = f"Habana's GPU migration took the script's calls of CUDA to {place}"
    else:
        # Dynamo looks torch's functions up by name once, and must find torch's own.
        importlib.import_module("torch._dynamo.trace_rules").get_torch_obj_rule_map()
        device.set_current(int(os.environ["LOCAL_RANK"]))
        redirect(job)
        detail = f"the script's calls of CUDA went to {place}, and NCCL's to {backend()}"
    reporter.publish(adaptations={DEVICE: Adapted(f"on {place}", detail)})


def _vendor_migrates() -> bool:
    if device.kind() != "hpu":
        return False
    with contextlib.suppress(ImportError):
        importlib.import_module(HABANAS_MIGRATION)
    return bool(torch.cuda.is_available())


def redirect(job: CommandJob | TrainingJob) -> None:
    ranks = GPUS_OF_A_COMMAND if isinstance(job, CommandJob) else int(os.environ.get("LOCAL_SIZE", job.ranks))
    hardware.answer(max(ranks, job.adapting.least_gpus))
    tensors.translate_tensors()
    if job.adapting.cuda_tensors:
        tensors.claim_cuda()
    precision.translate_precision()
    distributed.translate_groups()
    libraries.translate_options()
