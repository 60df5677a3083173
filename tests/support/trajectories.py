"""The figures of a run's steps, and its conditions, made without running."""

from zeromatrix.model.records import Condition, Step

NORMS = [2.1, 3.2, 2.4, 3.8, 2.9, 1.8]
CONDITIONS = {("setting", "gradient_clipping"): "0.0", ("handover", "checkpoint"): "passed"}


def steps(seconds=1.0, memory_mb=100.0, held_mb=50.0):
    same = {"workload": "mlp", "lr": "0.001", "seconds": seconds, "memory_mb": memory_mb, "held_mb": held_mb}
    series = ("loss", "grad_norm", "used_norm", "update_norm")
    return [Step(step=number, **same, **dict.fromkeys(series, norm)) for number, norm in enumerate(NORMS, 1)]


def conditions(**changed):
    """By kind; None leaves one out."""
    found = [(kind, name, changed.get(kind, value)) for (kind, name), value in CONDITIONS.items()]
    return [Condition(workload="mlp", kind=kind, name=name, value=value) for kind, name, value in found if value]
