"""The micro-batch and the accumulation that a script's run is given, wherever the script has its own from."""

from __future__ import annotations

import argparse
from typing import Any

from zeromatrix.protocol import options
from zeromatrix.protocol.changes import ACCUMULATION, MICRO_BATCH, WHOLE_BATCH
from zeromatrix.protocol.jobs import ScriptJob

from .patching import wrap


class Split:
    """The job's changes state them. Otherwise the accumulation makes up for ranks that the launcher would have had."""

    def __init__(self, job: ScriptJob) -> None:
        self._job, self._changes = job, job.changes
        self._factor = 1 if job.changes.accumulation else job.accumulation_factor
        # Each accumulation that was raised, with the script's own. A framework passes it on, and it must stay then.
        self._raised: dict[int, int] = {}
        self._is_left_to_a_framework = False
        self._kept_batch = self._engines_accumulation = 0
        # For a small copy: the script's own micro-batch and accumulation, each with what it was cut to.
        self.cuts: dict[str, tuple[int, int]] = {}
        # The script's own options that are named like a batch size or an accumulation.
        self.options: dict[str, int] = {}

    def _cut(self, name: str, stated: int, cut: int) -> int:
        if self._job.adapting.most_micro_batch:
            self.cuts.setdefault(name, (stated, cut))
        return cut

    def micro_batch(self, stated: int) -> int:
        cut = self._cut("micro-batch", stated, self._job.adapting.micro_batch(stated))
        return self._changes.micro_batch or cut

    def accumulation(self, stated: int) -> int:
        if self._factor == 1 or stated in self._raised:
            _, micro_batch = self.cuts.get("micro-batch", (0, 1))
            # A framework and its engine are asked in turn, and must be told the same.
            _, most = self.cuts.get("accumulation", (0, stated))
            cut = self._cut("accumulation", stated, min(most, self._job.adapting.accumulation(stated, micro_batch)))
            return self._changes.accumulation or cut
        self._raised[stated * self._factor] = stated
        return stated * self._factor

    def never_raised_from_one(self, stated: int) -> int:
        """For a framework under which a run with accumulation is another training than one without."""
        self._is_left_to_a_framework = True
        return self.accumulation(stated) if stated > 1 else self._changes.accumulation or stated

    def of_arguments(self, words: list[str]) -> tuple[list[str], list[int]]:
        """A script's own loop often takes Trainer's two options. Also gives their values, if both are there."""
        changes = {"per_device_train_batch_size": self.micro_batch, "gradient_accumulation_steps": self.accumulation}
        given = [option for option in options.in_words(words) if options.is_for_the_split(option.name)]
        has_both = changes.keys() <= {option.name for option in given}
        changed_words, seen = list(words), {}
        # The batch comes first, as the accumulation of a small copy follows from it.
        for name, value, at, prefix in sorted(given, key=lambda option: "accum" in option.name):
            # One alone may mean something else, as nanoGPT's accumulation is that of all ranks together.
            if name in changes and (has_both or not self._changes.accumulation):
                value = seen[name] = changes[name](value)
            changed_words[at] = f"{prefix}{self._option(name, value)}"
        return changed_words, [seen[name] for name in changes] if has_both else []

    def _option(self, name: str, value: int) -> int:
        self.options[name] = options.loads(self._changes.options).get(name, value)
        return self.options[name]

    def follow_argparse(self) -> None:
        """Its result has the options that were left at their defaults too."""

        def parsing(parse: Any, /, *args: Any, **kwargs: Any) -> Any:
            namespace, rest = parse(*args, **kwargs)
            for name, value in list(getattr(namespace, "__dict__", {}).items()):
                if type(value) is int and options.is_for_the_split(name.lower()):
                    setattr(namespace, name, self._option(name.lower(), value))
            return namespace, rest

        wrap(argparse.ArgumentParser, "parse_known_args", parsing)

    def of_frameworks_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """One that may still have "auto". A framework then ends each step itself, so the engine's must stay its own."""
        changed, stated = self._changes.of_config(config), config.get(ACCUMULATION)
        self._is_left_to_a_framework |= stated == "auto"
        if self._job.adapting.most_micro_batch and isinstance(micro_batch := config.get(MICRO_BATCH), int):
            changed[MICRO_BATCH] = self.micro_batch(micro_batch)
        if self._job.adapting.most_micro_batch and isinstance(config.get(WHOLE_BATCH), int):
            changed[WHOLE_BATCH] = None  # DeepSpeed works it out
        return {**changed, ACCUMULATION: self.accumulation(stated)} if isinstance(stated, int) else changed

    def of_engines_config(self, config: dict[str, Any]) -> dict[str, Any]:
        changed = self._changes.of_config(config)
        whole, micro, stated = map(config.get, (WHOLE_BATCH, MICRO_BATCH, ACCUMULATION))
        if self._factor > 1 and not self._is_left_to_a_framework:
            one_each = (micro or 1) * self._job.ranks
            is_told = whole and whole // one_each in self._raised  # through its arguments
            if whole and not (stated or is_told) and (not micro or whole % (one_each * self._factor) == 0):
                self._kept_batch = whole  # the engine works out the rest
                return changed
            changed[ACCUMULATION] = self.accumulation(stated or (whole // one_each if whole else 1))
        if changed != config and changed.get(MICRO_BATCH) and changed.get(ACCUMULATION):
            changed.pop(WHOLE_BATCH, None)  # the script may have worked it out from the ranks that it finds
        self._engines_accumulation = changed.get(ACCUMULATION, 0)
        return changed

    def remark(self) -> str:
        job, accumulation = self._job, self._engines_accumulation
        if not job.uses_deepspeed:
            accumulation = self._changes.accumulation or next(iter(self._raised), 0)
        if job.launcher_ranks in (None, 0, job.ranks) or job.changes.ranks:
            return ""
        if accumulation in self._raised:
            batch = f"the accumulation was raised from {self._raised[accumulation]} to {accumulation}, which keeps"
        elif job.accumulation_factor > 1 and self._changes.accumulation:
            batch = f"an accumulation of {accumulation} keeps"
        else:
            batch = f"the config's {WHOLE_BATCH} of {self._kept_batch} gives" if self._kept_batch else "that changes"
        return f"the command's rank count of {job.launcher_ranks} was set to {job.ranks}, and {batch} the global batch"
