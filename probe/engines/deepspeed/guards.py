"""Keeps DeepSpeed from the user's monitors and swap files."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ...base.patching import wrap_required
from ...sandbox.guards import Guards


def guard(guards: Guards) -> None:
    def unmonitored(config: Any) -> Any:
        for part in vars(config).values():
            if hasattr(part, "enabled"):
                part.enabled = False
        return config

    def swapping_in_scratch(original: Any, config: Any, /, *args: Any, **kwargs: Any) -> None:
        """A running job's swap files may lie there, and are too large to copy."""
        original(config, *args, **kwargs)
        with guards.fitting("nvme_path"):
            for offload in (config.zero_config.offload_param, config.zero_config.offload_optimizer):
                if offload is not None and offload.nvme_path is not None:
                    offload.nvme_path = Path(guards.redirected(offload.nvme_path))

    def package(deepspeed: Any) -> None:
        guards.change(deepspeed.monitor.monitor.MonitorMaster, "__init__", monitor_config=unmonitored)
        wrap_required(deepspeed.runtime.config.DeepSpeedConfig, "__init__", swapping_in_scratch)

    guards.on_import("deepspeed", package)
