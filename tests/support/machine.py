"""Device files of a pretended machine, under ZEROMATRIX_DEVICE_ROOT."""

import json
import os
from pathlib import Path


def put(path, text=""):
    file = Path(os.environ["ZEROMATRIX_DEVICE_ROOT"], path)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"{text}\n")


def add_xpus(count, vendor="0x8086", first=128):
    for number in range(first, first + count):
        put(f"dev/dri/renderD{number}")
        put(f"sys/class/drm/renderD{number}/device/vendor", vendor)


def add_gaudis(modules):
    for number, module in enumerate(modules):
        put(f"dev/accel/accel{number}")
        put(f"dev/accel/accel_controlD{number}")
        put(f"sys/class/accel/accel{number}/device/vendor", "0x1da3")
        put(f"sys/class/accel/accel{number}/device/module_id", module)


def add_amd_gpus(count):
    put("dev/kfd")
    for node, gpu_id in enumerate([0, *range(1000, 1000 + count)]):
        put(f"sys/class/kfd/kfd/topology/nodes/{node}/gpu_id", gpu_id)


def environments():
    """Each built environment: its folder, and its record."""
    records = sorted(
        Path(os.environ["ZEROMATRIX_CACHE"]).glob("envs/*/ready.json"),
        key=lambda path: json.loads(path.read_text())["built"],
    )
    return [(path.parent / record["folder"], record) for path in records for record in [json.loads(path.read_text())]]


def newest_versions():
    return environments()[-1][1]["versions"]
