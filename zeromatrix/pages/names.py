"""Checks, axes and libraries as a user knows them."""

from collections.abc import Sequence

from zeromatrix.model.records import Result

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


def check(name: str) -> str:
    return f"the `{name}` check"


def questions(skipped: Sequence[str]) -> str:
    """More than two would bury the reason that follows them."""
    return ", ".join(map(_question, skipped) if len(skipped) <= 2 else skipped)


def _question(name: str) -> str:
    return f"{QUESTIONS[name]} ({name})" if name in QUESTIONS else "the later steps" if name == "later-steps" else name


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
