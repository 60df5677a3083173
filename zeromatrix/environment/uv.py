"""Runs uv, and tells a stack that can't be installed from an index or disk that is at fault."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from uv import find_uv_bin

from zeromatrix.base import process
from zeromatrix.base.errors import CouldNotTell, StackFault
from zeromatrix.base.files import cache_folder
from zeromatrix.base.log import Log
from zeromatrix.environment import indexes

# Of the user's UV_ variables only those about reaching an index count; a constraint must not move a pin.
USER_SETTINGS = re.compile(
    r"UV_(DEFAULT_INDEX|INDEX.*|EXTRA_INDEX_URL|FIND_LINKS|CACHE_DIR|HTTP_.*|NATIVE_TLS|SYSTEM_CERTS|INSECURE_HOST"
    r"|KEYRING_PROVIDER|OFFLINE|LINK_MODE|CONCURRENT_.*)"
)
NOT_THE_STACK = re.compile(
    r"No space left|quota exceeded|Failed to fetch|response body|Request failed|error sending request"
    r"|could not be queried"
    r"|lack of valid authentication|\b40[13] (Unauthorized|Forbidden)|HTTP status|network (was|is) disabled"
    r"|connection (reset|closed|refused)|timed out|Git operation failed|Failed to extract"
    r"|command '[^']*(cc|\+\+)' failed: No such file|Permission denied",
    re.IGNORECASE,
)
NOT_LISTED = re.compile(r"not found in the package registry|there (is|are) no versions? of|only .* available")
THE_STACK = re.compile(
    r"No solution found|Failed to build|build backend returned an error|conflicting (URLs|indexes)"
    r"|is incompatible with|not compatible with|does not appear to be a Python project"
)


def drop_built_sources() -> None:
    """uv keeps each unpacked sdist after building it, twice the size of DeepSpeed itself, and can do without."""
    # Only where the wheel fits every Python, so that no other build can be using the sources.
    for index in ("pypi", "index/*"):
        for wheel in list((cache_folder() / "uv").glob(f"sdists-*/{index}/*/*/*/*-py3-none-any.whl")):
            shutil.rmtree(wheel.with_name("src"), ignore_errors=True)


def run(arguments: Sequence[str | Path], base: Mapping[str, str], log: Log, folder: Path) -> None:
    options, pip_variables = indexes.user_options()
    variables = {
        "UV_CACHE_DIR": str(cache_folder() / "uv"),  # on the environments' disk, so that they share files
        "UV_LINK_MODE": "hardlink",
        **{
            name: value
            for name, value in base.items()
            if not name.startswith(("DS_", "PYTHON", "UV_")) or USER_SETTINGS.fullmatch(name)
        },
        **pip_variables,
        "DS_BUILD_OPS": "0",
        "UV_PYTHON_DOWNLOADS": "never",
        "GIT_OPTIONAL_LOCKS": "0",
        "GIT_TERMINAL_PROMPT": "0",
        "UV_NO_WRAP": "1",
    }
    variables.setdefault("UV_HTTP_TIMEOUT", os.environ.get("PIP_DEFAULT_TIMEOUT", "120").partition(".")[0])
    config = folder / "uv.toml"
    config.touch()
    command = [find_uv_bin(), "--config-file", config, "--color", "never", "--no-progress", *options, *arguments]
    code, output = process.run(command, variables, log, folder=folder)
    if code == 0:
        return
    if NOT_LISTED.search(output):
        # In best-match mode uv takes an index that refuses us for one that lacks the package; this mode tells.
        _, again = process.run(
            [*command, "--dry-run"], {**variables, "UV_INDEX_STRATEGY": "first-index"}, log, folder=folder
        )
        if refusal := re.search(r"hint: (An index .*\b40[13]\b.*)", again):
            raise CouldNotTell(refusal[1])
    start = re.search(r"^\s*(error:|×)", output, re.MULTILINE)
    report = output[start.start() :] if start else output
    cause = " ".join(re.sub(r"[×╰├│─▶]|^\s*(error|cause|Caused by):", " ", report, flags=re.MULTILINE).split())
    if "build backend" in cause:  # its cause ends a long traceback
        raised = re.findall(r"^\s*(\w*(?:Error|Exception)\b.*|error: .*)$", report, re.MULTILINE)
        cause = f"{cause.partition('The build backend')[0].strip()}: {raised[-1] if raised else 'see the log'}"
    if THE_STACK.search(report) and not NOT_THE_STACK.search(report):
        raise StackFault(cause)
    raise CouldNotTell(cause or f"uv ended with code {code}")
