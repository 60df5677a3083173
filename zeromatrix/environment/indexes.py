"""Where packages come from: the user's pip configuration, and the indexes of matrix.yaml."""

import ast
import functools
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.version import Version

from zeromatrix.base import process
from zeromatrix.base.errors import CouldNotTell
from zeromatrix.base.log import Log
from zeromatrix.base.secrets import VARIABLE, expand_address, remember_address
from zeromatrix.matrix.load import Matrix

PIP = [sys.executable, "-m", "pip"]


def override_variable(index: str) -> str:
    return f"ZEROMATRIX_INDEX_{re.sub('[^A-Z0-9]', '_', index.upper())}"


def address(matrix: Matrix, index: str) -> str:
    """May still hold an unset `${VAR}`: an environment that is already built needs no password."""
    url = expand_address(os.environ.get(override_variable(index)) or matrix.file.indexes[index].url)
    return url if "://" in url or VARIABLE.search(url) else (matrix.root / Path(url).expanduser()).as_uri()


def complete(url: str, owner: str) -> str:
    if unset := VARIABLE.search(url):
        raise CouldNotTell(f"{owner} needs the environment variable {unset[1]}, which is not set")
    return url


@functools.cache
def _pip_settings(variables: frozenset[tuple[str, str]]) -> dict[str, str]:
    done = subprocess.run([*PIP, "config", "list"], env=dict(variables), capture_output=True, text=True)
    if done.returncode:
        raise CouldNotTell(f"pip's configuration can't be read: {process.last_line(done.stdout + done.stderr)}")
    settings = {}
    for section in ("global", "install", ":env:"):
        for key, value in re.findall(rf"^{section}\.([\w-]+)=(['\"].*)$", done.stdout, re.MULTILINE):
            settings[key] = ast.literal_eval(value)
    return settings


def user_options() -> tuple[list[str], dict[str, str]]:
    """uv's arguments and variables for pip's index settings. Addresses go by variable: `ps` shows arguments."""
    pip = _pip_settings(frozenset(os.environ.items()))
    addresses = {key: pip.get(key, "").split() for key in ("index-url", "extra-index-url", "find-links", "proxy")}
    for urls in (*addresses.values(), *(value.split() for name, value in os.environ.items() if name.startswith("UV_"))):
        for url in urls:
            remember_address(url)
    variables = {"UV_INDEX_STRATEGY": "unsafe-best-match"}  # as pip chooses; tied packages are not affected
    if addresses["index-url"] and not {"UV_DEFAULT_INDEX", "UV_INDEX_URL"} & os.environ.keys():
        variables["UV_DEFAULT_INDEX"] = _as_url(addresses["index-url"][0])
    # pip passes over a local folder that is missing; uv would stop at it.
    extra, links = (
        [_as_url(url) for url in addresses[key] if _exists(url)] for key in ("extra-index-url", "find-links")
    )
    if extra:
        variables["UV_INDEX"] = " ".join([*os.environ.get("UV_INDEX", "").split(), *extra])
    if links:
        variables["UV_FIND_LINKS"] = ",".join(links)
    if addresses["proxy"]:
        variables |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), addresses["proxy"][0])
    if pip.get("cert"):
        variables["SSL_CERT_FILE"] = str(Path(pip["cert"]).expanduser().absolute())
    return [f"--allow-insecure-host={host}" for host in pip.get("trusted-host", "").split()], variables


def _as_url(location: str) -> str:
    return location if "://" in location else Path(location).expanduser().absolute().as_uri()


def _exists(location: str) -> bool:
    parts = urlsplit(_as_url(location))
    return parts.scheme != "file" or Path(unquote(parts.path)).exists()


def released_versions(matrix: Matrix, package: str, index: str | None, python: str) -> list[Version]:
    """Oldest first, without pre-releases and yanked ones."""
    variables = {**os.environ, "PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_INPUT": "1"}
    user_options()  # so that its passwords are masked
    if index:
        url = complete(address(matrix, index), f"the index {index}")
        variables |= {"PIP_CONFIG_FILE": os.devnull, "PIP_EXTRA_INDEX_URL": "", "PIP_FIND_LINKS": ""}
        flat = matrix.file.indexes[index].flat
        variables |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": url} if flat else {"PIP_INDEX_URL": url}
    _, output = process.run(
        [*PIP, "index", "versions", "--python-version", python, package], variables, Log(), timeout=600
    )
    listed = re.search(r"^Available versions: (.*)", output, re.MULTILINE)
    if listed is None:
        raise CouldNotTell(f"the versions of {package} can't be listed: {process.last_line(output)}")
    return sorted(map(Version, listed[1].split(", ")))
