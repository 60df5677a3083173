"""Tells a fault of the machine from one of the stack."""

from __future__ import annotations

import re
from typing import Literal

# Why a run stopped, where that need not be the training's fault.
StopCause = Literal["", "no device", "memory", "time", "too large", "missing module", "arguments", "not started"]

_DISK = r"No space left on device|Disk quota exceeded"
_TOOLKIT = (
    r"Python\.h: No such file|Missing(CUDA|ROCm)Exception|CUDAMismatchException"
    r"|(CUDA|ROCM)_HOME (environment variable is not set|does not exist)|Installed CUDA version \S+ does not match"
    r"|detected CUDA version \S+ mismatches|unsupported GNU version|nvcc fatal +: Unsupported gpu architecture"
    r"|(nvcc|hipcc|icpx)'?: (No such file|(command )?not found)|No such file or directory: '[^']*(nvcc|hipcc|icpx)'"
    r"|(cu(da|blas|sparse|solver|rand)\w*|(thrust|hip|sycl)/\w+|libaio)\.h(pp)?'?:? (No such file|file not found)"
    r"|cannot find -l(cuda|cudart|curand|cufile|aio)\b|Unable to JIT load the (async_io|gds) op"
)
_DRIVER = (
    r"driver on your system is too old|driver version is insufficient|Found no NVIDIA driver|CUDA driver is a stub"
    r"|Driver/library version mismatch|unsupported display driver|forward compatibility was attempted"
    r"|compiled with an unsupported toolchain|libcuda\.so(\.1)?:? cannot|system not yet initialized"
    r"|busy or unavailable|uncorrectable (ECC|NVLink) error|Device acquire failed"
)
# Errors that a stack raises, but that are the fault of the machine or of matrix.yaml.
NOT_THE_STACK = re.compile(
    rf"{_DISK}|{_TOOLKIT}|{_DRIVER}|address already in use|EADDRINUSE|InvalidCxxCompiler"
    r"|No working C\+\+ compiler|Failed to find C compiler|Command '\['which', '[^']*'\]' returned"
    r"|Ninja is required|c\+\+: not found|can(no|')t allocate memory|^MemoryError"
    r"|zeromatrix: can't start|InvalidBackend"
    r"|We couldn't connect to 'http|LocalEntryNotFoundError|GatedRepoError|You are trying to access a gated repo",
    re.IGNORECASE,
)
# The line of a compiler's output that says what the machine lacks. The exception says only that the build failed.
LACKING_FOR_A_BUILD = re.compile(rf"^.*?({_DISK}|{_TOOLKIT}).*", re.MULTILINE)
# As the host's allocator, torch's for each device, and the vendors' libraries word it.
OUT_OF_MEMORY = re.compile(
    r"MemoryError|out of (device |host )?memory|can(no|')t allocate memory|std::bad_alloc|_ALLOC_FAILED"
    r"|OUT_OF_(DEVICE_MEMORY|HOST_MEMORY|RESOURCES)|hipErrorOutOfMemory|PT_DEVMEM Allocation failed"
    r"|Failed to CUDA (host )?(c|m)?alloc|cudaErrorMemoryAllocation",
    re.IGNORECASE,
)
# A process group's own time limit, as gloo, NCCL and the store word it.
GROUP_TIMED_OUT = re.compile(r"Timed out waiting \d+ms|collective operation timeout|wait timeout after \d+ms")
NO_DEVICE = re.compile(
    r"not (compiled|linked) with (CUDA|XPU|support for)|no (CUDA|HIP|XPU) GPUs? (is|are) available"
    r"|Found no NVIDIA driver|no GPUs? found"
    r"|doesn't have NCCL built in|only supported with GPUs|has no attribute '_cuda_\w+'|invalid device ordinal"
    r"|torch\.cuda\.is_available\(\) is False|Cannot access accelerator device|No supported gpu backend"
    r"|requires Ampere|Cannot initialize CUDA|arguments from the 'CUDA' backend"
    r"|driver version is insufficient|\b0 active drivers|No CUDA runtime"
    r"|nvidia-smi'?: (No such file|(command )?not found)|NVML Shared Library",
    re.IGNORECASE,
)
REFUSED_ARGUMENTS = re.compile(r": error: (argument|unrecognized arguments|the following arguments)")
MISSING_MODULE = re.compile(r"ModuleNotFoundError|PackageNotFoundError|ImportError: .*(pip install|installed)")
MENTIONS_CUDA = re.compile(r"cuda|nccl|torch\.accelerator|\bgpus?\b", re.IGNORECASE)
# How errors name each kernel that has a substitute. The first that matches counts.
KERNEL_NAMES = {
    "varlen-attention": r"torch_attn::|aten::_flash_attention_forward",
    "flash-attn-3": r"(?<![.\w])flash_attn_(interface|3)|flash[-_ ]?att(n|ention)[-_ ]?3",
    "flash-attn": r"flash[-_ ]?att(n|ention)",
    "flex-attention": r"flex_?attention",
    "liger-kernel": r"liger",
    "apex": r"\bapex\b|fused_(layer_norm|adam)_cuda|amp_C",
    "xformers": r"xformers",
    "bitsandbytes": r"bitsandbytes",
}


def kernel_named(text: str) -> str:
    return next((name for name, pattern in KERNEL_NAMES.items() if re.search(pattern, text, re.IGNORECASE)), "")


def cause_of(error: str) -> StopCause:
    """From a library's or the system's own words."""
    if NO_DEVICE.search(error):
        return "no device"
    if OUT_OF_MEMORY.search(error):
        return "memory"
    if REFUSED_ARGUMENTS.search(error):
        return "arguments"
    return "missing module" if MISSING_MODULE.search(error) else ""
