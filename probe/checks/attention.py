"""Does an output depend on a token that it must not see?"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from zeromatrix.protocol.checks import Outcome

from ..adaptations.kernels import fallbacks
from ..inspection.language import usual, why_hidden
from ..inspection.passes import PassWatch
from ..inspection.predictions import NEXT
from ..inspection.probing import Prober, probing
from ..inspection.reach import Question, Reach
from ..tensors import ranks
from ._embeddings import without_embeddings
from ._subject import Training, not_applicable, skipping_if_it_fails

QUESTIONS, LINES_DRAWN, COLUMNS_DRAWN = 4, 8, 64
# What is wrong, and what it does. An earlier kind may show as a later one too.
LEAKS = {
    "row": ("another row of its batch", "a sample's loss depends on the samples beside it"),
    "later": ("a later token", "the model can read its answer, so the loss is too good and generation will be poor"),
    "padding": ("masked padding", "a sample gives another output in a batch than alone"),
    "packed": ("an earlier sample of its packed row", "the packed samples attend to each other"),
}
LEGEND = "o the position asked   # it depends on that token   X it does and must not   . it doesn't"


def run(training: Training) -> Outcome:
    watch = training.audit.watcher(PassWatch)
    if not watch.embeddings:
        return without_embeddings(training.audit)
    if why := why_hidden(training.audit):
        return Outcome("skipped", detail=why)
    with skipping_if_it_fails(), probing(training.audit) as prober:
        # After a prefix, a wrong offset may be a wrong guess at where the logits stand.
        is_causal = any(one.offset == NEXT or (one.offset > 0 and not one.first) for one in usual(watch.passes))
        questions = prober.spread(QUESTIONS)
        answers = [prober.ask(question) for question in questions]
        leaks = [(at, kind) for kind in LEAKS for at, one in enumerate(answers) if _leaks(one, kind, is_causal)]
        for rank, of_rank in enumerate(ranks.gathered(leaks, ranks.world())):
            if of_rank:
                at, kind = of_rank[0]
                leak = _explained(prober, questions[at], answers[at], kind, is_causal=is_causal, rank=rank)
                return _unless_a_fallbacks(leak, training) if kind == "packed" else leak
    if not questions and not is_causal:
        return not_applicable("the model predicts no next token, and no input marks padding or packed samples")
    if not any(answers):
        return Outcome("skipped", detail="no gradient leads from an output of the model back to its tokens")
    return Outcome("passed", 0, 0, _what_was_tried(questions, is_causal))


def _unless_a_fallbacks(leak: Outcome, training: Training) -> Outcome:
    """The real kernel is told where each packed sample starts, and the plain layer in its place is not."""
    package = fallbacks.stood_in_for(training.audit.engine.module, training.job.adapting)
    if leak.status != "failed" or not package:
        return leak
    advice = "run it on a GPU, or here without packing"
    return Outcome("error", detail=f"packed samples leak in the layers that stand in for {package} here; {advice}")


def _forbidden(question: Question, kind: str, is_causal: bool) -> torch.Tensor:
    rows, row, position = question.rows, question.row, question.position
    forbidden = torch.zeros_like(rows.real)
    if kind == "row":
        forbidden.fill_(True)[row] = False
    elif kind == "later":
        forbidden[row, position + 1 :] = rows.real[row, position + 1 :] & is_causal
    elif kind == "padding":
        forbidden[row] = ~rows.real[row]
    else:
        forbidden[row] = rows.real[row] & (rows.samples[row] < rows.samples[row, position])
    return forbidden


def _leaks(reach: Reach | None, kind: str, is_causal: bool) -> bool:
    return reach is not None and bool((reach.reached & _forbidden(reach.question, kind, is_causal)).any())


def _what_was_tried(questions: Sequence[Question], is_causal: bool) -> str:
    tried = [kind for kind in LEAKS if any(_forbidden(question, kind, is_causal).any() for question in questions)]
    return f"no output depends on {' or '.join(LEAKS[kind][0] for kind in tried)}" if tried else ""


def _explained(
    prober: Prober, question: Question, reach: Reach | None, kind: str, *, is_causal: bool, rank: int
) -> Outcome:
    """All ranks go along with the one that has seen the leak."""
    layers = ranks.gathered(reach.layers if reach else [], ranks.world())[rank]
    clean, leaking = -1, len(layers) - 1
    while leaking - clean > 1:
        middle = (clean + leaking) // 2
        if ranks.gathered(_leaks(prober.ask(question, layers[middle]), kind, is_causal), ranks.world())[rank]:
            leaking = middle
        else:
            clean = middle
    answers = [prober.ask(further) for further in prober.along(question, LINES_DRAWN)]
    if reach is None or ranks.rank_in(ranks.world()) != rank:
        return Outcome("passed", 0, 0)
    what, effect = LEAKS[kind]
    count = int((reach.reached & _forbidden(question, kind, is_causal)).sum())
    layer = f"the module {layers[leaking].module}" if layers[leaking].module else "the model's own forward method"
    detail = f"the output at position {question.position} depends on {what}, first in {layer}. As a result, {effect}"
    return Outcome("failed", count, 0, detail, picture=_drawn([reach, *filter(None, answers)], is_causal))


def _drawn(answers: Sequence[Reach], is_causal: bool) -> str:
    """A line for each position that was asked about, and a column for each token of its row, or each few."""
    width = answers[0].reached.shape[1]
    tokens_in_a_column = -(-width // COLUMNS_DRAWN)
    lines = {}
    for reach in answers:
        question = reach.question
        wrong = reach.reached & torch.stack([_forbidden(question, kind, is_causal) for kind in LEAKS]).any(0)
        marks = reach.reached[question.row].long()
        marks[question.position] = 2
        marks[wrong[question.row]] = 3
        columns = "".join(".#oX"[int(column.max())] for column in marks.split(tokens_in_a_column))
        other_rows = int(wrong.any(1).sum() - wrong[question.row].any().long())
        beside = f"  and on {other_rows} of the other rows" if other_rows else ""
        lines[question.position] = f"position {question.position:>{len(str(width))}}  {columns}{beside}"
    scale = [f"each column is {tokens_in_a_column} tokens"] if tokens_in_a_column > 1 else []
    return "\n".join([*(lines[position] for position in sorted(lines)), LEGEND, *scale])
