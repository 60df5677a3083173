"""What a side lists after its first word: further requirements files, and requirements that replace its own."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from zeromatrix.base.errors import UsageError
from zeromatrix.matrix import requirement_files, requirements
from zeromatrix.tasks.stack import Stack, version_label


def words_of(side: str) -> list[str]:
    """A path with a space in it is one word."""
    try:
        words = [word for word in shlex.split(side) if word != "-r"]
    except ValueError:
        return [side]
    files = [named.path for word in words[1:] if (named := requirement_files.reference(word))]
    is_one = os.path.exists(requirement_files.named_file(side).path) or not words or not all(map(os.path.isfile, files))
    return [side] if is_one else words


def added(stack: Stack, words: Sequence[str], typed_root: Path, root: Path) -> Stack:
    """Paths are typed from the working folder. A file is then read under `root`, which may be a ref's checkout."""
    if not words:
        return stack
    steps, swaps, labels = [list(step) for step in stack.install_steps] or [[]], [], []
    for word in words:
        if named := requirement_files.reference(word):
            path = os.path.relpath(Path(named.path).absolute(), typed_root)
            steps[-1] += requirement_files.read(named._replace(path=path), root).packages
            labels.append(Path(path).stem)
            continue
        try:
            swaps.append(requirements.parse(word).anchored(Path.cwd()))
        except ValueError as error:
            raise UsageError(str(error)) from None
        labels.append(f"{swaps[-1].package(root)}-{version_label(swaps[-1], word)}")
    longer = replace(
        stack.variant("+".join([stack.name, *labels])), install_steps=tuple(map(tuple, filter(None, steps)))
    )
    return longer.swapped(swaps, root)
