"""A script's row with its checks, made without running."""

from tests.support.trajectories import conditions, steps
from zeromatrix.model.records import Check, Key, Result, Row, breaking_lines
from zeromatrix.protocol.checks import CHECKS

KEY = Key("cpu", "one", 2, "mlp")
MEASURED = {
    "kind": "script",
    "steps": 6,
    "dtype": "bf16",
    "model_graphs": 1,
    "settled": True,
    "device": "cpu",
    "ranks": 1,
}


def a_check(name, status="passed", **fields):
    wrong = {"detail": f"{name} is off", "phase": CHECKS[name].phase} if status == "failed" else {}
    return Check(
        **{"workload": "mlp", "name": name, "status": status, "version": CHECKS[name].version, **wrong, **fields}
    )


def bare_result(trajectory=None, under=None, failing=(), skipped=(), lines=(), **fields):
    statuses = {**dict.fromkeys(skipped, "skipped"), **dict.fromkeys(failing, "failed")}
    checks = [a_check(name, statuses.get(name, "passed")) for name in ("gradients", "update", "settings", "resume")]
    first = next((check for check in checks if check.status == "failed"), None)
    trajectory = steps() if trajectory is None else trajectory
    fields = {**MEASURED, "breaks": len(breaking_lines(lines)), "optimizer_steps": len(trajectory), **fields}
    row = (
        Row.of(KEY, "failed", phase=first.phase, error=first.detail, **fields)
        if first
        else Row.of(KEY, "passed", **fields)
    )
    return Result(row, lines, checks=checks, steps=trajectory, conditions=under or conditions())


def crashed(status="failed"):
    return Result(Row.of(KEY, status, phase="import", error="ImportError", kind="script", steps=6))
