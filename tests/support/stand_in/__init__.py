"""Runs rows on the stand-in accelerator, which zeromatrix takes for a Gaudi.

The device is habana_frameworks/torch/device.cpp. Inside a row, `torch.hpu.waits.value` counts the waits for it, and
`torch.library.Library("aten", "IMPL").impl(NAME, kernel, "HPU")` puts another kernel in the place of one of its own.
"""

import json
import re
import statistics
from pathlib import Path

import platformdirs
import yaml

from tests.support import machine
from tests.support.scripts import loop, scripts

FOLDER = Path(__file__).parent
VARIABLES = {
    "PYTHONPATH": str(FOLDER),
    "PT_HPU_LAZY_MODE": "0",
    "STAND_IN_CACHE": str(platformdirs.user_cache_path("zeromatrix-tests")),
}
_built = set()


def on_the_stand_in(work, workloads, stack="torch2.13", **top):
    """As `scripts`, on a machine with two of these devices. Modules are not compiled unless `backend` says so."""
    scripts(work, workloads, stack, **{"backend": "none", **top, "env": {**VARIABLES, **top.get("env", {})}})
    document = yaml.safe_load((work.folder / "matrix.yaml").read_text())
    document["accelerators"] = {"hpu": document["accelerators"]["cpu"]}
    work.write("matrix.yaml", yaml.safe_dump(document, sort_keys=False))
    machine.add_gaudis([0, 1])
    if stack not in _built:  # here, where it is no part of a row's time
        bare(work, FOLDER / "habana_frameworks/torch/library.py", stack=stack)
        _built.add(stack)


def memory(size):
    """The `env` of a workload or a matrix whose devices have this many bytes."""
    return {"STAND_IN_BYTES": str(int(size))}


def bare(work, *words, stack="torch2.13"):
    """The output of the stack's own Python, as the only rank and without the probe."""
    place = ["RANK=0", "LOCAL_RANK=0", "WORLD_SIZE=1", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=0"]
    return work.run("shell", stack, "--", "env", *place, "python", *words).out


def log_of(work, **key):
    return (work.results / "runs" / work.row(**key)["run"] / "log.txt").read_text()


def added_waits(work, tensors, stage, **config):
    """The waits for the device that the probe adds to a settled step of a model with this many tensors."""
    steps, settings = 6, loop(config=config, zero={"stage": stage})["ds_config"]
    command = ["many_tensors.py", "waits.json", str(tensors), str(steps)]
    workload = {"script": " ".join(command), "checks": dict.fromkeys(("settings", "export", "resume"), False)}
    on_the_stand_in(work, {"waits": workload}, stages=[stage], steps=steps, ranks=1)
    work.write("waits.json", json.dumps(settings))
    work.run("run")
    probed, alone = (
        statistics.median(map(int, re.findall(r"waits in this step: (\d+)", output)[2 : steps - 1]))
        for output in (log_of(work, stage=stage), bare(work, *command))
    )
    return probed - alone


def wide(*words, only=None, **keys):
    """A workload of tests/scripts/wide.py, as `loop` gives one. Of the slow checks it runs `only` those named."""
    off = {} if only is None else {name: False for name in ("settings", "export", "resume") if name not in only}
    workload = loop(*words, checks=off, **keys)
    return {**workload, "script": workload["script"].replace("loop.py", "wide.py")}
