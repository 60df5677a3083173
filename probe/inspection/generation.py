"""Follows the tokens that a model samples, and finds them again in the pass that trains on them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple

import torch
import torch._dynamo

from ..audit.watcher import AuditedStep, Watcher
from ..base.objects import derives_from
from ..base.patching import wrap
from ..engines.protocol import Engine
from ..trace.inputs import MASK, named_tensors

ENOUGH_TOKENS = 512


class Token(NamedTuple):
    number: int
    # Its log-probability: by the model's own logits, at the sampler's temperature, and after its filters too.
    plain: float
    tempered: float
    filtered: float
    # The standard deviation of the logits, by which a gap is measured.
    spread: float


@dataclass
class Answer:
    prompt: list[int]
    tokens: list[Token] = field(default_factory=list)


class Gap(NamedTuple):
    """Of one token, between the sampler's log-probability and the training pass's."""

    size: float
    spread: float


class SampledTokens:
    """Make it before the script starts."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[torch.Tensor, torch.Tensor], None]] = []
        for owner in (torch, torch.Tensor):
            wrap(owner, "multinomial", self._sampling)

    def _sampling(self, sample: Any, /, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        drawn = sample(input, *args, **kwargs)
        if not torch._dynamo.is_compiling() and input.dim() == 2 and drawn.shape[1] == 1:
            for listen in self.listeners:
                listen(input.detach(), drawn)
        return drawn


class GenerationWatch(Watcher):
    def __init__(self, sampled: SampledTokens, is_compiled: Callable[[], bool]) -> None:
        self.gaps: list[Gap] = []
        self._sampled, self._is_compiled = sampled, is_compiled
        # Whether it samples tokens from a model that has no hooks.
        self.is_blind = False
        self._hooks: list[Any] = []
        # The last call without gradients: its tokens, its mask, and the logits at its end.
        self._last: tuple[torch.Tensor, Any, torch.Tensor] | None = None
        self._answers: list[Answer] = []
        self._growing: list[Answer] = []
        self._drawn: torch.Tensor | None = None

    def engine_started(self, engine: Engine) -> None:
        self._model = engine.module
        self._vocabularies = {
            one.num_embeddings for one in self._model.modules() if isinstance(one, torch.nn.Embedding)
        }
        if engine.optimizer is not None and self._vocabularies:
            self._sampled.listeners.append(self._token_drawn)

    def _hook(self) -> None:
        """Only once the script has sampled from something like its vocabulary, so that no other model gets a hook."""
        self.is_blind = self._is_compiled()
        inner = [module for module in self._model.modules() if derives_from(type(module), "GenerationMixin")]
        for module in () if self.is_blind else {self._model, *inner}:
            self._hooks.append(module.register_forward_hook(self._returns, with_kwargs=True))

    def _token_drawn(self, chances: torch.Tensor, drawn: torch.Tensor) -> None:
        if not self._hooks and chances.shape[1] in self._vocabularies and len(self.gaps) < ENOUGH_TOKENS:
            self._hook()
        last, self._last = self._last, None
        if last is None or last[2].shape != chances.shape:
            return
        tokens, mask, logits = last
        if not self._continues(tokens):
            self._growing = [Answer(row.tolist()) for row, _ in _unpadded(tokens, mask)]
            self._answers += self._growing
        filtered = (chances.float() / chances.sum(1, keepdim=True)).log()
        tables = (logits.log_softmax(1), (logits / _temperature(logits, filtered)).log_softmax(1), filtered)
        figures = torch.cat([*(table.gather(1, drawn) for table in tables), logits.std(1, keepdim=True)], dim=1)
        for answer, number, row in zip(self._growing, drawn.flatten().tolist(), figures.tolist()):
            answer.tokens.append(Token(number, *row))
        self._drawn = drawn

    def _continues(self, tokens: torch.Tensor) -> bool:
        """With a cache the model gets only the last token, and without one all so far."""
        if self._drawn is None or len(tokens) != len(self._growing) or not (tokens[:, -1:] == self._drawn).any():
            return False
        so_far = max(len(answer.prompt) + len(answer.tokens) for answer in self._growing)
        return tokens.shape[1] == 1 or tokens.shape[1] >= so_far

    def _returns(self, module: torch.nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        given = [tensor for _, tensor in named_tensors({"ids": kwargs.get("input_ids"), "args": args, **kwargs})]
        tokens = next((tensor for tensor in given if tensor.dtype == torch.long and tensor.dim() == 2), None)
        logits = next((tensor for _, tensor in named_tensors(output) if tensor.dim() == 3), None)
        if tokens is None:
            return
        if not torch.is_grad_enabled():
            self._last = None if logits is None else (tokens, kwargs.get(MASK), logits[:, -1].float())
            return
        with torch.no_grad():
            self._compare(tokens, kwargs.get(MASK), logits, output)

    def _compare(self, tokens: torch.Tensor, mask: Any, logits: torch.Tensor | None, output: Any) -> None:
        # trl's fused head gives the next tokens' log-probabilities at the sampler's temperature, and no logits.
        fused = output.get("log_probs") if isinstance(output, Mapping) else None
        has_logits = logits is not None and logits.shape[2] >= min(self._vocabularies) // 2
        for row, (kept, places) in enumerate(_unpadded(tokens, mask)) if has_logits or fused is not None else ():
            for at, token in self._sampled_in(kept.tolist()):
                from_the_end = int(places[at - 1]) - tokens.shape[1]  # only the last positions may have logits
                if fused is not None:
                    trained = float(fused[row, from_the_end + 1])
                    size = min(abs(trained - token.tempered), abs(trained - token.filtered))
                    self.gaps += [Gap(size, token.spread)] if trained else []
                elif logits is not None and -from_the_end <= logits.shape[1]:
                    trained = float(logits[row, from_the_end].float().log_softmax(0)[token.number])
                    self.gaps.append(Gap(abs(trained - token.plain), token.spread))

    def _sampled_in(self, row: list[int]) -> list[tuple[int, Token]]:
        """The longest beginning of an answer that follows its prompt there, with the places of its tokens."""
        longest: list[tuple[int, Token]] = []
        for answer in self._answers:
            start, matched = len(answer.prompt), []
            for at, token in enumerate(answer.tokens, start) if row[:start] == answer.prompt else ():
                if row[at : at + 1] != [token.number]:
                    break
                matched.append((at, token))
            longest = max(longest, matched, key=len)
        return longest

    def step_ends(self, step: AuditedStep) -> None:
        """What older weights have sampled is meant to differ."""
        self._answers, self._growing, self._last = [], [], None
        if len(self.gaps) >= ENOUGH_TOKENS:
            self.stop()

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _unpadded(tokens: torch.Tensor, mask: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each row's tokens, with their places."""
    has_mask = isinstance(mask, torch.Tensor) and mask.shape == tokens.shape
    for row, kept in zip(tokens.cpu(), (mask if has_mask else torch.ones_like(tokens)).cpu()):
        yield row[kept != 0], kept.nonzero().flatten()


def _temperature(logits: torch.Tensor, filtered: torch.Tensor) -> float:
    """From the gap between the two likeliest tokens, before and after it."""
    after, likeliest = filtered.topk(2, dim=1)
    ratios = logits.gather(1, likeliest).diff(dim=1) / after.diff(dim=1)
    usable = ratios[ratios.isfinite() & (ratios > 0)]
    if not len(usable):
        return 1.0
    return round(float(usable.median()), 2) or 1.0
