"""The adaptation `matmul`: where the processor has no instructions for 16 bits, products go through fp32.

The inputs are widened, the stack's own fp32 kernel multiplies them, and the result is rounded once, as a GPU's is.
"""

from __future__ import annotations

import platform
import sys
from pathlib import Path
from typing import Any

import torch
import torch._dynamo

from zeromatrix.protocol.adaptations import MATMUL, Adapted
from zeromatrix.protocol.jobs import TrainingJob

from .. import device
from ..base.reporter import Reporter
from ..stack.importing import IPEX

NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
X86_FLAGS = {torch.bfloat16: {"avx512_bf16", "amx_bf16"}, torch.float16: {"avx512_fp16", "amx_fp16"}}
PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
OTHERS = ("convolution", "convolution_backward", ATTENTION, f"{ATTENTION}_backward")
# The corner of a product that the stack's 16-bit kernel also computes, and how many roundings off it may be.
ROWS_TRIED, COLUMNS_TRIED, MOST_ROUNDINGS = 8, 32, 4
_libraries: list[Any] = []


def lacking_instructions() -> list[torch.dtype]:
    lacking = []
    for dtype, name in NAMES.items():
        # oneDNN also offers bf16 where it only imitates it with AVX-512.
        is_offered = getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", bool)()
        is_x86 = platform.machine() == "x86_64"
        if not is_offered or (is_x86 and X86_FLAGS[dtype].isdisjoint(Path("/proc/cpuinfo").read_text("utf-8").split())):
            lacking.append(dtype)
    return lacking


def apply(job: TrainingJob, reporter: Reporter) -> None:
    # A cell with IPEX is there to test IPEX's kernels. Before torch 2.4, a kernel can't pass a call on.
    if not device.is_cpu() or IPEX in sys.modules or not hasattr(torch.ops.aten.mm.default, "redispatch"):
        return
    if not (dtypes := lacking_instructions()):
        return
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)  # its kernels end with it
    packets = [getattr(torch.ops.aten, name) for name in (*PRODUCTS, *OTHERS)]
    # Inductor calls the form with `out`.
    for operator in (*(packet.default for packet in packets), *(packet.out for packet in packets[: len(PRODUCTS)])):
        kernel = torch._dynamo.disable(_ThroughFp32(operator, dtypes, reporter).run)
        # This key lies just above the device's, so the kernel that the stack has there is still the one that runs.
        library.impl(operator, kernel, "BackendSelect", with_keyset=True)


class _ThroughFp32:
    def __init__(self, operator: Any, dtypes: list[torch.dtype], reporter: Reporter) -> None:
        self._operator, self._dtypes, self._reporter = operator, dtypes, reporter
        self._name = operator.overloadpacket.__name__
        # For each dtype and kind of call, whether the stack's 16-bit kernel has agreed with its fp32 one.
        self._agrees: dict[Any, bool] = {}

    def run(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        keys, first = keys.remove(torch._C.DispatchKey.BackendSelect), args[0]
        tensors = [value for value in args if isinstance(value, torch.Tensor) and value.is_floating_point()]
        is_for_us = first.dtype in self._dtypes and keys.highestPriorityTypeId() == torch._C.DispatchKey.CPU
        # Where the dtypes are mixed, the script must get torch's error.
        if not is_for_us or any(tensor.dtype != first.dtype for tensor in tensors[:2]):
            return self._operator.redispatch(keys, *args, **kwargs)
        kind = (first.dtype, *(tensor.shape[1:] for tensor in tensors[-1:] if self._name in PRODUCTS))
        if kind not in self._agrees:
            self._agrees[kind] = self._kernels_agree(keys, args, kwargs)
            self._announce(first.dtype)
        if not self._agrees[kind]:  # the fault must show in the training
            return self._operator.redispatch(keys, *args, **kwargs)
        out = kwargs.pop("out", None)
        result = self._widened(keys, args, kwargs)
        return result if out is None else out.resize_(result.shape).copy_(result)

    def _widened(self, keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        dtype = args[0].dtype

        def wide(value: Any) -> Any:
            return value.float() if isinstance(value, torch.Tensor) and value.dtype == dtype else value

        options = {name: wide(value) for name, value in kwargs.items()}
        result = self._operator.overloadpacket.default.redispatch(keys, *map(wide, args), **options)
        if isinstance(result, torch.Tensor):
            return result.to(dtype)
        if self._name == ATTENTION:  # its log-sum-exp is in fp32 anyway
            return result[0].to(dtype), result[1]
        return tuple(part if part is None else part.to(dtype) for part in result)

    def _kernels_agree(self, keys: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        kwargs = {name: value for name, value in kwargs.items() if name != "out"}
        if self._name in PRODUCTS:
            *added, left, right = args
            shape = (*left.shape[:-1], right.shape[-1])
            corners = [term.expand(shape)[..., :ROWS_TRIED, :COLUMNS_TRIED] for term in added]
            args = (*corners, left[..., :ROWS_TRIED, :], right[..., :COLUMNS_TRIED])
        results = (
            self._operator.overloadpacket.default.redispatch(keys, *args, **kwargs),
            self._widened(keys, args, kwargs),
        )
        limit = MOST_ROUNDINGS * torch.finfo(args[0].dtype).eps
        pairs = zip(*(result if isinstance(result, tuple) else (result,) for result in results))
        return not any(
            (native.float() - wide.float()).norm() > limit * wide.float().norm()
            for native, wide in pairs
            if wide is not None
        )

    def _announce(self, dtype: torch.dtype) -> None:
        if MATMUL not in self._reporter.state.adaptations:
            detail = f"products in {NAMES[dtype]} went through fp32, as this processor has no instructions for them"
            self._reporter.publish(adaptations={MATMUL: Adapted(f"with {NAMES[dtype]} products through fp32", detail)})
