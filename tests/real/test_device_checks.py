"""Whatever a check costs in memory or time, a training that works is never failed for it."""

import json
import re

import pytest

from tests.support.scripts import checks, scripts
from tests.support.stand_in import bare, log_of, memory, on_the_stand_in, wide

pytestmark = pytest.mark.real
OFFLOAD = {"config": {"zero_force_ds_cpu_optimizer": False}, "zero": {"offload_optimizer": {"device": "cpu"}}}
WIDTH = 512
# Runs `change` in the place of the engine's method, which it gets as `own`.
REPLACE = """
def replaced(name, change):
    own = getattr(deepspeed.DeepSpeedEngine, name)
    setattr(deepspeed.DeepSpeedEngine, name, lambda *args, **kwargs: change(lambda: own(*args, **kwargs)))
"""


def statuses(work, **key):
    return {name: row["status"] for name, row in checks(work, **key).items()}


@pytest.mark.parametrize(
    ("stage", "keys"),
    [
        (2, OFFLOAD),
        # In bf16 this DeepSpeed trains wrongly at stage 0, as matrix.yaml's known failures say.
        pytest.param(0, {"config": {"bf16": {"enabled": False}}}, marks=pytest.mark.full),
        *(pytest.param(stage, {}, marks=pytest.mark.full) for stage in (1, 2, 3)),
        pytest.param(3, OFFLOAD, marks=pytest.mark.full),
    ],
)
def test_a_training_that_only_just_fits_is_checked(real, stage, keys):
    workload = wide("--width", str(WIDTH), **keys)
    on_the_stand_in(real, {"tight": workload}, stages=[stage], ranks=1)
    zero = {**workload["ds_config"]["zero_optimization"], "stage": stage}
    real.write("bare.json", json.dumps({**workload["ds_config"], "zero_optimization": zero}))
    peak = int(re.search(r"peak: (\d+)", bare(real, "wide.py", "bare.json", "--width", WIDTH))[1])
    on_the_stand_in(real, {"tight": workload}, stages=[stage], ranks=1, env=memory(peak * 1.1))
    real.run("run")
    assert {statuses(real)[name] for name in ("gradients", "update", "resume", "settings")} == {"passed"}


def test_a_module_that_plain_torch_has_no_room_for_passes(real):
    real.write(
        "large.py",
        f"""
        import torch
        model = lambda: torch.nn.Sequential(*(torch.nn.Linear({WIDTH}, {WIDTH}) for _ in range(16)))
        batch = lambda: torch.randn(2, {WIDTH})
        """,
    )
    config = {
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {**OFFLOAD["zero"], "reduce_bucket_size": 5000},
    }
    config["optimizer"] = {"type": "AdamW", "params": {"torch_adam": True}}
    workload = {"module": "large.py", "ds_config": config, "checks": {"export": False, "resume": False}}
    on_the_stand_in(real, {"large": workload}, ranks=1, steps=2, env=memory(8 * 16 * WIDTH**2))
    real.run("run")
    assert statuses(real)["numerics"] == "skipped" and "no room" in checks(real)["numerics"]["detail"]


@pytest.mark.parametrize(
    ("ranks", "method", "settings"),
    [
        ("1", "_configure_distributed_model", "skipped"),
        pytest.param("01", "load_checkpoint", "passed", marks=pytest.mark.full),
    ],
)
def test_ranks_that_run_out_of_memory_in_a_check_skip_it_together(real, ranks, method, settings):
    starve = f"""{REPLACE}
import os
def start(own):
    if "engine" in globals() and os.environ["RANK"] in "{ranks}" and not globals().get("starved"):
        globals()["starved"] = True
        torch.empty(1 << 40, device="hpu")
    return own()
replaced("{method}", start)
"""
    on_the_stand_in(real, {"starved": wide("--before", starve)}, ranks=2, steps=3)
    real.run("run")
    found = statuses(real)
    assert (found["export"], found["resume"], found["settings"]) == ("passed", "skipped", settings)
    assert re.match("no room.* out of memory", checks(real)["resume"]["detail"])


def test_no_rank_waits_in_a_collective_while_one_works_alone(real):
    """There it would be ended by the process group's own time limit."""
    watch = """
import os, pathlib, tempfile, time, torch
from deepspeed.utils import zero_to_fp32
inside = pathlib.Path(tempfile.gettempdir(), f"in-a-collective-{os.environ['MASTER_PORT']}")

def marked(collective):
    def call(*args, **kwargs):
        inside.touch()
        try:
            return collective(*args, **kwargs)
        finally:
            inside.unlink()
    return call

def alone(work):
    def call(*args, **kwargs):
        for _ in range(30):  # the other may still be leaving the last one
            time.sleep(0.4)
            if not inside.exists():
                return work(*args, **kwargs)
        raise RuntimeError("the other rank waits in a collective")
    return call

if os.environ["RANK"] == "1":
    for name in ("barrier", "all_reduce"):
        setattr(torch.distributed, name, marked(getattr(torch.distributed, name)))
zero_to_fp32.get_model_state_files = alone(zero_to_fp32.get_model_state_files)
models = []

def model():
    models.append(None)
    make = lambda: torch.nn.Linear(8, 8)
    return alone(make)() if len(models) == 2 and os.environ["RANK"] == "0" else make()

batch = lambda: torch.randn(4, 8)
"""
    real.write("watched.py", watch)
    scripts(real, {"watched": {"module": "watched.py", "checks": {"resume": False}}}, ranks=2, backend="none")
    real.run("run")
    assert statuses(real)["export"] == statuses(real)["numerics"] == "passed"


def test_the_numerics_check_asks_for_room(real):
    real.write(
        "counted.py",
        """
        import pathlib, torch
        read = pathlib.Path.read_text
        def planted(path, *args, **kwargs):
            return "MemAvailable: 9 kB" if path.name == "meminfo" else read(path, *args, **kwargs)
        pathlib.Path.read_text = planted
        model, batch = lambda: torch.nn.Linear(64, 64), lambda: torch.randn(4, 64)
        """,
    )
    scripts(real, {"full": {"module": "counted.py"}}, ranks=1, backend="none")
    real.run("run")
    assert re.match("no room: it needs .* of host memory", checks(real)["numerics"]["detail"])


@pytest.mark.full
def test_the_numerics_check_compares_one_tensor_at_a_time(real):
    real.write(
        "counted.py",
        f"""
        import os, re, torch
        own = lambda: int(re.search("RssAnon:(.*)kB", open("/proc/self/status").read())[1])
        norm, before = torch.Tensor.norm, []

        def watched(tensor, *args, **kwargs):
            print(f"bytes for each weight: {{(own() - before[-1]) * 1024 // (16 * {WIDTH}**2)}}")
            return norm(tensor, *args, **kwargs)

        def model():
            if os.environ["RANK"] == "1" and before:
                torch.Tensor.norm = watched
            layers = torch.nn.Sequential(*(torch.nn.Linear({WIDTH}, {WIDTH}, bias=False) for _ in range(16)))
            for layer in layers:
                torch.nn.init.normal_(layer.weight, std={WIDTH}**-0.5)
            layers.register_forward_hook(lambda *_: before.append(own()))
            return layers

        batch = lambda: torch.randn(2, {WIDTH})
        """,
    )
    workload = {"module": "counted.py", "checks": {"export": False, "resume": False}}
    env = {"MALLOC_MMAP_THRESHOLD_": "65536"}  # so that what is freed is given back
    scripts(real, {"counted": workload}, ranks=2, backend="none", dtype="fp32", env=env)
    real.run("run")
    assert max(map(int, re.findall(r"bytes for each weight: (-?\d+)", log_of(real)))) < 8


def test_a_scripts_own_process_group_is_read_for_the_cells_device(real):
    def grouped(backend):
        return wide("--before", f"torch.distributed.init_process_group({backend!r})", only=[])

    on_the_stand_in(real, {"none": grouped(None), "mixed": grouped("cpu:gloo,hpu:hccl")}, ranks=1, steps=1)
    real.run("run")


@pytest.mark.full
def test_a_backend_that_is_a_scripts_own_choice_is_a_note(real):
    before = (
        "torch.distributed.Backend.register_backend('other', torch.distributed.ProcessGroupGloo, devices=['hpu']); "
        "torch.distributed.init_process_group('cpu:gloo,hpu:other')"
    )
    on_the_stand_in(real, {"other": wide("--before", before, only=[])}, ranks=1, steps=1)
    real.run("run")
    assert "the script's communication backend is other" in real.row()["note"]


@pytest.mark.full
def test_the_probe_works_on_the_engines_device_though_the_script_never_makes_it_the_current_one(real):
    real.write(
        "elsewhere.py",
        """
        import torch, habits
        from zeromatrix_probe import device
        torch.hpu.current_device = lambda: 1  # its tensors all lie on device 0
        net = habits.mlp().to("hpu:0")
        optimizer = torch.optim.AdamW(net.parameters())
        for x, y in habits.batches():
            habits.step(optimizer, torch.nn.functional.cross_entropy(net(x.to("hpu:0")), y.to("hpu:0")))
            assert device.current() == torch.device("hpu:0")
        """,
    )
    on_the_stand_in(real, {"it": {"script": "elsewhere.py"}}, stages=["ddp"], ranks=1)
    real.run("run")
    assert real.row()["device"] == "hpu"
