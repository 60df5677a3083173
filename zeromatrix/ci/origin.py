"""Where this zeromatrix was installed from. It is on no index, so its name alone would find a stranger's package."""

import contextlib
import json
import os
import re
from importlib import metadata
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import zeromatrix
from zeromatrix.base.errors import CouldNotTell
from zeromatrix.base.git import git, top_level
from zeromatrix.base.secrets import without_credentials


class Origin(NamedTuple):
    requirement: str
    # Whether another machine can install it too.
    portable: bool


def origin(repository: Path) -> Origin:
    record = {}
    with contextlib.suppress(metadata.PackageNotFoundError):
        record = json.loads(metadata.distribution("zeromatrix").read_text("direct_url.json") or "{}")
    url = record.get("url") or Path(zeromatrix.__file__).resolve().parents[1].as_uri()
    public = without_credentials(url) if url.startswith("http") else url
    if "vcs_info" in record:
        return Origin(f"git+{public}@{record['vcs_info']['commit_id']}", not url.startswith("file:"))
    if not url.startswith("file:"):
        return Origin(public, True)
    path, repository = Path(unquote(urlsplit(url).path)).resolve(), repository.resolve()
    if path.is_relative_to(repository) and "site-packages" not in path.parts:
        return Origin("." if path == repository else f"./{os.path.relpath(path, repository)}", True)
    if top_level(path) == path:
        with contextlib.suppress(CouldNotTell):
            remote = re.sub(r"^git@([^:/]+):", r"https://\1/", git(path, "remote", "get-url", "origin"))
            if remote.startswith("http"):
                return Origin(f"git+{without_credentials(remote)}@{git(path, 'rev-parse', 'HEAD')}", True)
    return Origin(str(path), False)
