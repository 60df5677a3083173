"""Keeps a script from the user's real work: what it would write or publish goes to scratch, or nowhere.

Each guard takes effect when the script imports the package, so a script pays for none that it doesn't use.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import os
from pathlib import Path
from typing import Any, Callable

from ..base.patching import when_imported, wrap

TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "NEPTUNE_MODE": "debug",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
HUB_WRITES = (
    "create_",
    "upload_",
    "preupload_",
    "delete_",
    "update_",
    "move_",
    "merge_",
    "duplicate_",
    "super_squash_",
)


class Guards:
    def __init__(self, scratch: Path, leave_in: str) -> None:
        self._scratch = scratch
        self._ours = [scratch, *([Path(leave_in)] if leave_in else [])]
        # A script may save a model and load it again before it trains. What it saves afterwards is its result.
        self.training = False

    def install(self) -> None:
        os.environ.update(TRACKERS_OFF, MLFLOW_TRACKING_URI=self._mlflow_store(), WANDB_DIR=self._place("wandb"))
        os.environ.update(TRACKIO_DIR=self._place("trackio"), COMET_OFFLINE_DIRECTORY=self._place("comet"))
        for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):  # they exist only on the real server
            os.environ.pop(name, None)
        for module, guard in {
            "deepspeed": self._deepspeed,
            "transformers.training_args": self._training_arguments,
            "transformers.trainer": self._trainer,
            "transformers.modeling_utils": lambda module: self._saving(module.PreTrainedModel),
            "peft.peft_model": lambda module: self._saving(module.PeftModel),
            "accelerate.accelerator": self._accelerate,
            "huggingface_hub.hf_api": self._hub,
            "wandb": lambda module: self._change(module, "init", mode=lambda _: "disabled"),
            "mlflow": lambda module: self._change(module, "set_tracking_uri", uri=lambda _: self._mlflow_store()),
            "torch.utils.tensorboard.writer": lambda module: self._change(
                module.SummaryWriter, "__init__", log_dir=self._place
            ),
            "tensorboardX.writer": lambda module: self._change(
                module.SummaryWriter, "__init__", logdir=self._place, log_dir=self._place
            ),
        }.items():
            when_imported(module, guard)

    def _place(self, path: Any) -> str:
        """The stand-in for `path`, which is the same on every rank."""
        absolute = Path(os.path.abspath(path or "unnamed"))
        if any(map(absolute.is_relative_to, self._ours)):
            return str(absolute)
        return str(
            self._scratch / "redirected" / hashlib.sha256(os.fsencode(absolute)).hexdigest()[:12] / absolute.name
        )

    def _given_place(self, path: Any) -> str | None:
        return None if path is None else self._place(path)

    def _place_if_written(self, path: Any) -> Any:
        """A script reads back what it has saved in this run, and else the user's own files."""
        return self._place(path) if path is not None and os.path.exists(self._place(path)) else path

    def _mlflow_store(self) -> str:
        return f"sqlite:///{self._scratch / 'mlflow.db'}"

    @staticmethod
    def _change(owner: Any, name: str, **changes: Callable[[Any], Any]) -> None:
        """Each of `changes` gives an argument's new value from the one passed, or from None."""

        def changed(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            positional, values = list(inspect.signature(original).parameters), list(args)
            for argument, change in changes.items():
                if argument in positional[: len(values)]:
                    values[positional.index(argument)] = change(values[positional.index(argument)])
                elif argument in kwargs or argument in positional:
                    kwargs[argument] = change(kwargs.get(argument))
            return original(*values, **kwargs)

        wrap(owner, name, changed)

    def _deepspeed(self, deepspeed: Any) -> None:
        def unmonitored(config: Any) -> Any:
            for part in filter(
                None, (getattr(config, name, None) for name in ("tensorboard", "wandb", "csv_monitor", "comet"))
            ):
                part.enabled = False
            return config

        for name in ("save_checkpoint", "save_16bit_model"):
            self._change(deepspeed.DeepSpeedEngine, name, save_dir=self._place)
        self._change(deepspeed.DeepSpeedEngine, "load_checkpoint", load_dir=self._place_if_written)
        self._change(deepspeed.monitor.monitor.MonitorMaster, "__init__", monitor_config=unmonitored)

    def _harmless(self, arguments: Any) -> None:
        arguments.output_dir = self._place(arguments.output_dir)
        if getattr(arguments, "logging_dir", None):
            arguments.logging_dir = self._place(arguments.logging_dir)
        arguments.report_to, arguments.push_to_hub = [], False

    def _training_arguments(self, module: Any) -> None:
        def after_init(original: Any, arguments: Any, *args: Any, **kwargs: Any) -> None:
            self._harmless(arguments)
            original(arguments, *args, **kwargs)

        wrap(module.TrainingArguments, "__post_init__", after_init)

    def _trainer(self, module: Any) -> None:
        def arguments(given: Any) -> Any:  # the script may have changed them since they were made
            if given is not None:
                self._harmless(given)
            return given

        self._change(module.Trainer, "__init__", args=arguments)
        self._change(module.Trainer, "save_model", output_dir=self._given_place)
        # True means the newest checkpoint in the output folder, which is now an empty one.
        self._change(module.Trainer, "train", resume_from_checkpoint=lambda given: None if given is True else given)
        wrap(module.Trainer, "push_to_hub", _nothing)

    def _saving(self, model: Any) -> None:
        self._change(model, "save_pretrained", save_directory=lambda path: self._place(path) if self.training else path)

    def _accelerate(self, module: Any) -> None:
        def saving_state(original: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
            # With automatic names it also deletes the oldest checkpoints of the project's folder.
            project = accelerator.project_configuration
            project.project_dir = self._given_place(project.project_dir)
            return original(accelerator, *args, **kwargs)

        self._change(module.Accelerator, "__init__", log_with=lambda _: None)
        self._change(module.Accelerator, "save_state", output_dir=self._given_place)
        self._change(module.Accelerator, "load_state", input_dir=self._place_if_written)
        self._change(module.Accelerator, "save_model", save_directory=self._place)
        wrap(module.Accelerator, "save_state", saving_state)

    @staticmethod
    def _hub(module: Any) -> None:
        def create_repo(original: Any, api: Any, repo_id: str, *args: Any, **kwargs: Any) -> Any:
            return module.RepoUrl(f"{api.endpoint}/{repo_id if '/' in repo_id else f'nobody/{repo_id}'}", api.endpoint)

        for name in [name for name in vars(module.HfApi) if name.startswith(HUB_WRITES)]:
            wrap(module.HfApi, name, create_repo if name == "create_repo" else _nothing)
            if hasattr(module, name):  # the package's own function of that name is bound to one instance
                setattr(module, name, functools.partial(getattr(module.HfApi, name), module.api))


def _nothing(original: Any, /, *args: Any, **kwargs: Any) -> None:
    return None
