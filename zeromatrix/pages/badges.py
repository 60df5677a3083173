"""A badge for each row, as SVG and as shields.io endpoint JSON."""

import functools
import json

from zeromatrix.model.records import Key, Result
from zeromatrix.pages import summary, templates
from zeromatrix.protocol import stages
from zeromatrix.store.merge import Merged

COLOURS = {
    "passed": "2e7d32",
    "doubtful": "9a6700",
    "xfailed": "9a6700",
    "failed": "c62828",
    "error": "6f42c1",
    "skipped": "6e7781",
}
CHARACTER_WIDTH, PADDING = 6.5, 12


def slug(key: Key) -> str:
    part = key.workload.replace(":", "-") if key.is_suite else f"{stages.word(key.stage)}-{key.workload}"
    return f"{key.accelerator}-{key.stack}-{part}"


def _badge(result: Result) -> tuple[str, str, str]:
    row = result.row
    colour = COLOURS["doubtful" if summary.is_doubtful(row) else row.status]
    if row.key.is_suite:
        is_torchs = isinstance(row.key.cell.stage, str)
        return row.key.column if is_torchs else f"DeepSpeed {row.key.suite}", summary.cell_text(result), colour
    if row.status != "passed":
        message = summary.status_word(row)
    elif row.breaks is None or row.compiled is False:
        message = summary.detail(result) or "not compiled"
    else:
        message = f"{row.breaks}{', never settles' if row.settled is False else ''}"
    return f"{row.key.column} graph breaks", message, colour


@functools.lru_cache
def _texts(label: str, message: str, colour: str) -> dict[str, str]:
    """A badge's two files, by their suffix."""
    left, right = (round(len(text) * CHARACTER_WIDTH) + PADDING for text in (label, message))
    template = templates.environment().get_template("badge.svg")
    return {
        "json": json.dumps({"schemaVersion": 1, "label": label, "message": message, "color": colour}),
        "svg": template.render(label=label, message=message, colour=colour, left=left, right=right),
    }


def render(merged: Merged) -> dict[str, str]:
    return {
        f"badges/{slug(key)}.{suffix}": text
        for key, result in merged.results.items()
        if not (result.row.trial or (key.is_suite and result.row.status == "skipped"))
        for suffix, text in _texts(*_badge(result)).items()
    }
