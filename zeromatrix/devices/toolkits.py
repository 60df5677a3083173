"""Holds this machine's driver and device compiler to what a stack's torch was built for, without installing it."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from zeromatrix.model.accelerators import Variables, device_root, read_text, tool_output

# The first driver for each major version of CUDA.
FIRST_DRIVERS = {11: 450, 12: 525, 13: 580}
# The first torch that the default index serves with each.
DEFAULT_BUILDS = {11: Version("1.13"), 12: Version("2.1"), 13: Version("2.11")}
# Before it, importing DeepSpeed on a machine with a GPU asks for nvcc.
IMPORTS_WITHOUT_NVCC = Version("0.19.5")
NO_OPS = "so DeepSpeed can't build ops such as FusedAdam, and a row that needs one is `error`"


class Lack(NamedTuple):
    text: str
    # Whether no row can run, and not only those that build an op.
    is_fatal: bool = False


def lacks(
    accelerator: str, torch: Version | None, deepspeed: Version | None, variables: Variables, with_ops: bool
) -> Iterator[Lack]:
    """A version is None where the stack doesn't state one. Only DeepSpeed's ops need a device compiler."""
    if accelerator == "cuda":
        yield from _cuda_driver(_built_for(torch), variables)
    if not with_ops:
        return
    if accelerator == "cuda":
        yield from _nvcc(_built_for(torch), deepspeed, variables)
    elif accelerator == "rocm" and not _compiler("hipcc", ("ROCM_HOME", "ROCM_PATH"), "opt/rocm", variables):
        yield Lack(f"no hipcc was found, {NO_OPS}: install ROCm, or set ROCM_HOME")
    elif accelerator == "xpu" and not shutil.which("icpx", path=variables.get("PATH")):
        yield Lack(f"no icpx is on PATH, {NO_OPS}: name oneAPI's setvars.sh under `setup_script`")


def _cuda_driver(needed: int | None, variables: Variables) -> Iterator[Lack]:
    if needed and (offered := _of_the_driver(variables)) and offered < needed:
        driver = f"driver {FIRST_DRIVERS[needed]} or later" if needed in FIRST_DRIVERS else "a newer driver"
        text = f"its torch is built for CUDA {needed}, and the driver runs only CUDA {offered}"
        yield Lack(f"{text}: install {driver}, or take a CUDA {offered} build of torch", is_fatal=True)


def _nvcc(needed: int | None, deepspeed: Version | None, variables: Variables) -> Iterator[Lack]:
    nvcc = _compiler("nvcc", ("CUDA_HOME", "CUDA_PATH"), "usr/local/cuda", variables)
    release = re.search(r"release ((\d+)\.\d+)", tool_output((nvcc, "-V"), variables)) if nvcc else None
    advice = f"install a CUDA {f'{needed} ' if needed else ''}toolkit, or set CUDA_HOME to one"
    if not release and deepspeed and deepspeed < IMPORTS_WITHOUT_NVCC:
        yield Lack(f"no nvcc was found, and DeepSpeed {deepspeed} asks for it as it is imported: {advice}", True)
    elif not release:
        yield Lack(f"no nvcc was found, {NO_OPS}: {advice}")
    elif needed and int(release[2]) != needed and variables.get("DS_SKIP_CUDA_CHECK") != "1":
        yield Lack(f"{nvcc} is of CUDA {release[1]} and its torch of CUDA {needed}, {NO_OPS}: {advice}")


def _built_for(torch: Version | None) -> int | None:
    if torch is None:
        return None
    if torch.local:
        tag = re.match(r"cu(\d\d)\d", torch.local)
        return int(tag[1]) if tag else None
    return max((major for major, first in DEFAULT_BUILDS.items() if torch >= first), default=None)


def _of_the_driver(variables: Variables) -> int | None:
    """nvidia-smi goes first, as it knows of the libraries by which an old driver runs a newer CUDA."""
    if stated := re.search(r"CUDA (?:UMD )?Version *: (\d+)", tool_output(("nvidia-smi",), variables)):
        return int(stated[1])
    driver = re.search(r"NVRM version:.*? (\d{3})\.\d", read_text(device_root() / "proc/driver/nvidia/version"))
    return max((major for major, first in FIRST_DRIVERS.items() if driver and int(driver[1]) >= first), default=None)


def _compiler(name: str, homes: tuple[str, ...], usual_home: str, variables: Variables) -> str:
    """Looks where torch does."""
    home = next(filter(None, map(variables.get, homes)), None)
    if not home and (found := shutil.which(name, path=variables.get("PATH"))):
        return found
    return shutil.which(Path(home or device_root() / usual_home, "bin", name).as_posix()) or ""
