"""Reading files as people save them, and writing files whole or not at all."""

import codecs
import functools
import hashlib
import json
import os
import secrets
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from zeromatrix.base.errors import UsageError


@functools.cache
def probe_folder() -> Path:
    package = Path(__file__).resolve().parents[1]
    return package / "_probe" if (package / "_probe").is_dir() else package.parent / "probe"


def cache_folder() -> Path:
    chosen = os.environ.get("ZEROMATRIX_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else user_cache_path("zeromatrix")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def own_folders(parent: Path, digits: int = 16) -> list[Path]:
    """Those named by a digest or a random id. ZEROMATRIX_CACHE may name a folder with the user's own envs/ in it."""
    return sorted(path for path in parent.glob("[0-9a-f]" * digits) if path.is_dir() and not path.is_symlink())


def read_user_text(path: Path, limit_mb: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read((limit_mb << 20) + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from error
    if len(data) > limit_mb << 20:
        raise UsageError(f"{path}: larger than the limit of {limit_mb} MiB")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from error
    if "\0" in text:
        raise UsageError(f"{path}: not UTF-8 text; save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_whole(path: Path, text: str) -> None:
    """A link stays a link: the file that it leads to is written."""
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".partial-{secrets.token_hex(4)}")
    try:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
        scratch.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        scratch.unlink(missing_ok=True)


def read_json(path: Path) -> dict[str, Any]:
    """A record of our own; one that is missing or unreadable counts as empty."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def shown(path: Path) -> str:
    """A path for the user to read: relative to the working folder if it lies inside."""
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else str(path)
