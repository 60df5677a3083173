"""Two results of a script, made without running, and their verdict."""

from tests.support.stored import a_check
from tests.support.trajectories import conditions, steps
from zeromatrix.matrix.schema import Gates
from zeromatrix.model.records import Key, Result, Row, breaking_lines
from zeromatrix.verdict.facts import Facts, Pair
from zeromatrix.verdict.rules import judge

KEY = Key("cpu", "one", 2, "mlp")
MEASURED = {"kind": "script", "steps": 6, "dtype": "bf16", "model_graphs": 1, "settled": True, "device": "cpu"}


def result(trajectory=None, under=None, failing=(), skipped=(), lines=(), **fields):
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


def pair(new, old=None, gates=None, in_upgrade=True, **more):
    return Pair(KEY, Facts.of(old or result()), Facts.of(new), Gates(**gates or {}), in_upgrade, **more)


def verdict(*args, **kwargs):
    return judge([pair(*args, **kwargs)])
