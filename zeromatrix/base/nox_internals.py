"""All that zeromatrix takes from nox's private parts. pyproject.toml bounds nox to the releases that are tested.

The project's noxfile imports this before zeromatrix's dependencies are installed, so it uses none of them.
"""

import inspect
from importlib import metadata
from typing import NamedTuple


class Invocation(NamedTuple):
    # The working folder, which nox has left by the time that it loads the noxfile.
    folder: str
    names_sessions: bool
    is_worker: bool
    install_only: bool
    no_install: bool


def invocation() -> Invocation | None:
    """How nox was started, or None if nox is not the caller. Only nox's own frames hold its parsed command line."""
    frames, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("nox."):
            frames.append(frame)
    if not frames:
        return None
    try:
        config = next(each.f_locals["global_config"] for each in frames if "global_config" in each.f_locals)
        flags = config.parallel_worker, config.install_only, config.no_install
        return Invocation(config.invoked_from, any((config.sessions, config.keywords, config.tags)), *map(bool, flags))
    except (StopIteration, AttributeError):
        raise SystemExit(
            f"zeromatrix: can't read the command line of nox {metadata.version('nox')}; "
            "install zeromatrix again, which brings a nox that it works with, or use `zeromatrix run`"
        ) from None
