"""Follows a script's forward and backward passes in its first steps."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Callable

import torch
import torch._dynamo
from torch.nn import Module

from ..audit.watcher import AuditedStep, Watcher
from ..base.objects import derives_from, live_objects
from ..engines.protocol import Engine
from ..tensors.views import to_host
from ..trace.inputs import named_tensors
from . import predictions
from .predictions import Prediction
from .replay import Call, float_outputs, takes_hooks

# Targets are read in so many micro-batches. The calls of the first step's first few are kept, to be made again.
MOST_PASSES, MOST_KEPT, MOST_CALLS = 16, 4, 8
# A head may have some rows more or fewer than a large embedding, as either is padded.
LARGE_VOCABULARY, MOST_PADDING = 1000, 256
TOKENIZERS = ("PreTrainedTokenizerBase",)


@dataclass
class Pass:
    """One micro-batch."""

    calls: list[Call] = field(default_factory=list)
    # Its tensors by their role and their name or number. They are floats on the device, until `read` has them whole.
    tensors: dict[tuple[str, Any], torch.Tensor] = field(default_factory=dict)
    prediction: Prediction | None = None
    has_logits: bool = False
    # The logits of the first row, if the user has asked to see a sample.
    logits: list[torch.Tensor] = field(default_factory=list)

    def add(self, role: str, tensor: torch.Tensor, name: str = "") -> None:
        self.tensors[role, name or len(self.tensors)] = tensor.detach().to(torch.float32, copy=True)

    def of_role(self, role: str) -> dict[Any, torch.Tensor]:
        return {name: tensor for (own_role, name), tensor in self.tensors.items() if own_role == role}

    @property
    def inputs(self) -> dict[str, torch.Tensor]:
        return {name: tensor.long() for name, tensor in self.of_role("input").items()}

    @property
    def all_tokens(self) -> list[torch.Tensor]:
        """What each embedding was given. A compiled model hides that, and then any input may be the tokens."""
        embedded = self.of_role("tokens") or dict(reversed(self.of_role("input").items()))
        return [tensor.long() for tensor in embedded.values() if tensor.dim() == 2]

    def read(self, *, trusts_labels: bool) -> None:
        heads = list(self.of_role("head").values())
        self.has_logits = bool(heads)
        self.prediction = predictions.predicted(self.all_tokens, heads, self.inputs)
        # A fused loss makes no logits, or only those of the trained positions, all in one list.
        if self.prediction is None and trusts_labels and all(head.dim() == 2 for head in heads):
            self.prediction = predictions.from_labels(self.inputs)


class PassWatch(Watcher):
    """It puts no hook inside a compiled model, whose graphs must stay as they are.

    Args:
        is_compiled: Asked at the first forward pass.
        keeps_logits: For `--show-sample`.
    """

    def __init__(self, is_compiled: Callable[[], bool], *, keeps_logits: bool = False) -> None:
        self.passes: list[Pass] = []
        # Each module's training flag in the first pass.
        self.modes: dict[Module, bool] = {}
        self.tokenizers: list[Any] = []
        self.is_compiled = False
        self._asks_if_compiled, self._keeps_logits = is_compiled, keeps_logits
        self._running = Pass()
        self._unread: list[Pass] = []
        self._steps = self._depth = 0
        self._in_backward = False
        self._hooks: list[Any] = []
        self._entered: Module | None = None
        # The call that has begun and not yet returned.
        self._open: Call | None = None

    @property
    def kept(self) -> list[Pass]:
        return [one for one in self.passes if one.calls]

    @property
    def trains_padded_positions(self) -> bool:
        """With left padding, the last padded position is often trained to predict the first token."""
        predictions = (one.prediction for one in self.passes if one.prediction)
        return any((prediction.is_trained & ~prediction.rows.real).any() for prediction in predictions)

    @property
    def _is_following(self) -> bool:
        return len(self.passes) < MOST_PASSES and not self._in_backward and torch.is_grad_enabled()

    def engine_started(self, engine: Engine) -> None:
        self._engine = engine
        self.embeddings: list[Module] = [
            module for module in engine.module.modules() if isinstance(module, torch.nn.Embedding)
        ]

    def forward_starts(self, arguments: dict[Any, Any]) -> None:
        if not self.modes:
            self._hook()
        if len(self.passes) < MOST_PASSES and not self._in_backward:
            self._note_inputs(arguments)
            if self._entered is not None:
                self._open = self._keep(self._entered, arguments)

    def _hook(self) -> None:
        engine, model = self._engine, self._engine.module
        self.modes = {module: module.training for module in model.modules()}
        self.is_compiled = self._asks_if_compiled()
        if engine.mesh.degrees:
            return
        entered = next((module for module in engine.entry.modules() if module in self.modes), None)
        # Lightning's wrappers send their call to `training_step`.
        is_redirected = entered is not engine.entry and derives_from(type(model), "LightningModule")
        self._entered = None if is_redirected else entered
        if self._entered is not None and getattr(engine.entry, "_compiled_call_impl", None) is None:
            self._hooks.append(engine.entry.register_forward_hook(self._entry_returns))
        if self.is_compiled:
            return
        self._hooks += [module.register_forward_hook(hook) for module, hook in self.inner_hooks().items()]
        for part in _parts(model) if self._entered is not model else ():
            if part is not self._entered:
                self._hooks.append(part.register_forward_pre_hook(self._part_enters, with_kwargs=True))
                self._hooks.append(part.register_forward_hook(self._part_returns))

    def inner_hooks(self, into: Pass | None = None) -> dict[Module, Callable[[Module, Any, Any], None]]:
        """For the embeddings and the heads. They write `into` a pass, or else into the script's running one."""

        def embedded(module: Module, args: Any, output: Any) -> None:
            if not torch._dynamo.is_compiling() and (into or self._is_following) and embeds_rows(args, output):
                (into or self._running).add("tokens", args[0])

        def projected(module: Module, args: Any, output: Any) -> None:
            if not torch._dynamo.is_compiling() and (into or self._is_following):
                self._follow_logits(into or self._running, output)

        heads = [module for module in self.modes if self._is_vocabulary(getattr(module, "out_features", None))]
        hooks: dict[Module, Callable[[Module, Any, Any], None]] = dict.fromkeys(heads, projected)
        hooks.update(dict.fromkeys(self.embeddings, embedded))
        return {module: hook for module, hook in hooks.items() if takes_hooks(module)}

    def _is_vocabulary(self, size: object) -> bool:
        return isinstance(size, int) and any(
            abs(size - embedding.num_embeddings) <= (MOST_PADDING if size > LARGE_VOCABULARY else 0)
            for embedding in self.embeddings
        )

    def _note_inputs(self, arguments: dict[Any, Any]) -> None:
        """A further call of the same pass, as for DPO's rejected answers, has a prefix before its names."""
        count = len(self._running.of_role("input"))
        prefix = f"after {count}." if count else ""
        for name, tensor in named_tensors(arguments) if self.embeddings else ():
            is_whole = not (tensor.is_floating_point() or tensor.is_complex())
            if (is_whole or name.endswith("attention_mask")) and tensor.dim() <= 2:
                self._running.add("input", tensor, prefix + name)

    def _keep(self, module: Module, arguments: dict[Any, Any]) -> Call | None:
        if self._steps or len(self.passes) >= MOST_KEPT or len(self._running.calls) >= MOST_CALLS:
            return None
        self._running.calls.append(Call.of(module, arguments))
        return self._running.calls[-1]

    def _entry_returns(self, module: Module, args: Any, output: Any) -> None:
        if not torch._dynamo.is_compiling() and self._is_following:
            self._returned(output)

    def _part_enters(self, module: Module, args: Any, kwargs: dict[str, Any]) -> None:
        if not torch._dynamo.is_compiling() and self._is_following:
            self._depth += 1
            if self._depth == 1 and self._open is None:
                arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
                self._note_inputs(arguments)
                self._open = self._keep(module, arguments)

    def _part_returns(self, module: Module, args: Any, output: Any) -> None:
        if not torch._dynamo.is_compiling() and self._is_following:
            self._depth -= 1
            if not self._depth and (self._open is None or self._open.module is module):
                self._returned(output)

    def _returned(self, output: Any) -> None:
        call, self._open = self._open, None
        if call:
            call.used_outputs = set()
        for place, tensor in enumerate(float_outputs(output)):
            if call and tensor.grad_fn is not None:
                tensor.register_hook(functools.partial(_note_use, call, place))
            self._follow_logits(self._running, tensor)

    def _follow_logits(self, into: Pass, logits: Any) -> None:
        def reached(gradient: torch.Tensor | None) -> None:
            if gradient is not None:
                into.add("head", predictions.summed_up(gradient.detach()))

        if not (torch.is_tensor(logits) and logits.grad_fn is not None and logits.dim() in (2, 3) and logits.numel()):
            return
        if self._is_vocabulary(logits.shape[-1]) and not getattr(logits, "_is_followed", False):
            logits._is_followed = True  # a head's output is often the model's too
            logits.register_hook(reached)
            if self._keeps_logits and not self.passes:
                into.logits.append(logits.detach()[0].to("cpu", copy=True))

    def backward_starts(self) -> None:
        self._in_backward = True

    def backward_ends(self) -> None:
        self._in_backward, self._depth, self._open = False, 0, None
        if self._running.tensors or self._running.calls:
            self.passes.append(self._running)
            self._unread.append(self._running)
            self._running = Pass()

    def step_ends(self, step: AuditedStep) -> None:
        self._steps += 1
        to_host(*(one.tensors for one in self._unread))
        while self._unread:
            one = self._unread.pop()
            one.read(trusts_labels=self.shifts_labels and not self.is_compiled)
            if not one.calls:
                one.tensors = {}
        if self._steps == 1 and self.embeddings:
            self.tokenizers = live_objects(lambda kind: derives_from(kind, *TOKENIZERS))
        if len(self.passes) >= MOST_PASSES:
            self.stop()

    @property
    def shifts_labels(self) -> bool:
        """Whether it is one of transformers' causal models."""
        models = [module for module in self.modes if derives_from(type(module), "GenerationMixin")]
        return any(
            module.can_generate() and not module.config.is_encoder_decoder
            for module in models
            if hasattr(module, "can_generate")
        )

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def embeds_rows(args: Any, output: Any) -> bool:
    """An embedding of positions may be called with the tokens, or with their shape, and give one row for all."""
    tokens = args[0] if args else None
    if not (isinstance(tokens, torch.Tensor) and isinstance(output, torch.Tensor)):
        return False
    return tokens.dim() == 2 and not tokens.is_floating_point() and output.shape[:2] == tokens.shape


def _note_use(call: Call, place: int, gradient: torch.Tensor | None) -> None:
    if gradient is not None and call.used_outputs is not None:
        call.used_outputs.add(place)


def _parts(model: Module) -> Iterator[Module]:
    """The children that can be called."""
    for child in model.children():
        if isinstance(child, (torch.nn.ModuleList, torch.nn.ModuleDict)):
            yield from _parts(child)
        elif takes_hooks(child) and next(child.parameters(), None) is not None:
            yield child
