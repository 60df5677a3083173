"""The adaptation `rewards`: where all answers to each prompt earn the same, trl's RL trainers get rewards that differ.

A small or untrained model never earns one, so it would get no gradient, and nothing could be judged.
"""

from __future__ import annotations

import functools
import inspect
import zlib
from typing import Any

from zeromatrix.protocol.adaptations import REWARDS, Adapted
from zeromatrix.protocol.jobs import TrainingJob

from ..base.patching import when_imported, wrap
from ..base.reporter import Reporter

TRAINERS = {"trl.trainer.grpo_trainer": "GRPOTrainer", "trl.trainer.rloo_trainer": "RLOOTrainer"}
ADAPTED = Adapted(
    "with made-up rewards", "all answers to each prompt earned the same, so rewards that differ were added"
)


def apply(job: TrainingJob, reporter: Reporter) -> None:
    def rewarding(calculate: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        rewards = calculate(trainer, *args, **kwargs).clone()  # of all ranks, with a column for each function
        answers = inspect.signature(calculate).bind(trainer, *args, **kwargs).arguments.get("completion_ids_list")
        if answers is None or not trainer.model.training:
            return rewards
        groups = rewards.nan_to_num(0).view(-1, trainer.num_generations, rewards.shape[1])
        if (groups == groups[:, :1]).all():
            # By the answer alone, so that every split gives it the same.
            marks = [zlib.crc32(repr(list(map(int, answer))).encode()) % 256 / 256 for answer in answers]
            rewards[:, 0] = rewards[:, 0].nan_to_num(0) + trainer.accelerator.gather(rewards.new_tensor(marks))
            reporter.publish(adaptations={REWARDS: ADAPTED})
        return rewards

    def follow(name: str, module: Any) -> None:
        wrap(getattr(module, name), "_calculate_rewards", rewarding)

    for module, name in TRAINERS.items():
        when_imported(module, functools.partial(follow, name))
