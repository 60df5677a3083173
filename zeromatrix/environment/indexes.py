"""Where packages come from: the user's pip configuration, and the indexes of matrix.yaml."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.version import Version

from zeromatrix.base import process
from zeromatrix.base.errors import CouldNotTell
from zeromatrix.base.log import Log
from zeromatrix.base.secrets import VARIABLE, expand_address, remember_address, without_credentials
from zeromatrix.base.text import one_line
from zeromatrix.environment import pip_config
from zeromatrix.matrix.load import Matrix
from zeromatrix.matrix.packages import FIRST_INDEX, NO_OPTIONS, PipOptions
from zeromatrix.matrix.pip_internals import public_index

PIP = [sys.executable, "-m", "pip"]


@dataclass(frozen=True)
class PackageIndex:
    url: str
    flat: bool = False
    name: str = ""

    def __str__(self) -> str:
        return without_credentials(self.url)


def override_variable(index: str) -> str:
    return f"ZEROMATRIX_INDEX_{re.sub('[^A-Z0-9]', '_', index.upper())}"


def address(matrix: Matrix, index: str) -> str:
    """May still hold an unset `${VAR}`: an environment that is already built needs no password."""
    return _expanded(os.environ.get(override_variable(index)) or matrix.index(index).url, matrix.root)


def _expanded(written: str, root: Path) -> str:
    url = expand_address(written)
    return url if "://" in url or VARIABLE.search(url) else (root / Path(url).expanduser()).as_uri()


def on_this_machine(options: PipOptions, root: Path) -> PipOptions:
    return options.with_addresses(lambda written: _expanded(written, root))


def complete(url: str, owner: str) -> str:
    if unset := VARIABLE.search(url):
        raise CouldNotTell(f"{owner} needs the environment variable {unset[1]}, which is not set")
    return url


def _pip_settings(own: PipOptions) -> dict[str, list[str]]:
    """pip's configuration, as a requirements file's `own` lines change it."""
    own = own.with_addresses(lambda url: complete(url, "a requirements file"))
    configured = pip_config.settings()
    keys = ("index-url", "extra-index-url", "find-links", "trusted-host", "proxy")
    settings = {key: configured.get(key, "").split() for key in keys}
    if own.index_url:
        settings |= {"index-url": [own.index_url[-1]], "extra-index-url": []}
    if FIRST_INDEX in own.flags:  # they would hide the default index's releases
        settings["extra-index-url"] = []
    settings["extra-index-url"] += own.extra_index_url
    settings["find-links"] += own.find_links
    settings["trusted-host"] += own.trusted_host
    return settings | {"cert": list(filter(None, [configured.get("cert")]))}


def user_options(own: PipOptions = NO_OPTIONS) -> tuple[list[str], dict[str, str]]:
    """pip's trusted hosts, and its other index settings as uv's variables, which `ps` doesn't show."""
    addresses = _pip_settings(own)
    for urls in (*addresses.values(), *(value.split() for name, value in os.environ.items() if name.startswith("UV_"))):
        for url in urls:
            remember_address(url)
    variables = {"UV_INDEX_STRATEGY": "unsafe-best-match"}  # as pip chooses; tied packages are not affected
    if own.index_url or (addresses["index-url"] and not {"UV_DEFAULT_INDEX", "UV_INDEX_URL"} & os.environ.keys()):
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
    if addresses["cert"]:
        variables["SSL_CERT_FILE"] = str(Path(addresses["cert"][0]).expanduser().absolute())
    return addresses["trusted-host"], variables


def untied(variables: Mapping[str, str]) -> list[PackageIndex]:
    """The indexes in which uv, given these variables, looks for a package that is tied to none."""
    default = variables.get("UV_DEFAULT_INDEX") or variables.get("UV_INDEX_URL") or public_index().url
    found = []
    for entry in (default, *variables.get("UV_INDEX", "").split(), *variables.get("UV_EXTRA_INDEX_URL", "").split()):
        named = re.fullmatch(r"([\w.-]+)=(.+)", entry)
        found.append(PackageIndex(_as_url(named[2]), name=named[1]) if named else PackageIndex(_as_url(entry)))
    return found + [
        PackageIndex(_as_url(link), flat=True) for link in variables.get("UV_FIND_LINKS", "").split(",") if link
    ]


def _as_url(location: str) -> str:
    return location if "://" in location else Path(location).expanduser().absolute().as_uri()


def _exists(location: str) -> bool:
    parts = urlsplit(_as_url(location))
    return parts.scheme != "file" or Path(unquote(parts.path)).exists()


def released_versions(
    matrix: Matrix, package: str, index: str | None, python: str, own: PipOptions = NO_OPTIONS
) -> list[Version]:
    """The package's releases, oldest first, without pre-releases and yanked ones."""
    variables = {**os.environ, "PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_INPUT": "1"}
    user_options()  # so that its passwords are masked
    if own.lines():
        settings = _pip_settings(on_this_machine(own, matrix.root))
        if own.index_url:  # an empty variable would leave the extra indexes of pip's own file in place
            settings["extra-index-url"] += settings["index-url"]
        variables |= {f"PIP_{key.upper().replace('-', '_')}": " ".join(each) for key, each in settings.items() if each}
        variables |= {"PIP_NO_INDEX": "1"} if "--no-index" in own.flags else {}
    if index:
        url = complete(address(matrix, index), f"the index {index}")
        variables |= {"PIP_CONFIG_FILE": os.devnull, "PIP_EXTRA_INDEX_URL": "", "PIP_FIND_LINKS": ""}
        flat = matrix.index(index).flat
        variables |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": url} if flat else {"PIP_INDEX_URL": url}
    _, output = process.run(
        [*PIP, "index", "versions", "--python-version", python, package], variables, Log(), timeout=600
    )
    listed = re.search(r"^Available versions: (.*)", output, re.MULTILINE)
    if listed is None:
        raise CouldNotTell(f"the versions of {package} can't be listed: {one_line(process.last_line(output))}")
    return sorted(map(Version, listed[1].split(", ")))
