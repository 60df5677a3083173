"""Runs uv, and tells a stack that can't be installed from an index or disk that is at fault."""

import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from zeromatrix.base.errors import CouldNotTell, StackFault
from zeromatrix.base.files import cache_folder
from zeromatrix.base.log import Log
from zeromatrix.base.secrets import without_credentials
from zeromatrix.environment import indexes, stalls
from zeromatrix.matrix.packages import NO_OPTIONS, PipOptions
from zeromatrix.matrix.pip_internals import public_index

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
    r"|command '[^']*(cc|\+\+)' failed: No such file|Permission denied|Hash mismatch|network timeout"
    r"|invalid package format",  # as when a login page comes in place of a wheel
    re.IGNORECASE,
)
# The public index's files never change. Where a proxy drops the header that says so, uv builds DeepSpeed every time.
NEVER_CHANGING = {"files": "max-age=31536000, immutable"}
STALLED = re.compile(r"timed out|network timeout|Operation too slow", re.IGNORECASE)
BROKEN_OFF = re.compile(r"Failed to (fetch|download)")
NO_ADDRESS = re.compile(r"(?:Failed to download (?:and build )?|The structure of )`([\w.-]+)(?:==|`)")
# The packages of which the indexes offered nothing, or nothing that fits.
LACKING = re.compile(
    r"([\w.-]+)\S* (?:was not found in the (?:package registry|provided)|has no (?:usable )?wheels)"
    r"|(?:no versions?|all versions|only the following versions) of ([\w.-]+)|only ([\w.-]+)\S* (?:is|are) available"
)
THE_STACK = re.compile(
    r"No solution found|Failed to build|build backend returned an error|conflicting (URLs|indexes)"
    r"|is incompatible with|not compatible with|does not appear to be a Python project"
)


@dataclass(frozen=True)
class Sources:
    """What an install asks for, and where it looks beside the user's own indexes."""

    packages: Sequence[str] = ()
    tied: Mapping[str, indexes.PackageIndex] = field(default_factory=dict)
    urls: Sequence[str] = ()
    options: PipOptions = NO_OPTIONS
    # For uv.toml.
    settings: Mapping[str, Any] = field(default_factory=dict)


def drop_built_sources() -> None:
    """uv keeps each unpacked sdist after building it, twice the size of DeepSpeed itself, and can do without."""
    # Only where the wheel fits every Python, so that no other build can be using the sources.
    for index in ("pypi", "index/*"):
        for wheel in list((cache_folder() / "uv").glob(f"sdists-*/{index}/*/*/*/*-py3-none-any.whl")):
            shutil.rmtree(wheel.with_name("src"), ignore_errors=True)


def run(
    arguments: Sequence[str | Path], base: Mapping[str, str], log: Log, folder: Path, sources: Sources | None = None
) -> None:
    """Runs uv, and raises the right error if it fails. An install names its `sources`."""
    call = _Call(arguments, base, log, folder, sources or Sources())
    code, output = call.attempt()
    if code and BROKEN_OFF.search(output) and not STALLED.search(output) and "UV_HTTP_RETRIES" not in base:
        code, output = call.attempt(UV_HTTP_RETRIES="3")
    if code and sources and _lacking(output) and "--refresh" not in arguments and _is_the_stack(output):
        # uv's cache may hold what an index answered while it was out of order.
        code, output = call.attempt("--refresh")
    if code == 0:
        return
    if sources and _lacking(output) and "network was disabled" not in output:
        call.require_working_indexes(_lacking(output))
    cause = _cause(_report(output))
    if _is_the_stack(output):
        raise StackFault(cause)
    if unplaced := NO_ADDRESS.search(cause):
        cause = f"from {' or '.join(map(str, call.indexes_of(unplaced[1])))}: {cause}"
    raise CouldNotTell(cause or f"uv ended with code {code}")


def attempt(arguments: Sequence[str | Path], base: Mapping[str, str], folder: Path, sources: Sources) -> None:
    """For a question whose answer may well be no: nothing is tried again, and no cause is looked for."""
    code, output = _Call(arguments, base, Log(), folder, sources).attempt()
    if code:
        raise StackFault(_cause(_report(output)))


class _Call:
    def __init__(
        self, arguments: Sequence[str | Path], base: Mapping[str, str], log: Log, folder: Path, sources: Sources
    ) -> None:
        self._log, self._folder, self._sources = log, folder, sources
        self._insecure_hosts, pip_variables = indexes.user_options(sources.options)
        self._variables = _variables(base, pip_variables)
        config = folder / "uv.toml"
        listed = list(sources.settings.get("index", []))
        if sources.packages and not {"UV_DEFAULT_INDEX", "UV_INDEX_URL"} & self._variables.keys():
            listed.append({"url": public_index().url, "default": True, "cache-control": NEVER_CHANGING})
        config.write_text(tomli_w.dumps({**sources.settings, "index": listed}), encoding="utf-8")
        self._command: list[str | Path] = [find_uv_bin(), "--config-file", config, "--color", "never", "--no-progress"]
        self._command += [*(f"--allow-insecure-host={host}" for host in self._insecure_hosts), *arguments]
        self._command += ["--prerelease=allow" if flag == "--pre" else flag for flag in sources.options.flags]

    def attempt(self, *options: str, **variables: str) -> tuple[int, str]:
        return stalls.run([*self._command, *options], self._variables | variables, self._log, self._named, self._folder)

    def _named(self) -> str:
        every = [*self._sources.urls, *self._sources.tied.values(), *indexes.untied(self._variables)]
        return " or ".join(dict.fromkeys(without_credentials(str(each)) for each in every))

    def indexes_of(self, package: str) -> list[indexes.PackageIndex]:
        tied = self._sources.tied.get(canonicalize_name(package))
        return [tied] if tied else indexes.untied(self._variables)

    def require_working_indexes(self, lacking: Sequence[str]) -> None:
        from zeromatrix.environment.index_health import Client  # slow to import, and seldom needed

        # In best-match mode uv takes an index that refuses us for one that lacks the package; this mode tells.
        dry_run = ["--dry-run"] if "install" in self._command else []
        _, output = self.attempt(*dry_run, UV_INDEX_STRATEGY="first-index")
        if refusal := re.search(r"hint: (An index .*\b40[13]\b.*)", output):
            raise CouldNotTell(refusal[1])
        client = Client(self._variables, [*self._insecure_hosts, *self._variables.get("UV_INSECURE_HOST", "").split()])
        for index in dict.fromkeys(index for package in lacking for index in self.indexes_of(package)):
            client.require_working(index, [*lacking, *self._sources.packages])


def _variables(base: Mapping[str, str], pip_variables: Mapping[str, str]) -> dict[str, str]:
    return {
        "UV_CACHE_DIR": str(cache_folder() / "uv"),  # on the environments' disk, so that they share files
        "UV_LINK_MODE": "hardlink",
        "UV_HTTP_RETRIES": "0",  # at first: uv would wait out a stall once more with each
        **{
            name: value
            for name, value in base.items()
            if not name.startswith(("DS_", "PYTHON", "UV_")) or USER_SETTINGS.fullmatch(name)
        },
        **pip_variables,
        "DS_BUILD_OPS": "0",
        "PYTHONDONTWRITEBYTECODE": "1",  # a build would write into the standard library of the user's environment
        "UV_PYTHON_DOWNLOADS": "never",
        "GIT_OPTIONAL_LOCKS": "0",
        "GIT_TERMINAL_PROMPT": "0",
        "UV_NO_WRAP": "1",
    }


def _lacking(output: str) -> list[str]:
    names = ("".join(groups).rstrip(".") for groups in LACKING.findall(_report(output)))
    return list(dict.fromkeys(map(canonicalize_name, names))) if "No solution found" in output else []


def _report(output: str) -> str:
    start = re.search(r"^\s*(error:|×)", output, re.MULTILINE)
    return output[start.start() :] if start else output


def _is_the_stack(output: str) -> bool:
    return bool(THE_STACK.search(_report(output)) and not NOT_THE_STACK.search(_report(output)))


def _cause(report: str) -> str:
    cause = " ".join(re.sub(r"[×╰├│─▶]|^\s*(error|cause|Caused by):", " ", report, flags=re.MULTILINE).split())
    if "build backend" in cause:  # its cause ends a long traceback
        raised = re.findall(r"^\s*(\w*(?:Error|Exception)\b.*|error: .*)$", report, re.MULTILINE)
        what = cause.partition("The build backend")[0].strip() or "Failed to build a source that names no package"
        cause = f"{what}: {raised[-1] if raised else 'see the log'}"
    return cause
