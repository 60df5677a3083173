"""A badge for each row, as SVG and as shields.io endpoint JSON."""

import json

from zeromatrix.model.records import Key, Result
from zeromatrix.pages import summary, templates
from zeromatrix.store.merge import Merged

COLOURS = {
    "passed": "2e7d32",
    "unsettled": "9a6700",
    "xfailed": "9a6700",
    "failed": "c62828",
    "error": "6f42c1",
    "skipped": "6e7781",
}
CHARACTER_WIDTH, PADDING = 6.5, 12


def slug(key: Key) -> str:
    part = key.workload if key.stage is None else f"zero{key.stage}-{key.workload}"
    return f"{key.accelerator}-{key.stack}-{part}"


def _badge(result: Result) -> tuple[str, str, str]:
    row = result.row
    colour = COLOURS["unsettled" if row.status == "passed" and row.settled is False else row.status]
    if row.stage is None:
        return f"DeepSpeed {row.workload}", summary.cell_text(result), colour
    message = (
        f"{row.breaks}{'' if row.settled else ', never settles'}"
        if row.status == "passed"
        else summary.status_word(row)
    )
    return f"ZeRO-{row.stage} graph breaks", message, colour


def render(merged: Merged) -> dict[str, str]:
    template, files = templates.environment().get_template("badge.svg"), {}
    for key, result in merged.results.items():
        if result.row.trial or (key.stage is None and result.row.status == "skipped"):
            continue
        label, message, colour = _badge(result)
        left, right = (round(len(text) * CHARACTER_WIDTH) + PADDING for text in (label, message))
        files[f"badges/{slug(key)}.json"] = json.dumps(
            {"schemaVersion": 1, "label": label, "message": message, "color": colour}
        )
        files[f"badges/{slug(key)}.svg"] = template.render(
            label=label, message=message, colour=colour, left=left, right=right
        )
    return files
