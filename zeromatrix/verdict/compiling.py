"""The rules on what torch.compile did."""

from collections.abc import Iterator
from dataclasses import replace

from zeromatrix.base.text import counted
from zeromatrix.kinds import kind_of
from zeromatrix.model.protocol import NO_BACKEND, SETTLED_STEPS
from zeromatrix.model.records import Key
from zeromatrix.verdict.facts import Facts, Finding, Level


def findings(key: Key, old: Facts, new: Facts, worse: Level) -> Iterator[Finding]:
    """`worse` is the level of a loss."""
    stopped_by_itself = old.compiled and new.row.backend == NO_BACKEND and kind_of(new.row).compiles_itself
    if new.compiled is False or stopped_by_itself:
        yield _nothing_compiled(key, old, new, worse)
    elif new.compiled and old.compiled is False:
        yield Finding("gain", key, "it now compiles; before, nothing was compiled")
    if old.row.breaks is not None and new.row.breaks is not None:
        for finding in _breaks(key, old, new, worse):
            # What isn't compiled has no breaks, and always settles.
            yield replace(finding, level="change") if new.compiled is False and finding.level == "gain" else finding


def _nothing_compiled(key: Key, old: Facts, new: Facts, worse: Level) -> Finding:
    text = f"nothing was compiled{f' ({new.row.compile_error})' if new.row.compile_error else ''}"
    if old.compiled:
        return Finding(worse, key, f"{text}; before, it made graphs", ("graphs",))
    # A row of format 1 has no optimizer steps, and may be the very one that was accepted.
    if old.compiled is None and old.row.breaks is not None and new.row.optimizer_steps is not None:
        return Finding("could-not-tell", key, f"{text}, and the baseline doesn't say whether it made graphs before")
    return Finding("change", key, text)


def _breaks(key: Key, old: Facts, new: Facts, worse: Level) -> Iterator[Finding]:
    was, now = old.row.breaks or 0, new.row.breaks or 0
    if now > was:
        yield Finding(worse, key, f"breaks rose from {was} to {now}", ("breaks",))
    elif now < was:
        yield Finding("gain", key, f"breaks fell from {was} to {now}")
    if old.row.settled and new.row.settled is False:
        yield Finding(
            worse, key, f"no longer settles: Dynamo was still tracing in the last {SETTLED_STEPS} steps", ("settled",)
        )
    elif new.row.settled and old.row.settled is False:
        yield Finding("gain", key, "now settles")
    for place in sorted(old.places.keys() | new.places.keys()):
        was, now = old.places.get(place, 0), new.places.get(place, 0)
        if was == now:
            continue
        more, fewer = (new, old) if now > was else (old, new)
        unchanged = {found.source for found in fewer.breaks_at(place)}
        lines = [found for found in more.breaks_at(place) if found.source not in unchanged] or more.breaks_at(place)
        where = "; ".join(f"{found.file}:{found.line}: {found.reason}" for found in lines) or place.file
        change = f"{counted(abs(now - was), 'break')} {'appeared' if now > was else 'vanished'}"
        text = f"{change} in {place.function} ({place.owner}): {where}"
        if place.owner != "user":
            yield Finding("change", key, text)
        elif now > was:
            yield Finding(worse, key, text, ("place", *place), lines)
        else:
            yield Finding("gain", key, text)
