"""The means to guard a library's functions. A guard that doesn't fit the library's release ends the run."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import os
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, Callable, NoReturn

from zeromatrix.protocol.sandbox import Sandbox
from zeromatrix.protocol.stages import Stage

from ..base.patching import when_imported, wrap
from ..base.reporter import Reporter
from ..base.stops import NotMeasured, StackFailed, describe
from .journal import Journal
from .places import SandboxPlaces


class Guards:
    def __init__(self, sandbox: Sandbox, places: SandboxPlaces, reporter: Reporter) -> None:
        self.sandbox, self.places, self._reporter = sandbox, places, reporter
        self.job_folder = reporter.folder
        self.journal = Journal(reporter.folder)
        self._scratch = Path(sandbox.redirected)
        # Whether an engine has started.
        self.training = False
        # Each says how a guard may have caused an exception of the workload, or gives nothing.
        self.excuses: list[Callable[[BaseException], str]] = [self._for_a_skipped_call]
        self._skipped = ""

    def note(self, topic: str, remark: str) -> None:
        self._reporter.note(topic, remark)

    def stop(self, message: str, other_stage: Stage | None = None) -> NoReturn:
        """Not by an exception, which the workload might catch."""
        if other_stage is not None:
            self._reporter.publish(other_stage=other_stage)
        self._reporter.abort(message)

    @contextlib.contextmanager
    def fitting(self, what: str) -> Iterator[None]:
        """Stands around code that relies on a library's names."""
        try:
            yield
        except Exception as error:
            self.stop(
                f"this release is not supported yet: zeromatrix can't guard {what}, so it stopped the run "
                f"({describe(error)})"
            )

    def on_import(self, name: str, guard: Callable[[Any], None], required: bool = True) -> None:
        """If `required`, a release of the package that lacks the module ends the run."""
        package, *inner = name.split(".")

        def is_still_there(module: Any) -> None:
            with self.fitting(name):
                folders = list(module.__path__)
                for part in inner:
                    if PathFinder.find_spec(part, folders) is None:
                        raise ModuleNotFoundError(f"there is no {name}")
                    folders = [os.path.join(folder, part) for folder in folders]

        def guarding(module: Any) -> None:
            with self.fitting(name):
                guard(module)

        if inner and required:
            when_imported(package, is_still_there)
        when_imported(name, guarding)

    def change(self, owner: Any, name: str, **changes: Callable[[Any], Any]) -> None:
        """Each of `changes` gives an argument's new value from the one passed, or from None."""
        parameters = inspect.signature(getattr(owner, name)).parameters
        if missing := [argument for argument in changes if argument not in parameters]:
            raise TypeError(f"{name} has no argument {missing[0]}")
        positional = [each.name for each in parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD]

        def changed(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            values = list(args)
            with self.fitting(f"{owner.__name__}.{name}"):
                for argument, change in changes.items():
                    if argument in positional[: len(values)]:
                        values[positional.index(argument)] = change(values[positional.index(argument)])
                    else:
                        kwargs[argument] = change(kwargs.get(argument))
            return original(*values, **kwargs)

        wrap(owner, name, changed)

    def skip(self, name: str) -> None:
        """Notes that the workload's call of that function did nothing, and gave None."""
        self._skipped = name
        self.journal.discarded(name)

    def _for_a_skipped_call(self, error: BaseException) -> str:
        if self._skipped and "NoneType" in str(error):
            return f"it may need an answer of {self._skipped}, which a run skips"
        return ""

    @contextlib.contextmanager
    def taking_the_blame(self) -> Iterator[None]:
        try:
            yield
        except StackFailed as fault:
            for excuse in self.excuses:
                if why := excuse(fault.__cause__ or fault):
                    raise NotMeasured(f"{why}. It said: {fault}") from fault
            raise

    def in_scratch(self, name: str) -> str:
        return str(self._scratch / name)

    def redirected(self, path: Any) -> str:
        """A place in scratch that stands for `path`, and is the same on every rank. An open place stands for itself."""
        absolute = Path(os.path.abspath(path or "unnamed"))
        if self.places.is_open(os.path.realpath(absolute)):
            return str(absolute)
        key = hashlib.sha256(os.fsencode(absolute)).hexdigest()[:12]
        return str(self._scratch / key / absolute.name)

    def emptied(self, folder: Any) -> Any:
        """`folder` if it has nothing of the user's to resume from, so that the script finds its output by that name."""
        other = self.redirected(folder)
        if not folder or other == os.path.abspath(folder):
            return other
        # The first rank to ask decides, as it may fill the folder before the next one looks.
        choice = Path(other).parent.with_suffix(".choice")
        with contextlib.suppress(FileExistsError):
            choice.symlink_to("other" if os.path.isdir(folder) and os.listdir(folder) else "own")
        return folder if os.readlink(choice) == "own" else other
