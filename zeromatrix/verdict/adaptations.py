"""What the adaptations keep a verdict from covering."""

from collections.abc import Iterable, Iterator

from zeromatrix.kinds.conditions import adaptations_of
from zeromatrix.model.reasons import Reason
from zeromatrix.model.records import Key, Result
from zeromatrix.protocol.adaptations import ADAPTATIONS, SMALL_MODEL, Adapted
from zeromatrix.verdict.facts import Finding, Unchecked


def of_results(results: Iterable[Result]) -> list[tuple[str, Adapted]]:
    """Each with its name, and only once."""
    adapted = {(name, one.detail): one for result in results for name, one in adaptations_of(result).items()}
    return [
        (name, adapted[name, detail]) for name, detail in sorted(adapted, key=lambda key: [*ADAPTATIONS].index(key[0]))
    ]


def unchecked(key: Key, *results: Result) -> Iterator[Unchecked]:
    for name, adapted in of_results(results):
        yield Unchecked(key, ADAPTATIONS[name], adapted.detail)


def hidden_changes(key: Key, old: Result, new: Result) -> Iterator[Finding]:
    """Two runs may be the same only because an adaptation has put their difference out of sight."""
    before, after = adaptations_of(old), adaptations_of(new)
    for name in before.keys() & after.keys():
        was, now = before[name].originals, after[name].originals
        for what in (what for what in was if now.get(what, was[what]) != was[what]):
            text = f"the adaptation `{name}` hides a change of {what}, from {was[what]} to {now[what]}"
            advice = "compare the two on a machine that can run them as they are, with --as-is"
            yield Finding("could-not-tell", key, f"{text}; {advice}", reason=Reason.UNLIKE)


def are_sized_alike(old: Result, new: Result) -> bool:
    """A stored run may have had a small copy where the other had the real model."""
    return (SMALL_MODEL in adaptations_of(old)) == (SMALL_MODEL in adaptations_of(new))
