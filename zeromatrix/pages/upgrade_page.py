"""upgrade.html, one file with no script and nothing to load, and the files that are written beside it."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from zeromatrix.base.text import displayed
from zeromatrix.pages import answer as words
from zeromatrix.pages import markdown, templates
from zeromatrix.pages.output import Output
from zeromatrix.store.runs import now
from zeromatrix.verdict.answer import Answer

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 300, 150, 52, 10, 10, 126
# An axis spans at least this share of its values, or rounding would look like a difference.
LEAST_SPAN = 0.1


class Plot(NamedTuple):
    curve: words.Curve
    low: float
    high: float
    last_step: int
    # For OLD and NEW, each point's step, value, x and y.
    lines: dict[str, list[tuple[int, float, float, float]]]


def _plot(curve: words.Curve) -> Plot:
    steps, values = zip(*curve.old, *curve.new, strict=True)
    margin = max(LEAST_SPAN * (max(map(abs, values)) or 1) - (max(values) - min(values)), 0) / 2
    low, high, last = min(values) - margin, max(values) + margin, max(steps)

    def placed(step: int, value: float) -> tuple[int, float, float, float]:
        x = LEFT + (WIDTH - LEFT - RIGHT) * (step - 1) / max(last - 1, 1)
        return step, value, round(x, 1), round(BOTTOM - (BOTTOM - TOP) * (value - low) / (high - low), 1)

    sides = {"old": curve.old, "new": curve.new}
    return Plot(curve, low, high, last, {name: [placed(*point) for point in own] for name, own in sides.items()})


def render(answer: Answer) -> str:
    template = templates.environment().get_template("upgrade.html")
    box = {"width": WIDTH, "height": HEIGHT, "left": LEFT, "right": WIDTH - RIGHT, "top": TOP, "bottom": BOTTOM}
    plots = list(map(_plot, words.curves(answer.verdict)))
    return displayed(
        template.render(answer=answer, words=words, plots=plots, box=box, symbols=words.SYMBOLS, today=now()[:10])
    )


def withdraw(folder: Path) -> None:
    """Removes an earlier answer, which would be taken for that of a command that then doesn't come to its end."""
    output = Output(folder)
    for name in (words.PINS, words.MARKDOWN, words.PAGE):  # the pins first, as they may be known only by the page
        output.remove(name)


def with_pins_named(folder: Path, answer: Answer) -> Answer:
    """`answer`, with the name that its pins get in `folder`."""
    return replace(answer, search=replace(answer.search, pins_file=Output(folder).place(words.PINS).name))


def write(folder: Path, answer: Answer) -> list[Path]:
    """Pins from an earlier answer are removed, as they would be taken for this one's."""
    output, pins = Output(folder), []
    if answer.search.newest_go is None:
        output.remove(words.PINS)
    else:
        pins.append(output.write(words.PINS, answer.search.requirements))
    pages = [output.write(words.PAGE, render(answer)), output.write(words.MARKDOWN, markdown.render_answer(answer))]
    output.warn()
    return [*pages, *pins]
