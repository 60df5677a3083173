"""What was edited between OLD and NEW, other than packages."""

from collections.abc import Iterator
from difflib import SequenceMatcher

from zeromatrix.base.secrets import mask
from zeromatrix.experiments.spec import Measured
from zeromatrix.kinds.script import ScriptTask


def arguments(old: Measured, new: Measured) -> Iterator[str]:
    was, now = _options(old), _options(new)
    for edit, start, end, new_start, new_end in SequenceMatcher(a=was, b=now, autojunk=False).get_opcodes():
        before, after = mask(" ".join(was[start:end])), mask(" ".join(now[new_start:new_end]))
        if edit != "equal":
            yield {"replace": f"{before} → {after}", "delete": f"{before} removed", "insert": f"{after} added"}[edit]


def _options(side: Measured) -> list[str]:
    """The words of its command, each option joined with its value."""
    options: list[str] = []
    for word in side.task.words if isinstance(side.task, ScriptTask) else ():
        word = word.replace("{ds_config}", side.task.section.ds_config or "{ds_config}")
        is_value = options and options[-1].startswith("-") and not {" ", "="} & set(options[-1]) and word[:2] != "--"
        if is_value:
            options[-1] += f" {word}"
        else:
            options.append(word)
    return options


def files(old: Measured, new: Measured) -> list[str]:
    """The files of the training whose contents differ between two projects, as between a git ref and its successor."""
    if old.project.root == new.project.root:
        return []
    names = set()
    for side in (old, new):
        root = side.project.root
        paths = side.task.files(side.project.contents())
        names |= {path.relative_to(root).as_posix() for path in paths if path.is_relative_to(root)}
        names |= {read.name for read in side.result.inputs if read.kind == "project file"}
        names |= set(filter(None, [side.task.section.ds_config]))
    was, now = ({name: side.project.contents().of(side.project.root / name) for name in names} for side in (old, new))
    return [name for name in names if was[name] != now[name]]
