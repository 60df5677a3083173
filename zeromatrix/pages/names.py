"""Checks, axes, runs and libraries as a user knows them."""

import re
from collections.abc import Iterator, Sequence

from zeromatrix.axes.table import AXES
from zeromatrix.axes.variants import at_stage
from zeromatrix.base.text import counted
from zeromatrix.kinds.parity import LATER_STEPS
from zeromatrix.model.records import Key, TrialKind
from zeromatrix.protocol import changes as switches
from zeromatrix.protocol.changes import NO_CHANGES, Changes

STACK = ("deepspeed", "torch", "intel-extension-for-pytorch")
FRAMEWORKS = ("transformers", "accelerate", "peft", "trl", "lightning", "pytorch-lightning", "diffusers")
# What a check or an axis asks, for a line that says that it was not asked.
QUESTIONS = {
    "numerics": "whether it trains as plain torch does",
    "gradients": "whether the optimizer gets the correct gradient",
    "update": "whether the optimizer's update is correct",
    "replicas": "whether all ranks hold the same weights",
    "settings": "whether the config trains a test model correctly",
    "leak": "whether memory leaks",
    "export": "whether exported weights are the trained ones",
    "resume": "whether a checkpoint restores everything",
    "targets": "whether it is trained on the right tokens",
    "attention": "whether a position sees what it must not",
    "trained": "whether every weight learns that should",
    "sampling": "whether the ranks share the samples out",
    "mode": "whether the model is in training mode",
    "generation": "whether it trains on the probabilities that it sampled from",
    "ending": "whether the script comes to its end",
    **{name: axis.question for name, axis in AXES.items()},
}
# These parts of a trial's name only keep its row apart from the matrix's own.
SILENT_PARTS = ("script", "launched", "allowing")
# A switch without words of its own is shown by its name.
SWITCHES = {
    switches.PERTURBED: "measuring rounding noise",
    switches.NO_DROPOUT: "without dropout",
    switches.RESEEDED: "with other seeds",
    switches.MODULES: "tracing each module",
    switches.UNCOUPLED: "with independent samples",
    switches.RESUMED: "resumed",
    switches.ON_CPU: "on the CPU",
    switches.FP32: "in fp32",
    switches.UNSHARDED: "with whole weights",
    switches.NO_CHECKPOINTING: "without checkpointing",
    switches.PLAIN_KERNELS: "with plain kernels",
    switches.NO_PADDED_TARGETS: "with no padded position trained",
    switches.SAME_DRAWS: "with the same random numbers",
    switches.RECORDED: "with recorded batches",
    switches.JOINED: "joined",
    switches.IN_TURN: "taken in turn",
    switches.DEALT: "dealt out again",
    switches.REVERSED: "reversed",
    switches.DOUBLED: "each sample twice",
    switches.ROWS_TRIED: "testing whether the loss joins samples",
    switches.FINISHING: "to its end",
}


def check(name: str) -> str:
    return f"the `{name}` check"


def plain(name: str) -> str:
    """A check or an axis in a list of those that were skipped."""
    return "the later steps" if name == LATER_STEPS else name


def questions(skipped: Sequence[str]) -> str:
    """More than two would bury the reason that follows them."""
    return ", ".join(map(_question if len(skipped) <= 2 else plain, skipped))


def _question(name: str) -> str:
    return f"{QUESTIONS[name]} ({name})" if name in QUESTIONS else plain(name)


def run(key: Key, trial: TrialKind, changes: Changes = NO_CHANGES) -> str:
    """A run in a progress line. What a command has added to its stack's name, and its changes, are put into words."""
    stack, *added = key.stack.split("+") if trial == "upgrade" else [key.stack]
    kept, words = [stack], []
    for part in added:
        if option := re.fullmatch(r"(ranks|steps)-(\d+)", part):
            if not (changes.ranks and option[1] == "ranks"):
                words.append(counted(int(option[2]), option[1].removesuffix("s")))
        elif part == "new":
            words.append("NEW")
        elif part not in SILENT_PARTS:
            kept.append(part)
    name = str(key._replace(stack="+".join(kept)))
    words += _in_words(changes)
    return f"{name} [{', '.join(words)}]" if words else name


def _in_words(changes: Changes) -> Iterator[str]:
    if changes.stage is not None:
        yield at_stage(changes.stage)
    if changes.ranks:
        yield f"on {counted(changes.ranks, 'rank')}"
    if changes.accumulation:
        yield f"micro-batch {changes.micro_batch}, accumulation {changes.accumulation}"
    if changes.epoch_steps:
        yield f"with epochs of {changes.epoch_steps} steps"
    if changes.loss_scale:
        yield "with a fixed loss scale"
    yield from (SWITCHES.get(switch, switch) for switch in changes.switches if switch != switches.RESHARDED)
