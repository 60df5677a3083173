"""peft: saving an adapter."""

from __future__ import annotations

from typing import Any

from ..sandbox.guards import Guards


def guard(guards: Guards) -> None:
    def models(module: Any) -> None:
        guards.change(module.PeftModel, "save_pretrained", save_directory=guards.redirected_once_training)

    if not guards.diverts:
        guards.on_import("peft.peft_model", models)
