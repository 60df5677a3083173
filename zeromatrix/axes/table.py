"""The table of axes, in the order in which they are tried."""

from zeromatrix.axes import variants
from zeromatrix.axes.axis import Axis, Variant, one_variant
from zeromatrix.base.errors import suggest
from zeromatrix.protocol.changes import switched

AXES = {
    "stage": Axis(
        variants=variants.other_stages,
        why_no_effect=lambda own_run, row, header: "",  # the probe stops a run whose engine is not the one asked for
        lead=lambda own_run: variants.at_stage(own_run.row.stage),
        question="whether another stage trains the same",
        workaround="Train at the stage that is not at fault.",
    ),
    "accumulation": Axis(
        variants=variants.other_accumulations,
        why_no_effect=variants.why_the_same_split,
        lead=lambda own_run: f"with accumulation {own_run.accumulation}",
        question="whether it trains the same without accumulation",
        workaround="Check that the loss is normalized over the whole step and not in each micro-batch, or train "
        "without accumulation.",
        splits=True,
    ),
    "ranks": Axis(
        variants=variants.fewer_ranks,
        why_no_effect=variants.why_the_same_split,
        lead=lambda own_run: f"on {own_run.row.ranks} ranks",
        question="whether fewer ranks train the same",
        workaround="Check that the loss is normalized over all ranks and not on each, or train on one rank.",
        splits=True,
    ),
    "restart": Axis(
        variants=variants.resumed,
        why_no_effect=lambda own_run, row, header: "",  # a run that doesn't resume trains on the first samples again
        lead=lambda own_run: "resumed",
        question="whether a resumed run continues the same",
        workaround="Don't rely on a resumed run.",
    ),
    "compile": Axis(
        variants=one_variant(
            Variant(
                changes=switched("uncompiled"),
                description="the same run uncompiled",
                name="the uncompiled run",
                why_right="uncompiled torch is what the compiler must match",
                # A perturbed run is not compiled, and would take the compiler's fault for noise.
                is_reference=True,
            ),
            applies=lambda own_run: own_run.row.compiled,
            why_not="nothing is compiled; `backend` in matrix.yaml compiles a workload that doesn't do so itself",
        ),
        why_no_effect=lambda own_run, row, header: (
            "the script compiles by other means than torch.compile, which zeromatrix can't undo" if row.compiled else ""
        ),
        lead=lambda own_run: f"compiled with {own_run.row.backend},",
        question="whether it trains the same uncompiled",
        workaround="Train without torch.compile.",
    ),
    "device": Axis(
        variants=variants.on_cpu,
        why_no_effect=lambda own_run, row, header: "",  # the probe stops a run whose weights are on another device
        lead=lambda own_run: f"on {own_run.row.accelerator}",
        question="whether the CPU trains the same",
        workaround="Replace the module that differs first, or its kernel.",
    ),
}


def checked_axis(text: str) -> str:
    """Raises ValueError with the cause."""
    if (name := text.strip().lower()) not in AXES:
        raise ValueError(f"unknown axis {text!r}{suggest(text, AXES)}")
    return name
