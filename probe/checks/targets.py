"""Is a next-token model trained on the next token, on no padding, and on the end of its texts?"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from zeromatrix.protocol.checks import Outcome, worst

from ..inspection import sample
from ..inspection.language import look_inside, usual, why_hidden
from ..inspection.passes import PassWatch
from ..inspection.predictions import NEXT, Prediction
from ..inspection.probing import probing
from ..inspection.rows import at_an_edge
from ..tensors import ranks
from ._embeddings import without_embeddings
from ._subject import Training, not_applicable, skipping_if_it_fails, warning

NO_NEXT_TOKEN = "the model is not trained to predict the next token"
WRONG_OFFSETS = {
    0: "each position is trained to predict its own token, so the labels are not shifted. "
    "The loss falls fast, as the model only learns to copy",
    2: "each position is trained to predict the token after the next, so the labels are shifted twice. "
    "Most models of transformers shift them themselves",
}
# Fewer could be an odd sample.
FEWEST_ROWS = 2


def run(training: Training) -> Outcome:
    audit, watch = training.audit, training.audit.watcher(PassWatch)
    if not watch.embeddings:
        return without_embeddings(audit)
    with skipping_if_it_fails():
        look_inside(audit)
    if training.job.shows_sample and training.reporter.rank == 0:
        training.reporter.publish(sample=sample.first_of(watch))
    # All ranks judge the samples of all, so that they agree.
    predictions = [one for of_rank in ranks.gathered(usual(watch.passes), ranks.world()) for one in of_rank]
    if not predictions:
        return Outcome("skipped", detail=why) if (why := why_hidden(audit)) else not_applicable(NO_NEXT_TOKEN)
    ((offset, _),) = Counter(prediction.offset for prediction in predictions).most_common(1)
    predictions = [prediction for prediction in predictions if prediction.offset == offset]
    if offset != NEXT:
        return _of_a_wrong_offset(training, predictions[0])
    objections = [*_masked_padding(predictions), *_unmasked_padding(predictions)]
    if all(prediction.is_whole for prediction in predictions):
        objections += [*_end_of_text(predictions, _end_tokens(watch)), *_rows_without_target(predictions)]
    return worst([*objections, Outcome("passed", 0, 0)])


def _of_a_wrong_offset(training: Training, prediction: Prediction) -> Outcome:
    """An autoencoder is meant to give its input back, and the logits of a prefix may stand elsewhere than guessed."""
    is_certain = prediction.offset == 2 and prediction.first == 0
    if not (is_certain or _reads_only_backwards(training)):
        return not_applicable(NO_NEXT_TOKEN)
    return Outcome("failed", prediction.offset, NEXT, WRONG_OFFSETS[prediction.offset])


def _reads_only_backwards(training: Training) -> bool:
    with skipping_if_it_fails(), probing(training.audit) as prober:
        answers = list(filter(None, map(prober.ask, prober.spread(3))))
    rows = [(reach.reached[reach.question.row], reach.question.position) for reach in answers]
    earlier, later = ranks.over_ranks(
        any(reached[:position].any() for reached, position in rows),
        any(reached[position + 1 :].any() for reached, position in rows),
    )
    return bool(earlier and not later)


def _learns_to_repeat(prediction: Prediction) -> torch.Tensor:
    """Where a position is trained on the next token, and that is its own again. It lacks the last column."""
    tokens = prediction.rows.tokens
    return (prediction.targets[:, :-1] == tokens[:, 1:]) & (tokens[:, :-1] == tokens[:, 1:])


def _masked_padding(predictions: Sequence[Prediction]) -> Iterator[Outcome]:
    """The first padded position doesn't count: some scripts train it as the end of the text."""
    padding = total = 0
    for prediction in predictions:
        is_padding = ~prediction.rows.real
        padding += int((_learns_to_repeat(prediction) & is_padding[:, :-1] & is_padding[:, 1:]).sum())
        total += int(prediction.is_trained.sum())
    if padding >= FEWEST_ROWS:
        detail = (
            f"{padding} of {total} targets are padding that the attention mask leaves out. "
            "The loss then depends on the padding and looks too good; set those labels to -100"
        )
        yield Outcome("failed", padding, 0, detail)


def _unmasked_padding(predictions: Sequence[Prediction]) -> Iterator[Outcome]:
    """Padding is a token that stands only in runs at the rows' edges."""
    unmasked = [prediction for prediction in predictions if prediction.rows.real.all()]
    at_edges = Counter(token for one in unmasked for token in one.rows.tokens[:, [0, -1]].flatten().tolist())
    for token, _ in at_edges.most_common(2):
        marks = [prediction.rows.tokens == token for prediction in unmasked]
        in_runs = sum(int(at_an_edge(marked).sum()) for marked in marks)
        trained = [_learns_to_repeat(one) & at_an_edge(marked)[:, 1:] for one, marked in zip(unmasked, marks)]
        rows = sum(int(positions.any(1).sum()) for positions in trained)
        if rows >= FEWEST_ROWS and in_runs > 0.9 * sum(int(marked.sum()) for marked in marks):
            yield warning(
                f"the token {token} looks like padding, as it only fills up the rows, and it is a target in {rows} of "
                "them. If it is padding, leave it out of the loss"
            )
            return


def _end_tokens(watch: PassWatch) -> set[int]:
    """A tokenizer knows best, as a config may keep its class's default."""
    configs = [vars(module).get(name) for module in watch.modes for name in ("config", "generation_config")]
    stated: list[Any] = [getattr(config, "eos_token_id", None) for config in configs]
    of_configs = {token for value in stated for token in (value if isinstance(value, list) else [value])} - {None}
    if not watch.tokenizers:
        return of_configs
    special = {token for tokenizer in watch.tokenizers for token in tokenizer.all_special_ids}
    return {tokenizer.eos_token_id for tokenizer in watch.tokenizers} - {None} | (of_configs & special)


def _end_of_text(predictions: Sequence[Prediction], end_tokens: set[int]) -> Iterator[Outcome]:
    ends = torch.tensor(sorted(end_tokens), dtype=torch.long, device="cpu")
    if any(torch.isin(prediction.targets, ends).any() for prediction in predictions):
        return
    marks = [torch.isin(prediction.rows.tokens, ends) for prediction in predictions]
    # Padding with that token leaves none in the longest row. If that has one, the texts themselves end so.
    texts_have_one = all((is_end[:, -1] & ~is_end[:, -2]).any() and is_end[:, -1].all() for is_end in marks)
    missed = 0
    for prediction, is_end in zip(predictions, marks):
        rows = prediction.rows
        is_text = ~at_an_edge(is_end) if rows.is_real is None else rows.is_real
        in_its_sample = rows.samples[:, 2:] == rows.samples[:, :-2]
        follows_a_target = prediction.is_trained[:, :-2] & ~is_end[:, 1:-1]
        missed += int((follows_a_target & in_its_sample & (is_end & (is_text | texts_have_one))[:, 2:]).sum())
    if missed >= FEWEST_ROWS:
        detail = (
            f"the end-of-text token follows a trained token {missed} times and is never a target, so the model won't "
            "learn to stop. That happens when it is also the padding token, and the labels are masked by that id"
        )
        yield Outcome("failed", missed, 0, detail)


def _rows_without_target(predictions: Sequence[Prediction]) -> Iterator[Outcome]:
    is_punished = torch.cat([prediction.gradients[prediction.is_trained] > 0 for prediction in predictions])
    if is_punished.float().mean() > 0.1:  # with rewards or preferences, a sample may well have the weight 0
        return
    has_target = torch.cat([one.is_trained.any(1)[one.rows.real.sum(1) > 1] for one in predictions])
    if idle := int((~has_target).sum()):
        yield warning(
            f"{idle} of {len(has_target)} samples have no target, and teach nothing. "
            "That happens when the answer is cut off by the maximum length, or its template is not found"
        )
