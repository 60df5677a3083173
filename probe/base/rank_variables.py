"""The variables that tell a rank its place. A script that its user starts without a launcher doesn't get them."""

from __future__ import annotations

import os

OF_A_PLACE = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE", "CROSS_RANK", "CROSS_SIZE"),
)
# With these, the libraries in a new process would wait for the training's ranks.
OF_THE_RANKS = ("RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "ACCELERATE_", "FSDP_", "TORCHELASTIC")
_hidden: dict[str, str] = {}


def hide() -> None:
    _hidden.update({name: os.environ.pop(name) for name in OF_A_PLACE if name in os.environ})


def restore() -> None:
    os.environ.update(_hidden)


def for_a_lone_process() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(OF_THE_RANKS)}
