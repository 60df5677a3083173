"""One sample as the model gets it. It is private, so only the terminal shows it."""

import itertools
import json
from collections.abc import Iterator, Sequence

from zeromatrix.base.text import counted
from zeromatrix.model.records import Result
from zeromatrix.pages.terminal import Terminal
from zeromatrix.protocol.measurements import SampleToken

# Of a longer stretch of tokens that are treated alike, only so many at each end get a line.
LINES_AT_EACH_END = 4


def show(terminal: Terminal, result: Result) -> None:
    if not result.sample:
        terminal.say("There is no sample to show: the `targets` check saw no tokens enter the model.\n", "skipped")
        return
    trained = sum(token.is_learned for token in result.sample)
    terminal.say(f"One sample as the model gets it: {counted(len(result.sample), 'token')}, {trained} trained", "bold")
    for (_, role), stretch in itertools.groupby(result.sample, _role):
        tokens = [token.token for token in stretch]
        # Ids, and the words of some tokenizers, come without their spaces.
        gap = "" if any(" " in token.token for token in result.sample) else " "
        terminal.hanging(f"  {role:<12}", _quoted(gap.join(tokens)))
    terminal.say()
    terminal.table(["position", "token", "trained to predict", "weight"], list(_lines(result.sample)))
    terminal.say()


def _role(token: SampleToken) -> tuple[int, str]:
    if token.is_learned:
        return token.sample, "trained"
    return token.sample, "padding" if token.is_padding else "not trained"


def _treatment(token: SampleToken) -> tuple[object, ...]:
    return token.sample, token.is_padding, token.target is None, token.weight


def _quoted(text: str) -> str:
    """Spaces and line breaks are often the fault, so they must show."""
    return json.dumps(text, ensure_ascii=False)


def _lines(sample: Sequence[SampleToken]) -> Iterator[list[str]]:
    for _, stretch in itertools.groupby(enumerate(sample), lambda numbered: _treatment(numbered[1])):
        lines = [_line(position, token) for position, token in stretch]
        if len(lines) > 2 * LINES_AT_EACH_END + 1:
            lines[LINES_AT_EACH_END:-LINES_AT_EACH_END] = [["...", "", "", ""]]
        yield from lines


def _line(position: int, token: SampleToken) -> list[str]:
    name = _quoted(token.token) + (" (padding)" if token.is_padding else "")
    target = "-" if token.target is None else _quoted(token.target)
    return [str(position), name, target, "" if token.weight is None else f"{token.weight:g}"]
