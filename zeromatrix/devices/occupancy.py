"""How much of each device's memory is in use, by whatever job. A device that can't be asked counts as empty."""

import contextlib
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from zeromatrix.model.accelerators import ACCELERATORS, Variables, device_root, read_text, tool_output

# Shares of a device's memory. An idle Gaudi holds up to 2% by itself.
IN_USE, FILLED = 0.05, 0.8


def _table(command: str, variables: Variables) -> list[list[str]]:
    lines = tool_output(tuple(command.split()), variables).splitlines()
    return [[cell.strip() for cell in line.split(",")] for line in lines]


def _shares(rows: list[list[str]]) -> dict[str, float]:
    """Each row has a device's names, its used memory and its total."""
    shares: dict[str, float] = {}
    for row in rows:
        with contextlib.suppress(ValueError, ZeroDivisionError):  # such as [N/A], or the tool's own complaint
            *names, used, total = row
            shares |= dict.fromkeys(names, float(used) / float(total))
    return shares


def _cuda(root: Path, variables: Variables) -> dict[str, float]:
    query = "nvidia-smi --query-gpu=index,uuid,memory.used,memory.total --format=csv,noheader,nounits"
    return _shares(_table(query, variables))


def _hpu(root: Path, variables: Variables) -> dict[str, float]:
    return _shares(_table("hl-smi -Q module_id,memory.used,memory.total -f csv,noheader,nounits", variables))


def _xpu(root: Path, variables: Variables) -> dict[str, float]:
    rows = _table("xpu-smi dump -d -1 -m 5 -n 1", variables)  # the time, the card and the percentage
    cards = _shares([[*row[1:], "100"] for row in rows if len(row) == 3])
    find = ACCELERATORS["xpu"].find
    devices = find(root, variables) if find and cards else []
    if not devices or len(devices) % len(cards):
        return {}
    stacks = len(devices) // len(cards)
    return {device: cards.get(str(number // stacks), 0.0) for number, device in enumerate(devices)}


def _rocm(root: Path, variables: Variables) -> dict[str, float]:
    nodes = sorted((root / "sys/class/kfd/kfd/topology/nodes").glob("[0-9]*"), key=lambda node: int(node.name))
    rows = []
    for number, node in enumerate(node for node in nodes if read_text(node / "gpu_id") not in ("", "0")):
        if minor := re.search(r"drm_render_minor (\d+)", read_text(node / "properties")):
            card = root / f"sys/class/drm/renderD{minor[1]}/device"
            rows.append([str(number), *(read_text(card / f"mem_info_vram_{part}") for part in ("used", "total"))])
    return _shares(rows)


READERS: Mapping[str, Callable[[Path, Variables], dict[str, float]]] = {
    "cuda": _cuda,
    "hpu": _hpu,
    "xpu": _xpu,
    "rocm": _rocm,
}


def in_use(accelerator: str, devices: list[str], variables: Variables) -> dict[str, float]:
    """Those of `devices` that some job uses, each with the share of its memory."""
    shares = READERS[accelerator](device_root(), variables) if devices and accelerator in READERS else {}
    return {device: shares[device] for device in devices if shares.get(device, 0) > IN_USE}


def described(accelerator: str, shares: Mapping[str, float]) -> str:
    parts = [f"{share:.0%} of {accelerator} device {device}" for device, share in shares.items()]
    return f"another job holds {' and '.join(parts)}" if parts else ""
