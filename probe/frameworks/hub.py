"""huggingface_hub: a run may read from the hub, and do nothing else there."""

from __future__ import annotations

import functools
import inspect
import os
import re
import sys
import urllib.parse
from typing import Any

from ..base.patching import when_imported, wrap, wrap_required
from ..network.request import HttpRequest
from ..sandbox.guards import Guards

# The methods of HfApi that are called. Every other one does nothing.
READS = re.compile(
    r"(list|get|fetch|search|inspect)_(?!or_|and_)\w+"
    r"|(model|dataset|space|kernel|repo|paper|bucket)_info|(repo|revision|file)_exists"
    r"|whoami|auth_check|resolve_revision|verify_repo_checksums|read_paper|parse_safetensors_file_metadata"
    r"|hf_hub_download|snapshot_download|download_bucket_files|run_as_future"
)
HUB_HOSTS = ("huggingface.co", "hf.co")
HUB_PATHS = re.compile(r"/api/|/info/lfs/")


def guard(guards: Guards) -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # transformers has a service open a pull request for each model that it loads without safetensors.
    when_imported("transformers.safetensors_conversion", lambda module: wrap(module, "spawn_conversion", _nothing))
    guards.on_import("huggingface_hub.hf_api", functools.partial(_allow_only_reads, guards))


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _allow_only_reads(guards: Guards, module: Any) -> None:
    def create_repo(original: Any, api: Any, repo_id: str, *args: Any, **kwargs: Any) -> Any:
        guards.journal.discarded("the hub's create_repo")
        return module.RepoUrl(f"{api.endpoint}/{repo_id if '/' in repo_id else f'nobody/{repo_id}'}", api.endpoint)

    def skipped(original: Any, /, *args: Any, **kwargs: Any) -> None:
        guards.skip(f"the hub's {original.__name__}")

    for name, _ in inspect.getmembers(module.HfApi, inspect.isfunction):
        if not (name.startswith("_") or READS.fullmatch(name)):
            wrap_required(module.HfApi, name, create_repo if name == "create_repo" else skipped)
            if hasattr(module, name):  # the package's own function of that name is bound to one instance
                setattr(module, name, functools.partial(getattr(module.HfApi, name), module.api))


def stop_other_requests(guards: Guards, request: HttpRequest) -> None:
    """For whatever reaches the hub without HfApi. Its clients can't go on without the answers."""
    constants = sys.modules.get("huggingface_hub.constants")
    hosts = {*HUB_HOSTS, *([_host(constants.ENDPOINT)] if constants else [])}
    if _host(request.url) in hosts and HUB_PATHS.search(request.path):
        guards.stop(f"stopped before it sent {request.method} {request.path} to the hub, where a run only reads")


def _host(url: str) -> str:
    return urllib.parse.urlsplit(url).netloc.rpartition("@")[2]
