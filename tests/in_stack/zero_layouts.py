"""Each of ZeRO's layouts on two ranks must give the tables of plain torch. tests/real/test_audit.py runs this."""

import os
import sys

import torch

from probe import engines
from probe.audit.observer import Observer
from tests.in_stack.audit_cases import OPTIMIZERS, Keeping, Linear, drawn, plain, tables, train

SHAPES = ((1,), (7,), (30, 40), (90, 70), (3, 50, 80))
RANKS, MICRO_STEPS = 2, 2
LAYOUTS = [
    {"stage": 0},
    {"stage": 1},
    {"stage": 2, "round_robin_gradients": True, "offload_optimizer": {"device": "cpu", "pin_memory": False}},
    {"stage": 3, "stage3_param_persistence_threshold": 10, "sub_group_size": 2000},
]


def values(seed):
    return drawn(seed, SHAPES)


def under_zero(adapter, zero, rank):
    """Starts from other weights than plain torch, which are then written."""
    keeping, module = Keeping(), Linear(values(99))
    observer = Observer(lambda number: [keeping])
    observer.follow(adapter)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": MICRO_STEPS,
        "gradient_clipping": 0.0,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"reduce_bucket_size": 50_000, **zero},
    }
    adapter.import_library().initialize(model=module, optimizer=OPTIMIZERS[1](list(module.weights)), config=config)
    engine = observer.audits[0].engine
    for number, value in enumerate(values(0)):
        engine.write_weight(f"weights.{number}", value)
    for micro_step in range(MICRO_STEPS):
        engine.backward(engine.native(values(1 + micro_step * RANKS + rank)))
        engine.step()
    observer.stop()
    return engine, keeping.steps[0]


def run_rank(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), LOCAL_SIZE=str(RANKS))
    reference = plain(accumulation=RANKS * MICRO_STEPS, values=values(0))
    (right,) = train(reference, 1, gradients=values)
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=RANKS)
    adapter.start_ranks()
    for zero in LAYOUTS:
        engine, step = under_zero(adapter, zero, rank)
        torch.testing.assert_close(tables(step), tables(right), atol=1e-4, rtol=1e-4)
        assert abs(step.loss - right.loss) < 1e-3
        assert [each["lr"] for each in step.settings] == [each["lr"] for each in right.settings]
        for name, weight in reference.module.named_parameters():
            torch.testing.assert_close([engine.read_master(name), engine.weights.read(name)], [weight.data] * 2)
        print(f"rank {rank} agrees at stage {zero['stage']}", flush=True)


adapter = engines.adapter()
adapter.import_library()
torch.multiprocessing.start_processes(run_rank, nprocs=RANKS, start_method="fork")
