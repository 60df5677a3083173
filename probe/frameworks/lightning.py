"""Lightning's Trainer, under either of the package's names."""

from __future__ import annotations

import functools
import importlib
import os
from typing import TYPE_CHECKING, Any, Callable

from zeromatrix.protocol.changes import stage_of, with_stage
from zeromatrix.protocol.jobs import ScriptJob
from zeromatrix.protocol.stages import DDP
from zeromatrix.protocol.trace import TrainerPlan

from ..base.patching import when_imported, wrap
from ..base.reporter import Reporter
from ..base.split import Split
from ..sandbox.guards import Guards
from ..stack.placement import node_count

if TYPE_CHECKING:
    from ..ending.ending import Ending
    from ..handover.restart import Restart
    from ..trace.recorder import Recorder

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
NO_ENGINE = (
    "the script's Lightning Trainer has no DeepSpeed strategy, so it has no ZeRO stage; give it one, as with "
    '`strategy="deepspeed_stage_2"`, or run it at the stage `ddp`'
)
CHECKPOINT = "restart.ckpt"
# They write files, or have a guard of their own.
HARMLESS_LOGGERS = ("TensorBoardLogger", "CSVLogger", "WandbLogger")


def _with_package(patch: Callable[[Any], None]) -> None:
    for name in PACKAGES:
        when_imported(name, patch)


def _part(package: Any, name: str) -> Any:
    return importlib.import_module(f"{package.__name__}.{name}")


def guard(guards: Guards) -> None:
    def local(folder: Any) -> Any:
        """Scratch takes a bucket's place, whichever client would write there."""
        return guards.redirected(folder) if "://" in str(folder) else folder

    def package(pl: Any) -> None:
        def harmless(logger: Any) -> Any:
            if isinstance(logger, (list, tuple)):
                return list(map(harmless, logger))
            if logger in (None, True, False):
                return logger
            is_known = type(logger).__name__ in HARMLESS_LOGGERS
            return logger if is_known and local(logger.save_dir) == logger.save_dir else pl.loggers.logger.DummyLogger()

        guards.change(pl.Trainer, "__init__", logger=harmless, default_root_dir=lambda given: local(given or "."))
        guards.change(pl.callbacks.ModelCheckpoint, "__init__", dirpath=local)
        guards.change(pl.Trainer, "save_checkpoint", filepath=local)
        guards.change(pl.Trainer, "fit", ckpt_path=lambda given: None if given in ("last", "hpc") else given)
        # At the signal that shows where a rank hangs, it would have Slurm start the user's job again.
        guards.change(_part(pl, "plugins.environments").SLURMEnvironment, "__init__", auto_requeue=lambda _: False)

    for name in PACKAGES:
        guards.on_import(name, package, required=False)


def require_engine(guards: Guards) -> None:
    def package(pl: Any) -> None:
        def fitting(fit: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(trainer.strategy, pl.strategies.DeepSpeedStrategy):
                guards.stop(NO_ENGINE, other_stage=DDP)
            return fit(trainer, *args, **kwargs)

        wrap(pl.Trainer, "fit", fitting)

    _with_package(package)


def lift_cpu_refusals(reporter: Reporter) -> None:
    def starting(start: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        if "deepspeed" in str(kwargs.get("strategy")).lower():
            reporter.remark("Lightning, whose DeepSpeed strategy refuses a CPU, was told to use it")
        start(trainer, *args, **{**kwargs, "accelerator": "cpu"})

    def package(pl: Any) -> None:
        import torch

        cpu = pl.accelerators.CPUAccelerator
        _part(pl, "strategies.deepspeed").CUDAAccelerator = cpu
        # The strategy takes a device's number for its local rank.
        cpu.get_parallel_devices = staticmethod(lambda count: [torch.device("cpu", at) for at in range(int(count))])
        wrap(pl.Trainer, "__init__", starting)

    _with_package(package)


def _batch_sampler(loader: Any) -> Any:
    """None where the batches are made in a way of the script's own."""
    from torch.utils.data import BatchSampler

    return sampler if type(sampler := getattr(loader, "batch_sampler", None)) is BatchSampler else None


def vary(job: ScriptJob, split: Split, recorder: Recorder, reporter: Reporter) -> None:
    def starting(start: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        places = {"devices": job.ranks // node_count(), "num_nodes": node_count()}
        # Both it and DeepSpeed divide the loss by the accumulation.
        accumulation = split.never_raised_from_one(kwargs.get("accumulate_grad_batches") or 1)
        start(trainer, *args, **{**kwargs, **places, "accumulate_grad_batches": accumulation})
        if job.changes.epoch_steps and trainer.max_epochs == 1:
            trainer.fit_loop.max_epochs = 2

    def configuring(start: Any, strategy: Any, /, *args: Any, **kwargs: Any) -> None:
        start(strategy, *args, **kwargs)
        if job.sets_stage and isinstance(job.stage, int) and (written := stage_of(strategy.config)) != job.stage:
            reporter.remark(f"the script's ZeRO stage of {written} was set to {job.stage}")
            strategy.config = with_stage(strategy.config, job.stage)

    def preparing(prepare: Any, connector: Any, /, *args: Any, **kwargs: Any) -> Any:
        loader, trainer = prepare(connector, *args, **kwargs), connector.trainer
        if trainer.training and (sampler := _batch_sampler(loader)):
            sampler.batch_size = split.micro_batch(sampler.batch_size)
            if job.changes.epoch_steps:
                whole = len(sampler) // trainer.accumulate_grad_batches
                trainer.limit_train_batches = min(whole, job.changes.epoch_steps) * trainer.accumulate_grad_batches
        return loader

    def package(pl: Any) -> None:
        wrap(pl.Trainer, "__init__", starting)
        wrap(pl.strategies.DeepSpeedStrategy, "__init__", configuring)
        wrap(_part(pl, "trainer.connectors.data_connector")._DataConnector, "_prepare_dataloader", preparing)

    _with_package(package)


def _plan(trainer: Any) -> TrainerPlan | None:
    """Lightning starts an epoch's data anew when it resumes, so people save between epochs unless they know better."""
    loader, accumulation = trainer.train_dataloader, trainer.accumulate_grad_batches
    if not (sampler := _batch_sampler(loader)):
        return None
    epoch_steps, left_over = divmod(trainer.num_training_batches, accumulation)
    saves_by_steps = any(
        getattr(checkpoint_callback, "_every_n_train_steps", 0)
        or getattr(checkpoint_callback, "_train_time_interval", None)
        for checkpoint_callback in trainer.checkpoint_callbacks
    )
    inside = bool(saves_by_steps or hasattr(loader, "state_dict"))
    # DeepSpeed carries what is left over into the next epoch, and no checkpoint holds that.
    steps = int(epoch_steps) if left_over == 0 else 0
    return TrainerPlan(sampler.batch_size, accumulation, 0, steps, resumes_inside_epochs=inside, promises_order=False)


def follow_restart(restart: Restart) -> None:
    def package(pl: Any) -> None:
        # Those of this class are called last, as ModelCheckpoint is.
        class Saving(pl.callbacks.Checkpoint):
            plan: TrainerPlan | None = None

            def on_train_start(self, trainer: Any, *_: Any) -> None:
                self.plan, last = _plan(trainer), trainer.estimated_stepping_batches
                restart.plans(int(last) - trainer.global_step if 0 < last < float("inf") else 0, self.plan)

            def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
                if self.plan and self.plan.resumes_inside_epochs:
                    restart.may_save(functools.partial(_save, trainer))

            def on_train_epoch_end(self, trainer: Any, *_: Any) -> None:
                if self.plan:
                    restart.may_save(functools.partial(_save, trainer))

        def fitting(fit: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
            trainer.callbacks.append(Saving())
            if restart.checkpoint:
                args, kwargs["ckpt_path"] = args[:4], str(restart.checkpoint / CHECKPOINT)
            return fit(trainer, *args, **kwargs)

        wrap(pl.Trainer, "fit", fitting)

    _with_package(package)


def follow_ending(ending: Ending) -> None:
    def stop(trainer: Any) -> bool:
        trainer.should_stop = True
        return bool(trainer.global_step + 1 != trainer.estimated_stepping_batches)

    def fitting(fit: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        ending.loop_stops_by(functools.partial(stop, trainer))
        return fit(trainer, *args, **kwargs)

    _with_package(lambda pl: wrap(pl.Trainer, "fit", fitting))


def _save(trainer: Any, folder: str) -> None:
    trainer.save_checkpoint(os.path.join(folder, CHECKPOINT), weights_only=False)
