"""The words of an upgrade's answer, which the terminal, the Markdown and the page share."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from zeromatrix.base.text import counted, some
from zeromatrix.comparison import series
from zeromatrix.kinds.conditions import CHECKPOINT
from zeromatrix.model.differences import Witness
from zeromatrix.model.records import Key, Step
from zeromatrix.pages import summary
from zeromatrix.protocol.trace import RESUMED
from zeromatrix.verdict import cost
from zeromatrix.verdict.answer import Answer, Culprit
from zeromatrix.verdict.facts import PARTS, Finding, Pair, Part
from zeromatrix.verdict.failures import part_of
from zeromatrix.verdict.rules import Verdict

PAGE, MARKDOWN, PINS = "upgrade.html", "upgrade.md", "upgrade-requirements.txt"
QUESTIONS = {
    "training": "Does it train rightly, and as before?",
    "checkpoints": "Do checkpoints resume and export?",
    "compile": "Does torch.compile do as well as before?",
    "cost": "What do memory and time come to?",
}
SYMBOLS = {"go": "✓", "no-go": "✗", "could-not-tell": "?", "not checked": "–"}
SERIES_TITLES = {
    "loss": "loss",
    "grad_norm": "gradient norm",
    "used_norm": "gradient norm after clipping",
    "update_norm": "update norm",
    "lr": "learning rate",
}


class Section(NamedTuple):
    part: Part
    outcome: str
    findings: list[tuple[str, str]]
    # What was measured, where that is no finding.
    figures: list[str]


class Curve(NamedTuple):
    """One series of one row; each side is a list of steps with their values."""

    row: str
    name: str
    old: list[tuple[int, float]]
    new: list[tuple[int, float]]


def headline(answer: Answer) -> str:
    return f"Verdict: {answer.verdict.outcome} from {answer.old} to {answer.new}"


def reason(verdict: Verdict) -> str:
    if verdict.outcome != "go":
        return said(verdict, verdict.ranked[0])
    counts = [
        counted(count, level)
        for level in ("gain", "change")
        if (count := sum(each.level == level for each in verdict.findings))
    ]
    listed = " and ".join(counts)
    return f"No check fails and no gate is crossed{f'; see below for {listed}' if listed else ''}."


def row_name(verdict: Verdict, key: Key) -> str:
    if len({pair.key.stack_id for pair in verdict.pairs if pair.new}) > 1:
        return str(key)
    return key.column if key.is_suite else f"{key.column} {key.workload}"


def said(verdict: Verdict, finding: Finding) -> str:
    return f"{row_name(verdict, finding.key)}: {finding.text}" if finding.key else finding.text


def sections(verdict: Verdict) -> list[Section]:
    return [
        Section(
            part,
            verdict.of_part(part),
            [(each.level, said(verdict, each)) for each in verdict.ranked if each.part == part],
            [
                f"{row_name(verdict, pair.key)}: {text}"
                for pair in verdict.pairs
                if (text := _figures(verdict, pair, part))
            ],
        )
        for part in PARTS
    ]


def _moved(was: object, now: object) -> str:
    was, now = (
        "-" if each is None else f"{float(f'{each:.3g}'):g}" if isinstance(each, float) else each for each in (was, now)
    )
    return str(now) if was == now else f"{was} -> {now}"


def _figures(verdict: Verdict, pair: Pair, part: Part) -> str:
    if not (pair.old and pair.new):
        return ""
    old, new = pair.old.row, pair.new.row
    passed = [name for name, status in pair.new.checks.items() if status == "passed" and part_of(name) == part]
    texts = [f"NEW passes {', '.join(passed)}"] if passed else []
    if part == "training":
        texts.insert(0, _moved(old.status, new.status))
        comparison = verdict.comparisons.get(pair.key)
        texts += [comparison.evidence] if comparison and comparison.evidence and not comparison.differences else []
        texts += [f"weight error {_moved(old.weight_error, new.weight_error)}"] * (new.weight_error is not None)
    elif part == "checkpoints" and pair.in_upgrade and pair.trained:
        loads = pair.trained[1].conditions_of("handover").get(CHECKPOINT) == "passed"
        texts += ["a new engine loads the whole of OLD's checkpoint"] * loads
        objections = [each for each in verdict.findings if (each.key, each.part) == (pair.key, part)]
        if Witness("new", (RESUMED,)) in pair.witnesses and not objections:
            texts.append("restarted from OLD's own checkpoint, the script trains on as OLD did")
    elif part == "compile" and (old.breaks, new.breaks) != (None, None):
        names = ("breaks", "dynamo_breaks", "graphs", "compile_seconds")
        texts = [f"{name} {_moved(getattr(old, name), getattr(new, name))}" for name in names]
    elif part == "compile" and pair.trained:
        texts = ["neither side compiles"]
    elif part == "cost" and pair.trained:
        if memory := cost.memory(*pair.trained):
            texts = [
                f"tensors take {_moved(*memory.peak)} MiB at their peak, and {_moved(*memory.lasting)} between steps"
            ]
        times = pair.turns or map(cost.settled_seconds, pair.trained)
        how = f", over {counted(len(pair.turns.new), 'run')} in turns" if pair.turns else ", from one run each"
        texts.append(f"a step {' -> '.join(map(cost.spread, times))}{how}")
    elif part == "cost" and new.step_seconds is not None:
        texts = [f"a step {_moved(old.step_seconds, new.step_seconds)} s"]
    return "; ".join(texts)


def not_checked(verdict: Verdict) -> list[str]:
    rows: dict[tuple[str, str], list[str]] = defaultdict(list)
    for each in verdict.unchecked:
        rows[each.what, each.reason] += [row_name(verdict, each.key)] if each.key else []
    lines = [
        f"not checked: {what}{f' in {some(names)}' if 0 < len(names) < len(verdict.pairs) else ''}: {why}"
        for (what, why), names in rows.items()
    ]
    return [*summary.not_checked_lines(verdict.results), *lines]


def curves(verdict: Verdict) -> Iterator[Curve]:
    for pair in verdict.pairs:
        results = [side.detail for side in (pair.old, pair.new) if side and side.detail]
        for name in SERIES_TITLES if len(results) == 2 else ():
            values = [
                [(step.step, value) for step in result.steps if (value := _value(step, name)) is not None]
                for result in results
            ]
            if any(values):
                yield Curve(row_name(verdict, pair.key), name, *values)


def _value(step: Step, name: str) -> float | None:
    return max(series.rates(step), default=None) if name == "lr" else getattr(step, name)


def culprit_lines(answer: Answer) -> list[str]:
    search = answer.search
    several = len({each.symptom for each in search.culprits}) > 1
    lines = [_culprit(each) + (f" Its symptom: {each.symptom}" if several else "") for each in search.culprits]
    lines += search.notes
    if search.newest_go is not None:
        newest = {change.name: change.new.partition(" ")[0] for change in answer.packages}
        back = [f"{name}=={version}" for name, version in search.newest_go.items() if version != newest.get(name)]
        back += [f"no {name}" for name, version in newest.items() if version and name not in search.newest_go]
        but = f" with {', '.join(back)}" if back else ""
        file = answer.search.pins_file or PINS
        lines.append(f"The newest pins that are go are NEW's{but}. They ran with every check, and are in {file}.")
    return lines


def _culprit(culprit: Culprit) -> str:
    name = culprit.package
    if not culprit.last_good or not culprit.first_bad:
        change = "Adding" if culprit.first_bad else "Removing"
        text = f"{change} {name} {culprit.first_bad or culprit.last_good} is the culprit"
    else:
        text = f"{name} {culprit.first_bad} is the first bad release, and {culprit.last_good} the last good one"
    if others := " and ".join(culprit.together_with):
        text += f", together with NEW's {others}" if culprit.proven else f", but {others} could not be tried without it"
    if culprit.suspects:
        text += f". The fault may already be in {', '.join(culprit.suspects)}, which could not be judged"
    return f"{text}."
