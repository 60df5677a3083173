"""Experiment trackers: each is switched off, or logs into scratch."""

from __future__ import annotations

import os

from ..sandbox.guards import Guards

SWITCHED_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "NEPTUNE_MODE": "debug",
    "SWANLAB_MODE": "disabled",
    "DO_NOT_TRACK": "1",  # the telemetry of axolotl and others
}
FOLDERS = {"WANDB_DIR": "wandb", "TRACKIO_DIR": "trackio", "COMET_OFFLINE_DIRECTORY": "comet"}
# They exist only on the real server.
MLFLOW_IDS = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID")


def guard(guards: Guards) -> None:
    mlflow_store = f"sqlite:///{guards.in_scratch('mlflow.db')}"
    os.environ.update(SWITCHED_OFF, MLFLOW_TRACKING_URI=mlflow_store)
    os.environ.update({variable: guards.in_scratch(name) for variable, name in FOLDERS.items()})
    for name in MLFLOW_IDS:
        os.environ.pop(name, None)

    guards.on_import("wandb", lambda module: guards.change(module, "init", mode=lambda _: "disabled"))
    guards.on_import("mlflow", lambda module: guards.change(module, "set_tracking_uri", uri=lambda _: mlflow_store))
