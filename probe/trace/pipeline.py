"""Joins the traces of a pipeline's stages into the one that the unsplit model would give."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from zeromatrix.protocol.trace import EngineHeader, ModuleCall

from .tables import Table

# The tables with a row for each trained weight.
OF_WEIGHTS = (
    *("groups", "settings", "autograd_grad", "optimizer_grad", "update", "weights"),
    *("gradient_norms", "update_norms", "master_roundings"),
)


class StageTrace(NamedTuple):
    header: EngineHeader
    tables: dict[str, Table]


def joined(stages: Sequence[StageTrace]) -> StageTrace:
    if len(stages) == 1 or any("settings" not in each.tables for each in stages):
        return stages[0]
    headers = [each.header for each in stages]
    tables = [{name: table.as_tensor() for name, table in each.tables.items()} for each in stages]
    settings = groups = 0
    for header, own in zip(headers, tables):  # each stage has numbered its own from 0
        own["settings"] += settings
        own["groups"] += groups
        settings += len(header.settings)
        groups = groups + own["schedule"].shape[2] - 1 if "schedule" in own else int(own["groups"].max()) + 1
    found = {
        name: torch.cat([own[name] for own in tables], dim=1) for name in ("start", *OF_WEIGHTS) if name in tables[0]
    }

    tensors = [tensor for header in headers for tensor in header.tensors]
    trained = [at for at, tensor in enumerate(tensors) if tensor.trained]
    # Several stages have a tied layer, and a stage need not use all of its weights.
    use = dict(zip(trained, found["gradient_norms"].nan_to_num(0).sum(0).tolist()))
    by_use = sorted(range(len(tensors)), key=lambda at: (use.get(at, 0), -at))
    kept = sorted({tensors[at].name: at for at in by_use}.values())
    row_of = {at: row for row, at in enumerate(trained)}
    rows = [row_of[at] for at in kept if at in row_of]
    found = {name: table[:, kept if name == "start" else rows] for name, table in found.items()}

    found["loss"] = tables[0]["loss"]
    if all("schedule" in own for own in tables):
        found["schedule"] = _side_by_side([own["schedule"][0] for own in tables])[None]
    calls = [call for header in headers for call in header.calls]
    layers = numbered_anew(calls)
    if layers:
        found["calls"] = torch.cat([own["calls"] for own in tables if "calls" in own], dim=1)[:, list(layers)]
    header = replace(
        headers[0],
        tensors=[tensors[at] for at in kept],
        eps=max(each.eps for each in headers),
        settings=[entry for each in headers for entry in each.settings],
        module_settings={name: own for each in headers for name, own in each.module_settings.items()},
        schedule_cut=max(each.schedule_cut for each in headers),
        calls=list(layers.values()),
        dropout_calls=dict(sum((Counter(each.dropout_calls) for each in headers), Counter())),
        micro_steps=headers[-1].micro_steps,
        couplings=sorted({name for each in headers for name in each.couplings}),
    )
    return StageTrace(header, {name: Table.of_entries(table) for name, table in found.items()})


def numbered_anew(calls: Sequence[ModuleCall]) -> dict[int, ModuleCall]:
    """The layers' calls by their place in `calls`. Each stage's call of the whole module is left out."""
    counts: Counter[str] = Counter()
    found = {}
    for at, call in enumerate(calls):
        if call.name:
            found[at] = replace(call, call=counts[call.name])
            counts[call.name] += 1
    return found


def _side_by_side(schedules: list[torch.Tensor]) -> torch.Tensor:
    """Each has a step's number, and then its rates. Only the steps that all have are kept."""
    steps = schedules[0][:, 0]
    for each in schedules:
        steps = steps[torch.isin(steps, each[:, 0])]
    return torch.cat([steps[:, None], *(each[torch.isin(each[:, 0], steps), 1:] for each in schedules)], dim=1)
