"""The table of axes, in the order in which they are tried."""

from zeromatrix.axes import splits, variants
from zeromatrix.axes.axis import Axis, Variant, one_variant
from zeromatrix.base.errors import suggest
from zeromatrix.model.terms import Terms
from zeromatrix.protocol.changes import switched

RELOAD = "reload"

AXES = {
    "stage": Axis(
        variants=variants.other_stages,
        why_no_effect=variants.why_still_sharded,
        lead=lambda own_run: variants.at_stage(own_run.row.stage),
        question="whether another stage trains the same",
        workaround="Train at the stage that is not at fault.",
    ),
    "accumulation": Axis(
        variants=splits.other_accumulations,
        why_no_effect=splits.why_the_same_split,
        lead=lambda own_run: f"with accumulation {max(own_run.accumulation, own_run.header.feeding.accumulation)}",
        question="whether it trains the same without accumulation",
        workaround="Check that the loss is normalized over the whole step and not in each micro-batch, or train "
        "without accumulation.",
        splits=True,
    ),
    "ranks": Axis(
        variants=splits.fewer_ranks,
        why_no_effect=splits.why_the_same_split,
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
    "checkpointing": Axis(
        variants=variants.without_checkpointing,
        why_no_effect=lambda own_run, row, header: (
            "the script recomputes activations by means that zeromatrix can't turn off" if header.recomputes else ""
        ),
        lead=lambda own_run: "with activation checkpointing,",
        question="whether it trains the same without activation checkpointing",
        workaround="Checkpoint with use_reentrant=False and preserve_rng_state=True, or train without checkpointing.",
        terms=Terms(same_draws=True),
    ),
    "kernels": Axis(
        variants=variants.with_plain_kernels,
        why_no_effect=variants.why_the_same_kernels,
        lead=lambda own_run: f"with {' and '.join(own_run.header.kernels)},",
        question="whether it trains the same with eager attention and without fused kernels",
        workaround="Train with eager attention and without fused kernels, or with another release of them.",
        terms=Terms(rounds_otherwise=True),
    ),
    "precision": Axis(
        variants=variants.in_fp32,
        why_no_effect=lambda own_run, row, header: (
            "" if row.dtype == "fp32" else "the script chooses 16 bits by means that zeromatrix can't undo"
        ),
        lead=lambda own_run: f"in {own_run.row.dtype},",
        question="whether it trains the same in fp32",
        workaround="Keep the module that differs first in fp32.",
        terms=Terms(rounds_otherwise=True, across_precisions=True),
    ),
    RELOAD: Axis(
        variants=variants.finishing,
        why_no_effect=lambda own_run, row, header: "",  # the probe reports only a model that it has loaded
        lead=lambda own_run: "saved and loaded again,",
        question="whether the saved model is the trained one",
        workaround="Don't use the saved model. The training itself is not affected.",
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
            why_not="the run doesn't use torch.compile",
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
