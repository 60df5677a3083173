"""All that differs by accelerator. Devices are found without importing torch."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from zeromatrix.protocol.jobs import Device

Variables = Mapping[str, str]


def device_root() -> Path:
    return Path(os.environ.get("ZEROMATRIX_DEVICE_ROOT", "/"))


def tool_output(command: tuple[str, ...], variables: Variables) -> str:
    """What a system tool prints, or nothing where it is missing or hangs."""
    program = shutil.which(command[0], path=variables.get("PATH"))
    if program is None:
        return ""
    try:
        done = subprocess.run(
            [program, *command[1:]], env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=30
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return (done.stdout or done.stderr).decode(errors="replace").strip()


def read_text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _nodes(folder: Path, pattern: str) -> list[Path]:
    # sysfs also lists cards that a container can't open, so start from the device nodes.
    found = [node for node in folder.glob("*") if re.fullmatch(pattern, node.name)]
    return sorted(node for node in found if os.access(node, os.R_OK | os.W_OK))


def _numbered(count: int) -> list[str]:
    return [str(number) for number in range(count)]


def _xpu(root: Path, variables: Variables) -> list[str]:
    nodes = _nodes(root / "dev/dri", r"renderD\d+")
    cards = [node for node in nodes if read_text(root / "sys/class/drm" / node.name / "device/vendor") == "0x8086"]
    if not cards:
        return []
    # A two-stack card is two devices to Level Zero, and only the runtime knows.
    unmasked = {name: value for name, value in variables.items() if name != "ZE_AFFINITY_MASK"}
    listed = re.findall(r"^\[\w*level_zero:gpu", tool_output(("sycl-ls",), unmasked), re.MULTILINE)
    return _numbered(len(listed or cards))


def _hpu(root: Path, variables: Variables) -> list[str]:
    cards = [root / "sys/class/accel" / node.name / "device" for node in _nodes(root / "dev/accel", r"accel\d+")]
    gaudis = [card for card in cards if read_text(card / "vendor") == "0x1da3"]
    modules = [read_text(card / "module_id") or str(number) for number, card in enumerate(gaudis)]
    return sorted(modules, key=lambda module: (len(module), module))


def _cuda(root: Path, variables: Variables) -> list[str]:
    nodes = _nodes(root / "dev", r"nvidia\d+")
    if not nodes and not (root / "dev/dxg").exists():  # WSL has this one node for all its GPUs
        return []
    listed = re.findall(r"^GPU \d+", tool_output(("nvidia-smi", "-L"), variables), re.MULTILINE)
    return _numbered(len(listed or nodes))


def _rocm(root: Path, variables: Variables) -> list[str]:
    if not _nodes(root / "dev", "kfd"):
        return []
    ids = [read_text(node / "gpu_id") for node in (root / "sys/class/kfd/kfd/topology/nodes").glob("*")]
    return _numbered(sum(gpu_id not in ("", "0") for gpu_id in ids))


@dataclass(frozen=True)
class Accelerator:
    name: str
    device_type: str
    comm_backends: tuple[str, ...]
    find: Callable[[Path, Variables], list[str]] | None = None
    looks_for: str = ""
    # The user's limits, outermost first: each level picks from the one before by the first name that is set.
    visibility: tuple[tuple[str, ...], ...] = ()
    compile_backend: str = "inductor"
    imports: tuple[str, ...] = ()
    hip: bool = False
    tools: tuple[tuple[str, ...], ...] = ()
    driver: str = ""
    runner_labels: tuple[str, ...] = ("ubuntu-latest",)
    gres: str = ""

    def devices(self, variables: Variables) -> list[str]:
        """The ids that a cell may use, as the outermost visibility variable spells them."""
        assert self.find is not None
        devices = self.find(device_root(), variables)
        for level, names in enumerate(self.visibility):
            chosen = next((variables[name] for name in names if name in variables), "all")
            if chosen == "all" or not devices:
                continue
            known = {str(at): device for at, device in enumerate(devices)} if level else {d: d for d in devices}
            entries = [entry.strip() for entry in chosen.split(",")]
            # UUIDs and tiles such as 0.1 can't be checked from here; the probe counts them.
            named = [
                known.get(entry, "" if re.fullmatch(r"-?\d*|NoDevFiles|none", entry) else entry) for entry in entries
            ]
            devices = list(dict.fromkeys(filter(None, named)))
        return devices

    @property
    def visibility_names(self) -> list[str]:
        return [name for names in self.visibility for name in names]

    def restrict(self, variables: Variables, devices: list[str]) -> dict[str, str]:
        """`variables`, changed so that only `devices` are visible."""
        kept = {name: value for name, value in variables.items() if name not in self.visibility_names}
        return {**kept, self.visibility[0][0]: ",".join(devices)} if devices else dict(variables)

    def for_probe(self) -> Device:
        return Device(self.name, self.device_type, list(self.comm_backends), list(self.imports), self.hip)


ACCELERATORS = {
    accelerator.name: accelerator
    for accelerator in (
        Accelerator("cpu", "cpu", ("gloo", "ccl")),
        Accelerator(
            "xpu",
            "xpu",
            ("ccl", "xccl"),
            find=_xpu,
            looks_for="/dev/dri/renderD* of vendor 0x8086",
            visibility=(("ZE_AFFINITY_MASK",),),
            tools=(("xpu-smi", "discovery", "-j"), ("sycl-ls",)),
            driver="/sys/module/i915/version",
            runner_labels=("self-hosted", "xpu"),
            gres="gpu",
        ),
        Accelerator(
            "hpu",
            "hpu",
            ("hccl",),
            find=_hpu,
            looks_for="/dev/accel/accel* of vendor 0x1da3",
            visibility=(("HABANA_VISIBLE_MODULES",),),
            compile_backend="hpu_backend",
            imports=("habana_frameworks.torch.core",),
            tools=(("hl-smi", "-L"),),
            driver="/sys/module/habanalabs/version",
            runner_labels=("self-hosted", "hpu"),
        ),
        Accelerator(
            "cuda",
            "cuda",
            ("nccl",),
            find=_cuda,
            looks_for="/dev/nvidia0 and up",
            visibility=(("CUDA_VISIBLE_DEVICES",),),
            tools=(("nvidia-smi",),),
            driver="/proc/driver/nvidia/version",
            runner_labels=("self-hosted", "cuda"),
            gres="gpu",
        ),
        Accelerator(
            "rocm",
            "cuda",
            ("nccl",),
            find=_rocm,
            looks_for="/dev/kfd with a GPU in /sys/class/kfd/kfd/topology/nodes",
            visibility=(("ROCR_VISIBLE_DEVICES",), ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")),
            hip=True,
            tools=(("amd-smi", "list"), ("rocm-smi",)),
            driver="/sys/module/amdgpu/version",
            runner_labels=("self-hosted", "rocm"),
            gres="gpu",
        ),
    )
}


def accelerator_here() -> str:
    return next((name for name, each in ACCELERATORS.items() if each.find and each.devices(os.environ)), "cpu")
