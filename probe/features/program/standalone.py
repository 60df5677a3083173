"""The entry point of a stand-alone script."""

from __future__ import annotations

import importlib
import os
import socket
import subprocess
import sys
import tempfile
import traceback

import deepspeed
import torch

from ..recipe import Recipe
from .judge import worst_finding
from .reference import train_plainly
from .training import train


def start_rank() -> torch.device:
    # On CPU this op takes a minute to build, and gloo does without it.
    vars(importlib.import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None
    deepspeed.init_distributed()
    accelerator = deepspeed.get_accelerator()
    accelerator.set_device(int(os.environ["LOCAL_RANK"]))
    return torch.device(accelerator.current_device_name())


def run_rank(recipe: Recipe, folder: str) -> int:
    if recipe.rule == "Muon":
        importlib.import_module("torch._dynamo").config.disable = True
    if recipe.dtype == "float16" and deepspeed.get_accelerator()._name == "cpu":
        # DeepSpeed refuses fp16 on a processor without instructions for it, where torch is only slower.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    right = train_plainly(recipe, start_rank())
    print(f"DeepSpeed {deepspeed.__version__} on torch {torch.__version__}", flush=True)
    try:
        _, error, sentence = worst_finding(recipe, train(recipe, folder), right, folder)
    except Exception as raised:
        traceback.print_exc()
        print(f"WRONG: plain torch trains to the end, and DeepSpeed raises {type(raised).__name__}", flush=True)
        return 1
    print("WRONG:" if error > recipe.limit else "RIGHT:", f"{sentence}; the limit is", recipe.limit, flush=True)
    torch.distributed.barrier()
    return int(error > recipe.limit)


def main(recipe: Recipe) -> None:
    """This process is rank 0, and starts any others."""
    if recipe.ranks > 1 and len(sys.argv) > 1:
        os._exit(run_rank(recipe, sys.argv[1]))
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}
    os.environ.update(meeting, WORLD_SIZE=str(recipe.ranks), LOCAL_SIZE=str(recipe.ranks), RANK="0", LOCAL_RANK="0")
    if recipe.rule != recipe.optimizer:
        # The ops' builder looks for ninja on PATH, also where the environment was not activated.
        os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    with tempfile.TemporaryDirectory() as folder:
        if recipe.ranks > 1:
            variables = [{**os.environ, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(1, recipe.ranks)]
            others = [subprocess.Popen([sys.executable, __file__, folder], env=env) for env in variables]
        wrong = run_rank(recipe, folder)
        if recipe.ranks > 1:
            wrong = wrong or int(any(other.wait() for other in others))
            for other in others:
                other.kill()  # after an exception here, they would wait in a collective
    os._exit(wrong)
