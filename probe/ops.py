"""Lists DeepSpeed's JIT ops, or builds and loads one."""

from __future__ import annotations

import contextlib
import io
import re
from typing import Any

from .job import Job
from .stack import DsReport, import_stack
from .stops import describe


def run(job: Job) -> None:
    import_stack(job)
    from deepspeed.ops.op_builder.all_ops import ALL_OPS

    job.publish(phase="init", doing=f"building {job['op']}" if job["op"] else "listing the ops")
    if job["op"]:
        ALL_OPS[job["op"]].load(verbose=True)
        return
    DsReport(job).wait()
    # An op that the accelerator lacks stands in the table under this one name.
    ops = {name: builder for name, builder in ALL_OPS.items() if name != "deepspeed_not_implemented"}
    job.publish(ops={name: _objection(builder) for name, builder in ops.items()})


def _objection(builder: Any) -> str:
    """Why the op is incompatible, or nothing."""
    said = io.StringIO()
    try:
        with contextlib.redirect_stdout(said):
            if builder.is_compatible(True):
                return ""
    except Exception as error:
        return describe(error)
    warnings = re.sub(r"\x1b\[[0-9;]*m|\[WARNING\]", "", said.getvalue()).strip().splitlines()
    return warnings[0] if warnings else "DeepSpeed gives no reason"
