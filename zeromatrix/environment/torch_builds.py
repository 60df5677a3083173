"""Packages that import torch to build, such as flash-attn and apex. Each is built against the stack's own.

No build may fetch a torch for itself, so such a package first fails, and is then built again with the stack's in sight.
"""

import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from zeromatrix.base.errors import CouldNotTell, StackFault
from zeromatrix.base.files import digest
from zeromatrix.base.text import one_line

FAILED_BUILD = re.compile(r"Failed to (?:download and )?build (?:`([^`]+)`|a source)(.*)")
MENTIONS_TORCH = re.compile(r"\b(py)?torch\b", re.IGNORECASE)
# Builds that were written for `--no-build-isolation` import these without declaring them.
UNDECLARED_TOOL = re.compile(r"No module named '(wheel|packaging|ninja|psutil|numpy|setuptools|pybind11)\b")
NEEDS_A_TOOLKIT = re.compile(r"CUDA_HOME|ROCM_HOME|nvcc|hipcc|bare_metal_version|\b(CUDA|ROCm|GPU|cuDNN)\b", re.I)
# With a toolkit at hand these would compile for an hour, for a device that the cell doesn't have.
FOR_DEVICES_ONLY = ("transformer-engine-torch",)
ON_A_CPU = "run this stack on a machine that has one, or try it here without that package and the setting that uses it"


@dataclass(frozen=True)
class Torch:
    version: str
    sites: Sequence[str]
    programs: Path
    # What tells this build of it from every other.
    identity: Sequence[str]


def failed_build(fault: StackFault) -> tuple[str, str]:
    """The requirement as uv names it, and the rest of the message. It has no name for a source that it can't ask."""
    found = FAILED_BUILD.search(str(fault))
    return (found[1] or "", found[2]) if found else ("", "")


def name_of(requirement: str) -> str:
    """Empty for a bare address."""
    found = re.match(r"([\w.-]+)(==| @ |$)", requirement)
    return canonicalize_name(found[1]) if found else ""


class TorchBuilds:
    def __init__(self, scratch: Path, for_cpu: bool) -> None:
        self._scratch, self._for_cpu = scratch, for_cpu
        self.torch: Torch | None = None
        # Each package that is built against it, with the tools that it lacked.
        self.packages: dict[str, list[str]] = {}

    def learn_from(self, fault: StackFault, name: str) -> None:
        """Returns if the package `name`, whose build has failed, is worth another try."""
        said = failed_build(fault)[1]
        if name and name not in self.packages and MENTIONS_TORCH.search(said) and name != "torch":
            if self._for_cpu and name in FOR_DEVICES_ONLY:
                raise CouldNotTell(f"{name} needs a GPU, and this is a CPU cell; {ON_A_CPU}")
            self.packages[name] = []
        elif name in self.packages and (tool := UNDECLARED_TOOL.search(said)) and tool[1] not in self.packages[name]:
            self.packages[name].append(tool[1])
        elif name in self.packages and NEEDS_A_TOOLKIT.search(said):
            advice = ON_A_CPU if self._for_cpu else "install the toolkit that torch was built with"
            raise CouldNotTell(f"{name} needs a device's toolkit to build; {advice}. It said{one_line(said)}")
        else:
            raise fault

    def constraint(self) -> str:
        """For the builds' own requirements: no torch at all, or an empty one that stands for the stack's."""
        if self.torch is None:
            return "torch==0"
        stem = f"torch-{self.torch.version}"
        wheel = self._scratch / f"{stem}-py3-none-any.whl"
        files = {
            "METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {self.torch.version}\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }
        with zipfile.ZipFile(wheel, "w") as archive:
            for name, text in files.items():
                archive.writestr(f"{stem}.dist-info/{name}", text)
        return f"torch @ {wheel.as_uri()}"

    def settings(self) -> dict[str, Any]:
        """For uv.toml. uv keeps a built wheel under these variables, so no other torch gets it."""
        if self.torch is None or not self.packages:
            return {}
        own = {
            "PYTHONPATH": str(Path(__file__).with_name("with_torch")),
            "ZEROMATRIX_TORCH": digest(self.torch.identity),
        }
        return {
            "extra-build-variables": dict.fromkeys(self.packages, own),
            "extra-build-dependencies": {name: tools for name, tools in self.packages.items() if tools},
        }

    def variables(self, base: Mapping[str, str]) -> dict[str, str]:
        """What differs between two environments on one torch, which may share a build."""
        if self.torch is None:
            return {}
        path = f"{self.torch.programs}{os.pathsep}{base.get('PATH', os.defpath)}"
        return {"ZEROMATRIX_SITES": os.pathsep.join(self.torch.sites), "PATH": path}
