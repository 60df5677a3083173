"""Results with a trajectory, made without running."""

from zeromatrix.model.records import Condition, Step

NORMS = [2.1, 3.2, 2.4, 3.8, 2.9, 1.8]
CONDITIONS = {
    ("weights", ""): "abc",
    ("data", "x"): "1 4 -2 5 0.5 4 1 4 -2 5 0.5 4",
    ("random", ""): "1 2 3 4 5 6",
    ("setting", "gradient_clipping"): "0.0",
    ("handover", "checkpoint"): "passed",
}


def steps(lr="0.001", seconds=1.0, memory_mb=100.0, held_mb=50.0, **factors):
    """Each of `factors` multiplies a series: one number, or one for each step."""

    def value(name, at):
        factor = factors.get(name, 1)
        return NORMS[at] * (factor[at] if isinstance(factor, list) else factor)

    same = {"workload": "mlp", "lr": lr, "seconds": seconds, "memory_mb": memory_mb, "held_mb": held_mb}
    series = ("loss", "grad_norm", "used_norm", "update_norm")
    return [Step(step=at + 1, **same, **{name: value(name, at) for name in series}) for at in range(len(NORMS))]


def conditions(**changed):
    """By kind; None leaves one out."""
    found = [(kind, name, changed.get(kind, value)) for (kind, name), value in CONDITIONS.items()]
    return [Condition(workload="mlp", kind=kind, name=name, value=value) for kind, name, value in found if value]
