"""Lifts what the frameworks refuse on a CPU. None of it is a fault of the stack on the user's real device."""

from __future__ import annotations

import os
from typing import Any

import deepspeed

from ..base.patching import when_imported, wrap
from ..base.reporter import Reporter


def lift_refusals(reporter: Reporter) -> None:
    def training_arguments(module: Any) -> None:
        def after_init(original: Any, arguments: Any, *args: Any, **kwargs: Any) -> None:
            if arguments.bf16 or arguments.bf16_full_eval:
                reporter.remark("Trainer's refusal of bf16 on a CPU was lifted")
            original(arguments, *args, **kwargs)

        module.is_torch_bf16_gpu_available = lambda: True
        wrap(module.TrainingArguments, "__post_init__", after_init)

    def accelerate_state(module: Any) -> None:
        def starting(original: Any, state: Any, *args: Any, **kwargs: Any) -> None:
            original(state, *args, **kwargs)
            ranks = int(os.environ["WORLD_SIZE"])
            if ranks > 1 and getattr(state, "num_processes", ranks) == 1:
                deepspeed.init_distributed()
                state.backend, state.distributed_type = "gloo", module.DistributedType.MULTI_CPU
                state.num_processes = ranks
                state.process_index, state.local_process_index = reporter.rank, int(os.environ["LOCAL_RANK"])
                reporter.remark(f"accelerate, which picks no backend on a CPU, was told of the {ranks} ranks")

        wrap(module.PartialState, "__init__", starting)

    when_imported("transformers.training_args", training_arguments)
    when_imported("accelerate.state", accelerate_state)
