"""Gives a run the tokens that an earlier one generated. One rounding could make it draw another answer."""

from __future__ import annotations

import functools
import itertools
import pickle
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from zeromatrix.protocol.changes import RESUMED
from zeromatrix.protocol.jobs import ScriptJob

from .. import device
from ..base.patching import when_imported, wrap, wrap_required

Tokens = tuple[int, ...]
# The files of the user's own run have this ending. A variant adds a file where it has other prompts.
OWN, ADDED = ".own", ".added"


class Generated(NamedTuple):
    """One call of `generate`."""

    prompts: list[Tokens]
    answers: list[list[int]]
    # Where it left the generators of the host and of the device.
    states: tuple[bytes, bytes]
    # The temperature and the filters.
    sampling: list[tuple[str, dict[str, Any]]]


def follow(job: ScriptJob, rank: int) -> None:
    """A resumed run must draw its own, as that is part of what it should restore."""

    def patch(module: Any) -> None:
        generations = _Generations(job, rank)
        wrap(module.GenerationMixin, "generate", generations.run)
        wrap_required(module.GenerationMixin, "_get_logits_processor", generations.note_sampling)

    if job.generated and RESUMED not in job.changes:
        when_imported("transformers.generation.utils", patch)


class _Generations:
    def __init__(self, job: ScriptJob, rank: int) -> None:
        self._job, self._rank, self._folder = job, rank, Path(job.generated)
        self._calls = itertools.count()
        self._sampling: list[tuple[str, dict[str, Any]]] = []

    def note_sampling(self, choose: Any, /, *args: Any, **kwargs: Any) -> Any:
        processors = choose(*args, **kwargs)
        self._sampling = [
            (type(one).__name__, {key: value for key, value in vars(one).items() if isinstance(value, (int, float))})
            for one in processors
        ]
        return processors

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
        config = kwargs.get("generation_config") or model.generation_config
        padding = kwargs.get("pad_token_id", config.pad_token_id) or 0
        states = bytes(torch.get_rng_state().tolist()), bytes(device.generator_state().tolist())
        own = Generated(prompts, output[:, start:].tolist(), states, self._sampling)
        taken = self._in_place_of(own)
        if taken is own:
            return output
        _restore(taken.states)
        answers = pad_sequence([output.new_tensor(answer) for answer in taken.answers], True, padding)
        return torch.cat([output[:, :start], answers], dim=1)

    def _in_place_of(self, own: Generated) -> Generated:
        name = f"{next(self._calls):06}-{self._rank:06}-{zlib.crc32(repr(own.prompts).encode())}"
        if not self._job.changes:
            of_old = self._job.generated_by_old and _read(Path(self._job.generated_by_old, name + OWN))
            taken = of_old if of_old and _differ_as_by_rounding(own, of_old) else own
            (self._folder / (name + OWN)).write_bytes(pickle.dumps(taken))
            return taken
        if same_call := _read(self._folder / (name + OWN)) or _read(self._folder / (name + ADDED)):
            return same_call
        waiting = self._by_prompt
        if self._job.changes.ranks == 1 and all(len(waiting[one]) >= own.prompts.count(one) for one in own.prompts):
            return own._replace(answers=[waiting[prompt].pop(0) for prompt in own.prompts])
        (self._folder / (name + ADDED)).write_bytes(pickle.dumps(own))
        return own

    @functools.cached_property
    def _by_prompt(self) -> dict[Tokens, list[list[int]]]:
        """For one rank that takes the place of several."""
        answers = defaultdict(list)
        for call in filter(None, map(_read, sorted(self._folder.glob(f"*{OWN}")))):
            for prompt, answer in zip(call.prompts, call.answers):
                answers[prompt].append(answer)
        return answers


def _read(file: Path) -> Generated | None:
    return pickle.loads(file.read_bytes()) if file.exists() else None


def _restore(states: tuple[bytes, bytes]) -> None:
    of_the_host, of_the_device = (torch.tensor(list(state), dtype=torch.uint8, device="cpu") for state in states)
    torch.set_rng_state(of_the_host)
    if len(of_the_device) == len(device.generator_state()):
        device.set_generator_state(of_the_device)


def _differ_as_by_rounding(new: Generated, old: Generated) -> bool:
    """OLD's tokens must not hide that NEW samples otherwise, or stops elsewhere."""
    pairs = list(zip(new.answers, old.answers))
    begin_alike = sum(now[:1] == was[:1] for now, was in pairs)
    stops_elsewhere = all(now[: len(was)] == was[: len(now)] for now, was in pairs) and new.answers != old.answers
    return new.sampling == old.sampling and 2 * begin_alike > len(pairs) and not stops_elsewhere
