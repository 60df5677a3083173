"""transformers: Trainer and its arguments."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

from zeromatrix.protocol.jobs import ScriptJob
from zeromatrix.protocol.stages import DDP, label
from zeromatrix.protocol.trace import TrainerPlan

from ..base.patching import when_imported, wrap, wrap_required
from ..base.reporter import Reporter
from ..base.split import Split
from ..sandbox.guards import Guards

if TYPE_CHECKING:
    from ..ending.ending import Ending
    from ..handover.restart import Restart
    from ..trace.recorder import Recorder

NO_ENGINE = (
    "the script's Trainer has no DeepSpeed config, so it has no ZeRO stage; pass it one, as in "
    "`--deepspeed ds.json` or with `ds_config` and {ds_config} in matrix.yaml, or run it at the stage `ddp`"
)


def guard(guards: Guards) -> None:
    def harmless(arguments: Any) -> Any:
        if arguments is None:
            return None
        if arguments.push_to_hub:
            guards.journal.discarded("Trainer's pushes to the hub")
        changes = {"output_dir": guards.emptied(arguments.output_dir), "report_to": [], "push_to_hub": False}
        for name, value in changes.items():
            object.__setattr__(arguments, name, value)  # some releases freeze the arguments
        return arguments

    def training_arguments(module: Any) -> None:
        def after_init(original: Any, arguments: Any, *args: Any, **kwargs: Any) -> None:
            with guards.fitting("TrainingArguments"):
                harmless(arguments)
            original(arguments, *args, **kwargs)

        fields = {field.name for field in dataclasses.fields(module.TrainingArguments)}
        if missing := sorted({"output_dir", "report_to", "push_to_hub"} - fields):
            raise TypeError(f"TrainingArguments has no {missing[0]}")
        wrap_required(module.TrainingArguments, "__post_init__", after_init)

    def trainer(module: Any) -> None:
        guards.change(module.Trainer, "__init__", args=harmless)  # the script may have changed them meanwhile
        # True means the newest checkpoint in the output folder, which is now an empty one.
        guards.change(module.Trainer, "train", resume_from_checkpoint=lambda given: None if given is True else given)
        wrap_required(module.Trainer, "push_to_hub", lambda *_, **__: guards.skip("Trainer.push_to_hub"))

    guards.on_import("transformers.training_args", training_arguments)
    guards.on_import("transformers.trainer", trainer)


def require_engine(guards: Guards) -> None:
    def training(train: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (guards.training or getattr(trainer, "is_deepspeed_enabled", True)):
            guards.stop(NO_ENGINE, other_stage=DDP)
        return train(trainer, *args, **kwargs)

    when_imported("transformers.trainer", lambda module: wrap(module.Trainer, "train", training))


def lift_cpu_refusals(reporter: Reporter) -> None:
    def training_arguments(module: Any) -> None:
        def after_init(original: Any, arguments: Any, *args: Any, **kwargs: Any) -> None:
            if arguments.bf16 or arguments.bf16_full_eval:
                reporter.remark("Trainer's refusal of bf16 on a CPU was lifted")
            original(arguments, *args, **kwargs)

        module.is_torch_bf16_gpu_available = lambda: True
        wrap(module.TrainingArguments, "__post_init__", after_init)

    def loading(load: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Under DDP it loads its optimizer onto the device `cpu:0`, which torch.load doesn't know."""
        if str(kwargs.get("map_location")).startswith("cpu:"):
            kwargs["map_location"] = "cpu"
        return load(*args, **kwargs)

    when_imported("transformers.training_args", training_arguments)
    when_imported("transformers.trainer", lambda module: wrap(module.torch, "load", loading))


def follow_restart(restart: Restart) -> None:
    def trainer_module(module: Any) -> None:
        class Saving(module.TrainerCallback):
            def __init__(self, trainer: Any) -> None:
                self._trainer, self._batches = trainer, 0
                wrap(trainer, "get_train_dataloader", self._loading)  # not every release tells its callbacks

            def _loading(self, make: Any, /, *args: Any, **kwargs: Any) -> Any:
                loader = make(*args, **kwargs)
                self._batches = _length(loader)
                return loader

            def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
                split = args.per_device_train_batch_size, args.gradient_accumulation_steps
                epoch_steps = -(-self._batches // split[1])
                restart.plans(state.max_steps - state.global_step, TrainerPlan(*split, state.max_steps, epoch_steps))

            def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
                restart.may_save(functools.partial(_save, self._trainer))

        def training(train: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
            trainer.add_callback(Saving(trainer))
            if restart.checkpoint:
                args, kwargs["resume_from_checkpoint"] = (), str(next(restart.checkpoint.glob("checkpoint-*")))
            return train(trainer, *args, **kwargs)

        wrap(module.Trainer, "train", training)

    when_imported("transformers.trainer", trainer_module)


def follow_ending(ending: Ending) -> None:
    def stop(trainer: Any) -> bool:
        trainer.control.should_training_stop = True
        if trainer.args.save_strategy == "steps":  # as at its own last step
            trainer.control.should_save = True
        return bool(trainer.state.global_step + 1 < trainer.state.max_steps)

    def training(train: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        ending.loop_stops_by(functools.partial(stop, trainer))
        return train(trainer, *args, **kwargs)

    when_imported("transformers.trainer", lambda module: wrap(module.Trainer, "train", training))


def _save(trainer: Any, folder: str) -> None:
    """It passes the script's `on_save` callbacks by, which may upload what was saved."""
    for_now = {"output_dir": folder, "save_only_model": False}
    original = {name: getattr(trainer.args, name) for name in for_now if hasattr(trainer.args, name)}
    vars(trainer.args).update({name: for_now[name] for name in original})
    try:
        trainer._save_checkpoint(trainer.model_wrapped, None)
    finally:
        vars(trainer.args).update(original)


def _length(data: Any) -> int:
    try:
        return len(data)
    except TypeError:  # a stream
        return 0


def vary(job: ScriptJob, split: Split, recorder: Recorder, reporter: Reporter) -> None:
    def change(arguments: Any) -> None:
        vars(arguments).update(
            per_device_train_batch_size=split.micro_batch(arguments.per_device_train_batch_size),
            gradient_accumulation_steps=split.accumulation(arguments.gradient_accumulation_steps),
            max_steps=job.changes.last_step or arguments.max_steps,
        )

    def after_init(original: Any, arguments: Any, /, *args: Any, **kwargs: Any) -> None:
        change(arguments)
        original(arguments, *args, **kwargs)

    def starting(start: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        if (arguments := args[1] if len(args) > 1 else kwargs.get("args")) is not None:
            change(arguments)  # the script may have set them meanwhile
        start(trainer, *args, **kwargs)

    def trainer_module(module: Any) -> None:
        def training(train: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if job.changes.epoch_steps:
                _shorten(trainer, job.changes.epoch_steps)
            trainer.add_callback(_logging(module.TrainerCallback, trainer, recorder.logged))
            return train(trainer, *args, **kwargs)

        wrap(module.Trainer, "__init__", starting)
        wrap(module.Trainer, "train", training)

    def choosing_engine(original: Any, arguments: Any, /, *args: Any, **kwargs: Any) -> None:
        """accelerate's variables then turn FSDP2 on, where the cell is that and the script doesn't."""
        if arguments.deepspeed:
            reporter.remark(f"the script's DeepSpeed config was left out, and Trainer trains under {label(job.stage)}")
            arguments.deepspeed = None
        if arguments.fsdp and job.stage == DDP:
            reporter.remark("the script's FSDP was turned off, and Trainer trains under DDP")
            arguments.fsdp, arguments.fsdp_config = type(arguments).fsdp, None
        original(arguments, *args, **kwargs)

    if job.sets_stage and not job.uses_deepspeed:
        when_imported(
            "transformers.training_args",
            lambda module: wrap(module.TrainingArguments, "__post_init__", choosing_engine),
        )
    when_imported(
        "transformers.training_args", lambda module: wrap(module.TrainingArguments, "__post_init__", after_init)
    )
    when_imported("transformers.trainer", trainer_module)


def _shorten(trainer: Any, steps: int) -> None:
    from torch.utils.data import IterableDataset, Subset

    data, arguments = trainer.train_dataset, trainer.args
    count = steps * arguments.train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size
    if count < _length(data) and not isinstance(data, IterableDataset):
        # Trainer drops the unused columns of a `datasets.Dataset` only while it is one.
        trainer.train_dataset = data.select(range(count)) if hasattr(data, "select") else Subset(data, range(count))


def _logging(base: Any, trainer: Any, logged: list[float]) -> Any:
    """A callback that notes each step's loss as Trainer logs it: the sum of what `training_step` returns."""
    losses = []

    def stepping(step: Any, /, *args: Any, **kwargs: Any) -> Any:
        losses.append(step(*args, **kwargs))
        return losses[-1]

    class Logging(base):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            logged.append(float(sum(loss.detach().float().mean() for loss in losses)))
            losses.clear()

    wrap(trainer, "training_step", stepping)
    return Logging()
