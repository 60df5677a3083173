"""Workloads and answers of `parity`."""

import shlex

from tests.support.scripts import NO_SLOW_CHECKS

SPLIT = "--micro {micro_batch} --accumulation {accumulation}"


def splittable(*words, restarts=False, **keys):
    """A workload of tests/scripts/splittable.py, without the slow checks that no axis needs."""
    restart = {"restart": "--resume {output}"} if restarts else {}
    script = f"splittable.py {SPLIT} {'--save {output} ' * restarts}{shlex.join(words)}"
    return {"script": script, "checks": {**NO_SLOW_CHECKS, "resume": restarts}, **restart, **keys}


def axes_of(answer, workload=None):
    return {each["axis"]: each for each in answer["axes"] if workload in (None, each["workload"])}


def statuses(answer, workload=None):
    """Of the axes that were not skipped."""
    return {axis: each["status"] for axis, each in axes_of(answer, workload).items() if each["status"] != "skipped"}


def first_difference(answer, axis, workload=None):
    found = axes_of(answer, workload)[axis]["first_difference"]
    return found["kind"], found["name"]
