"""docs/releases.md."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.version import Version

from zeromatrix.faults.catalogue import DEEPSPEED, Catalogue, Fault, ReportedEntry, SuiteEntry, spans
from zeromatrix.faults.matching import conditions
from zeromatrix.faults.training import TrainingTraits
from zeromatrix.faults.wording import title

TEMPLATE = Path(__file__).with_name("page.md.in")


def _cell(text: str) -> str:
    """Underscores stand inside words only, where Markdown leaves them alone."""
    return text.replace("|", "\\|").replace("*", "\\*").replace("<", "\\<")


def _takes(fault: Fault) -> str:
    """As `faults` words it where there is no config."""
    unknown, stages = TrainingTraits(), frozenset[int]().union(*fault.stages.values())
    needs = [] if isinstance(fault.entry, SuiteEntry) else [unknown.at_stages(stages)]
    texts = [each.text for each in [*needs, *conditions(fault, unknown, stages)] if each and each.text]
    return _cell("; ".join(texts))


def _seen(entry: SuiteEntry) -> str:
    by_stages: dict[str, list[str]] = {}
    for span, stages in entry.seen.items():
        words = "every stage" if len(stages) == 4 else f"ZeRO-{', '.join(map(str, stages))}"
        by_stages.setdefault(words, []).append(span)
    return "; ".join(f"{', '.join(own)} ({stages})" for stages, own in by_stages.items())


def _suite_tables(faults: Sequence[Fault]) -> Iterator[str]:
    for heading, crash in (("Wrong results, with no error", False), ("Crashes", True)):
        yield from (f"## {heading}", "", "| | what happens | when | releases | cause |", "|---|---|---|---|---|")
        for number, fault in enumerate(faults, 1):
            if isinstance(entry := fault.entry, SuiteEntry) and entry.crash == crash:
                yield f"| {number} | {_cell(entry.effect)} | {_takes(fault)} | {_seen(entry)} | `{entry.cause}` |"
        yield ""


def _by_release(faults: Sequence[Fault], releases: Sequence[Version]) -> Iterator[str]:
    having = {fault: fault.releases for fault in faults}

    def numbers(release: Version) -> list[str]:
        own = [(number, fault) for number, fault in enumerate(faults, 1) if release in having[fault]]
        return [", ".join(str(number) for number, fault in own if fault.entry.crash == each) for each in (False, True)]

    yield from ("## By release of DeepSpeed", "", "The numbers are those of the tables above.", "")
    yield from ("| release | wrong results | crashes |", "|---|---|---|")
    for (wrong, crashes), same in itertools.groupby(reversed(releases), numbers):
        yield f"| {', '.join(spans(releases, list(same)))} | {wrong} | {crashes} |"
    yield ""


def _reported(faults: Sequence[Fault]) -> Iterator[str]:
    yield from ("## Frameworks and parallel layouts", "")
    yield from ("Each of these was tried only on the releases that its row names.", "")
    yield from ("| package | what happens | when | seen in | not in | found by |", "|---|---|---|---|---|---|")
    for fault in sorted(faults, key=lambda fault: fault.package == DEEPSPEED):
        if isinstance(entry := fault.entry, ReportedEntry):
            releases = f"{', '.join(entry.seen)} | {', '.join(entry.not_seen)} | {entry.found_by}"
            yield f"| {title(fault.package)} | {_cell(entry.effect)} | {_takes(fault)} | {releases} |"
    yield ""


def render(known: Catalogue) -> str:
    suite, releases = known.suite, known.covered
    of_suite = [fault for fault in known.faults if isinstance(fault.entry, SuiteEntry)]
    return TEMPLATE.read_text("utf-8").format(
        cases=len(suite.cases),
        count=len(releases),
        oldest=releases[0],
        newest=releases[-1],
        torch=suite.torch,
        searched=" and ".join(f"{release} ({dtypes})" for release, dtypes in suite.searched.items()),
        tables="\n".join([*_suite_tables(of_suite), *_by_release(of_suite, releases), *_reported(known.faults)]),
    )
