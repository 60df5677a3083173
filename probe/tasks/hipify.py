"""Converts a copy of DeepSpeed's op sources to HIP, as a ROCm build would. Needs no GPU."""

from __future__ import annotations

import importlib.util
import re
import shutil
from collections import defaultdict
from pathlib import Path

from zeromatrix.protocol.jobs import Job

from ..base.reporter import Reporter
from ..base.stops import StackFailed, blaming_the_stack

SOURCE_SUFFIXES = {".cu", ".cuh", ".cpp", ".cc", ".c", ".h", ".hpp"}
INCLUDE = re.compile(r'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)
LAUNCH = re.compile(r"<<<.*?>>>", re.DOTALL)
COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
# Headers of the vendors' toolkits and of CUTLASS: in neither DeepSpeed nor torch.
TOOLKIT = re.compile(r"(hip|roc|cutlass)\w*/.*|(hip\w*|roc\w*|cuda|cufile|cublas\w*|curand\w*|cooperative_groups)\.h")


def run(job: Job, reporter: Reporter) -> None:
    with blaming_the_stack():
        import torch
        from torch.utils.hipify import hipify_python

    reporter.publish(facts={"torch": str(torch.__version__)})
    # Not imported: on a ROCm build without a device that can fail, and only its files are needed.
    package = importlib.util.find_spec("deepspeed")
    sources = Path(package.origin).parent / "ops" / "csrc" if package and package.origin else None
    if sources is None or not sources.is_dir():
        raise StackFailed("the installed DeepSpeed has no ops/csrc folder")
    reporter.publish(phase="init", doing="hipifying")
    copy = reporter.folder.resolve() / "csrc"
    shutil.copytree(sources, copy)  # hipify writes beside its input, whatever it is told
    originals = sorted(path for path in copy.rglob("*") if path.suffix in SOURCE_SUFFIXES)
    if not any(path.suffix == ".cu" for path in originals):
        raise StackFailed("the installed DeepSpeed has no CUDA sources to convert")
    with blaming_the_stack():
        results = hipify_python.hipify(
            project_directory=str(copy),
            output_directory=str(copy),
            header_include_dirs=sorted({str(path.parent) for path in originals if path.suffix in (".h", ".cuh")}),
            includes=[f"{copy}/*"],
            extra_files=[str(path) for path in originals],
            show_progress=False,
            is_pytorch_extension=True,
        )
    headers = _Headers(copy, Path(torch.__file__).parent / "include")
    problems = {}
    for original in originals:
        converted = getattr(results.get(str(original)), "hipified_path", None)
        problems[original.relative_to(copy.parent).as_posix()] = _problem(original, converted, headers)
    reporter.publish(objections=problems)


class _Headers:
    def __init__(self, tree: Path, torch_include: Path) -> None:
        self._torch_include = torch_include
        self._by_name = defaultdict(list)
        for path in tree.rglob("*"):
            self._by_name[path.name].append(path.as_posix())

    def resolves(self, include: str, beside: Path) -> bool:
        """Each op passes its own include folders, so any folder of the tree counts."""
        # A CUDA or CPU build of torch ships only the CUDA spelling of its headers.
        cuda_spelling = include.replace("hip", "cuda").replace("HIP", "CUDA")
        return bool(
            (beside / include).is_file()
            or any(path.endswith(f"/{include}") for path in self._by_name[Path(include).name])
            or any((self._torch_include / name).is_file() for name in (include, cuda_spelling))
            or TOOLKIT.fullmatch(include)
        )


def _problem(original: Path, converted: str | None, headers: _Headers) -> str:
    if not converted or not Path(converted).is_file() or (original.suffix == ".cu" and converted == str(original)):
        return "not converted"
    text = COMMENT.sub("", Path(converted).read_text(encoding="utf-8", errors="replace"))
    if LAUNCH.search(text):
        return "not converted: a CUDA kernel launch is left"
    missing = [name for name in INCLUDE.findall(text) if not headers.resolves(name, Path(converted).parent)]
    return f"include does not resolve: {', '.join(missing)}" if missing else ""
