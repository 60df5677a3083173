"""Compares the cases of two features rows. One cause is one finding, however many cases it fails."""

from collections import defaultdict
from collections.abc import Iterator

from zeromatrix.base.text import counted
from zeromatrix.kinds.features import causes_of
from zeromatrix.model.records import Key
from zeromatrix.verdict.facts import Facts, Finding, Level


def findings(key: Key, old: Facts, new: Facts, decides: bool) -> Iterator[Finding]:
    items = new.detail.items if new.detail else ()
    causes, errors = {item.name: item.cause for item in items}, {item.name: item.error for item in items}
    old_causes = causes_of(old.detail.items if old.detail else ())
    old_cause_of = {item.name: cause for cause, cases in old_causes.items() for item in cases}
    groups: dict[tuple[Level, str, str, str], list[str]] = defaultdict(list)
    # Cases that only OLD has were there to get around its faults, and say nothing of NEW.
    for name, now in sorted(new.items.items()):
        was = old.items.get(name)
        if was == now or (was is None and now != "failed"):
            continue
        if now == "failed" or (was == "passed" and decides):
            groups["no-go", now, causes.get(name, ""), "" if causes.get(name) else errors.get(name, "")].append(name)
        elif now == "passed":
            groups["gain" if was != "error" else "change", now, "", old_cause_of.get(name, f"they were {was}")].append(
                name
            )
        else:
            groups["change", now, "", ""].append(name)
    smallest = {cause: cases[0].error for cause, cases in causes_of(items).items()}
    for (level, now, cause, why), names in groups.items():
        went = f"{counted(len(names), 'case')} went to {now}"
        if cause:
            symptom = () if cause in old_causes else ("cause", cause)
            yield Finding(level, key, f"{cause}: {went}: {smallest[cause]}", symptom)
        else:
            symptom = ("item", names[0]) if level == "no-go" else ()
            yield Finding(level, key, f"{went}, such as {min(names, key=len)}{f': {why}' if why else ''}", symptom)
