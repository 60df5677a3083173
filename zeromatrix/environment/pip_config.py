"""pip's settings, from the places that its manual lists. pip has no public way to ask which value wins."""

import configparser
import os
import sys
from pathlib import Path

from platformdirs import user_config_path

from zeromatrix.base.errors import CouldNotTell


def _files() -> list[Path]:
    """The later one wins."""
    chosen = os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return []
    shared = [Path(folder, "pip") for folder in (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)]
    own = [] if chosen and os.path.exists(chosen) else [Path(os.path.expanduser("~/.pip")), user_config_path("pip")]
    files = [folder / "pip.conf" for folder in (*shared, Path("/etc"), *own, Path(sys.prefix))]
    return [*files, Path(chosen)] if chosen else files


def _key(name: str) -> str:
    key = name.lower().replace("_", "-").removeprefix("--")
    return "timeout" if key == "default-timeout" else key


def settings() -> dict[str, str]:
    """The settings as `pip install` sees them."""
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for file in _files():
        parser = configparser.RawConfigParser()
        try:
            parser.read(file)
        except (configparser.Error, UnicodeDecodeError) as error:
            # The parser's message quotes the line, which may hold a password, so only its type is given.
            raise CouldNotTell(f"pip's configuration can't be read: {file}: {type(error).__name__}") from error
        for name in filter(parser.has_section, sections):
            sections[name] |= {_key(key): value for key, value in parser.items(name)}
    variables = {_key(name[4:]): value for name, value in os.environ.items() if name.startswith("PIP_")}
    return {key: value for level in (*sections.values(), variables) for key, value in level.items() if value}
