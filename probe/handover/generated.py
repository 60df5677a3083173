"""Gives a variant the tokens that the user's own run generated. One rounding could make it draw another answer."""

from __future__ import annotations

import functools
import itertools
import pickle
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from zeromatrix.protocol.changes import RESUMED
from zeromatrix.protocol.jobs import ScriptJob

from .. import device
from ..base.patching import when_imported, wrap

Tokens = tuple[int, ...]


class Generated(NamedTuple):
    """One call of `generate`."""

    prompts: list[Tokens]
    answers: list[list[int]]
    # Where it left the generators of the host and of the device.
    states: tuple[bytes, bytes]


def follow(job: ScriptJob, rank: int) -> None:
    """A resumed run must draw its own, as that is part of what it should restore."""
    if job.generated and RESUMED not in job.changes:
        generations = _Generations(job, rank)
        when_imported(
            "transformers.generation.utils", lambda module: wrap(module.GenerationMixin, "generate", generations.run)
        )


class _Generations:
    def __init__(self, job: ScriptJob, rank: int) -> None:
        self._job, self._rank, self._folder = job, rank, Path(job.generated)
        self._calls = itertools.count()

    def run(self, generate: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """It really generates in a variant too, as a sharded model needs every rank for that."""
        output = generate(model, *args, **kwargs)
        given: Any = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
        if not (torch.is_tensor(output) and torch.is_tensor(given) and given.dim() == output.dim() == 2):
            return output
        start, copies = 0 if model.config.is_encoder_decoder else given.shape[1], len(output) // len(given)
        mask = kwargs.get("attention_mask")
        rows = given if mask is None else [row[kept != 0] for row, kept in zip(given, mask)]
        prompts = [tuple(row.tolist()) for row in rows for _ in range(copies)]
        file = self._folder / f"{next(self._calls):06}-{self._rank:06}"
        if not self._job.changes:
            states = bytes(torch.get_rng_state().tolist()), bytes(device.generator_state().tolist())
            file.write_bytes(pickle.dumps(Generated(prompts, output[:, start:].tolist(), states)))
            return output
        if not (answers := self._answers(prompts, file)):
            return output
        config = kwargs.get("generation_config") or model.generation_config
        padding = kwargs.get("pad_token_id", config.pad_token_id) or 0
        padded = pad_sequence([output.new_tensor(answer) for answer in answers], True, padding)
        return torch.cat([output[:, :start], padded], dim=1)

    def _answers(self, prompts: list[Tokens], file: Path) -> list[list[int]]:
        """Empty unless each prompt has one."""
        if file.exists() and (same_call := pickle.loads(file.read_bytes())).prompts == prompts:
            of_the_host, of_the_device = (torch.tensor(list(state), dtype=torch.uint8) for state in same_call.states)
            torch.set_rng_state(of_the_host)
            if len(of_the_device) == len(device.generator_state()):
                device.set_generator_state(of_the_device)
            return same_call.answers
        waiting = self._by_prompt
        if self._job.ranks > 1 or any(len(waiting[prompt]) < prompts.count(prompt) for prompt in prompts):
            return []
        return [waiting[prompt].pop(0) for prompt in prompts]

    @functools.cached_property
    def _by_prompt(self) -> dict[Tokens, list[list[int]]]:
        """For one rank that takes the place of several."""
        answers = defaultdict(list)
        for file in sorted(self._folder.iterdir()):
            call = pickle.loads(file.read_bytes())
            for prompt, answer in zip(call.prompts, call.answers):
                answers[prompt].append(answer)
        return answers
