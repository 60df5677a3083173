"""Lists DeepSpeed's JIT ops, or builds and loads one."""

from __future__ import annotations

import contextlib
import io
import re
from typing import Any

from zeromatrix.protocol.jobs import OpsJob

from ..base.reporter import Reporter
from ..base.stops import blaming_the_stack, describe
from ..stack.importing import import_stack
from ..stack.report import DsReport


def run(job: OpsJob, reporter: Reporter) -> None:
    import_stack(job, reporter)
    with blaming_the_stack():
        from deepspeed.ops.op_builder.all_ops import ALL_OPS

    reporter.publish(phase="init", doing=f"building {job.op}" if job.op else "listing the ops")
    if job.op:
        with blaming_the_stack():
            ALL_OPS[job.op].load(verbose=True)
        return
    DsReport(job, reporter).wait()
    # An op that the accelerator lacks stands in the table under this one name.
    ops = {name: builder for name, builder in ALL_OPS.items() if name != "deepspeed_not_implemented"}
    reporter.publish(objections={name: _objection(builder) for name, builder in ops.items()})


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
