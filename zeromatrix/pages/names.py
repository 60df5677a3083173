"""Checks, axes, runs and libraries as a user knows them."""

import re
from collections.abc import Sequence

from zeromatrix.base.text import counted
from zeromatrix.kinds.parity import LATER_STEPS
from zeromatrix.model.records import Key, Result, TrialKind
from zeromatrix.protocol import trace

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
    "stage": "whether a lower stage trains the same",
    "accumulation": "whether it trains the same without accumulation",
    "ranks": "whether fewer ranks train the same",
    "restart": "whether a resumed run continues the same",
    "compile": "whether it trains the same uncompiled",
    "device": "whether the CPU trains the same",
}
# What a script may do on purpose that fails a check.
OWN_DOINGS = {
    "gradients": "changes the gradients itself, as with a hook that masks or scales them",
    "update": "changes the weights itself, as with an EMA inside the model or a clamp",
    "replicas": "keeps different weights on each rank on purpose",
    "leak": "keeps tensors on purpose, as with a cache that is still filling",
}
# The words for each part of a trial's name; none where it only keeps the row apart from the matrix's own.
WAYS = {
    **dict.fromkeys(("script", "launched", "allowing"), ""),
    "new": "NEW",
    "axes": "to see which side is correct",
    "simpler": "where OLD is correct too",
    trace.NUDGED: "measuring rounding noise",
    trace.NO_DROPOUT: "without dropout",
    trace.RESEEDED: "with other seeds",
    trace.MODULES: "tracing each module",
    trace.COMPILED: "compiled",
    trace.UNCOUPLED: "with independent samples",
    trace.RESUMED: "resumed from OLD's checkpoint",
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


def run(key: Key, trial: TrialKind) -> str:
    """A run in a progress line. What `upgrade`, `parity` and `compare` add to a stack's name is put into words."""
    stack, *added = key.stack.split("+")
    if trial != "upgrade":
        return str(key)
    kept, ways = [stack], []
    for part in added:
        if option := re.fullmatch(r"(ranks|steps)-(\d+)", part):
            ways.append(counted(int(option[2]), option[1].removesuffix("s")))
        elif part in WAYS:
            ways += filter(None, [WAYS[part]])
        else:
            kept.append(part)
    return f"{key._replace(stack='+'.join(kept))}" + f" [{', '.join(ways)}]" * bool(ways)


def own_doings(result: Result, beside_details: bool = False) -> list[str]:
    """How to turn off each failed check that the script may have failed on purpose.

    If `settings` fails too, the fault shows without the script. A check's own detail may already have said it.
    """
    failed = {each.name: each.detail for each in result.checks if each.status == "failed"}
    if "settings" in failed or "numerics" in (each.name for each in result.checks):  # only a module has that
        return []
    return [
        f"If the script {OWN_DOINGS[name]}, turn {check(name)} off with `checks: {{{name}: false}}` in matrix.yaml, "
        "which `zeromatrix init` writes."
        for name, detail in failed.items()
        if name in OWN_DOINGS and not (beside_details and "`checks: " in detail)
    ]
