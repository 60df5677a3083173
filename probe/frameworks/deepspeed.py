"""A script that drives DeepSpeed itself: when it has saved a checkpoint."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..base.patching import when_imported, wrap

if TYPE_CHECKING:
    from ..handover.restart import Restart


def follow_restart(restart: Restart) -> None:
    def saving(save: Any, /, *args: Any, **kwargs: Any) -> Any:
        saved = save(*args, **kwargs)
        restart.script_has_saved()
        return saved

    when_imported("deepspeed", lambda package: wrap(package.DeepSpeedEngine, "save_checkpoint", saving))
