"""The rules on what torch.compile did."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from zeromatrix.base.text import counted, some
from zeromatrix.kinds import kind_of
from zeromatrix.model.records import Break, Key
from zeromatrix.protocol.jobs import NO_BACKEND
from zeromatrix.protocol.measurements import SETTLED_STEPS
from zeromatrix.verdict.facts import Facts, Finding, Level, Place


def findings(key: Key, old: Facts, new: Facts, decides: bool, gate: str) -> Iterator[Finding]:
    """`gate` says whose breaks decide."""
    return (replace(finding, part="compile") for finding in _findings(key, old, new, decides, gate))


def _findings(key: Key, old: Facts, new: Facts, decides: bool, gate: str) -> Iterator[Finding]:
    stopped_by_itself = old.compiled and new.row.backend == NO_BACKEND and kind_of(new.row).compiles_itself
    if new.compiled is False or stopped_by_itself:
        yield _nothing_compiled(key, old, new, "no-go" if decides else "change")
    elif new.compiled and old.compiled is False:
        yield Finding("gain", key, "it now compiles; before, nothing was compiled")
    if old.row.breaks is None or new.row.breaks is None:
        return
    was, now = old.row.model_graphs, new.row.model_graphs
    in_more_pieces = bool(was and now and now > was)
    if in_more_pieces:
        yield Finding("change", key, f"the model is now cut into {now} graphs, where it had {was}")
    anyones: Level = "no-go" if decides and gate == "all" else "change"
    users: Level = "no-go" if decides and gate != "off" else "change"
    for finding in (*_counts(key, old, new, anyones, users), *_places(key, old, new, users)):
        # What isn't compiled has no breaks, and always settles.
        is_hollow = finding.level == "gain" and (new.compiled is False or in_more_pieces)
        yield replace(finding, level="change") if is_hollow else finding


def _nothing_compiled(key: Key, old: Facts, new: Facts, worse: Level) -> Finding:
    text = f"nothing was compiled{f' ({new.row.compile_error})' if new.row.compile_error else ''}"
    if old.compiled:
        return Finding(worse, key, f"{text}; before, it made graphs", ("graphs",))
    # A row of format 1 has no optimizer steps, and may be the very one that was accepted.
    if old.compiled is None and old.row.breaks is not None and new.row.optimizer_steps is not None:
        return Finding("could-not-tell", key, f"{text}, and the baseline doesn't say whether it made graphs before")
    return Finding("change", key, text)


def _counts(key: Key, old: Facts, new: Facts, anyones: Level, users: Level) -> Iterator[Finding]:
    """`anyones` is the level of a loss anywhere, and `users` of one in the user's code."""
    was, now = old.row.breaks or 0, new.row.breaks or 0
    if now > was:
        yield Finding(anyones, key, f"breaks rose from {was} to {now}", ("breaks",))
    elif now < was:
        yield Finding("gain", key, f"breaks fell from {was} to {now}")
    if old.row.settled and new.row.settled is False:
        recompiled = {found.owner for found in (new.detail.breaks if new.detail else ()) if found.kind == "recompile"}
        text = f"no longer settles: Dynamo was still tracing in the last {SETTLED_STEPS} steps"
        yield Finding(users if "user" in recompiled else anyones, key, text, ("settled",))
    elif new.row.settled and old.row.settled is False:
        yield Finding("gain", key, "now settles")


def _places(key: Key, old: Facts, new: Facts, users: Level) -> Iterator[Finding]:
    # One error in a library may skip many frames.
    in_libraries: dict[tuple[str, str, str], list[tuple[Place, Sequence[Break]]]] = defaultdict(list)
    for place in sorted(old.places.keys() | new.places.keys()):
        was, now = old.places.get(place, 0), new.places.get(place, 0)
        if was == now:
            continue
        more, fewer, change = (new, old, "appeared") if now > was else (old, new, "vanished")
        unchanged = {found.source for found in fewer.breaks_at(place)}
        lines = [found for found in more.breaks_at(place) if found.source not in unchanged] or more.breaks_at(place)
        if place.owner != "user":
            for found in lines:
                in_libraries[change, found.library or place.owner, found.reason].append((place, [found]))
            if not lines:  # a baseline keeps no reasons
                in_libraries[change, place.owner, ""] += [(place, [])] * abs(now - was)
            continue
        where = "; ".join(f"{found.file}:{found.line}: {explained(found)}" for found in lines) or place.file
        text = f"{counted(abs(now - was), 'break')} {change} in {place.function} (user): {where}"
        yield Finding(users, key, text, ("place", *place), lines) if now > was else Finding("gain", key, text)
    for (change, library, _), entries in in_libraries.items():
        lines = [found for _, own in entries for found in own]
        functions = some(list(dict.fromkeys(place.function for place, _ in entries)))
        where = f"{lines[0].file}:{lines[0].line}: {explained(lines[0])}" if lines else entries[0][0].file
        text = f"{counted(len(entries), 'break')} {change} in {functions} ({library}): {where}"
        yield Finding("change", key, text, breaks=lines if change == "appeared" else ())


def explained(found: Break) -> str:
    notes = [
        found.dynamo_id,
        found.called_from and f"called from {found.called_from}",
        found.hint and f"hint: {found.hint}",
    ]
    return found.reason + (f" [{'; '.join(filter(None, notes))}]" if any(notes) else "")
