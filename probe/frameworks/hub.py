"""huggingface_hub: a run may read from the hub, and do nothing else there."""

from __future__ import annotations

import functools
import inspect
import os
import re
import urllib.parse
from typing import Any

from ..base.patching import when_imported
from ..sandbox.guards import Guards

# The methods of HfApi that are called. Every other one does nothing.
READS = re.compile(
    r"(list|get|fetch|search|inspect)_(?!or_|and_)\w+"
    r"|(model|dataset|space|kernel|repo|paper|bucket)_info|(repo|revision|file)_exists"
    r"|whoami|auth_check|resolve_revision|verify_repo_checksums|read_paper|parse_safetensors_file_metadata"
    r"|hf_hub_download|snapshot_download|download_bucket_files|run_as_future"
)
READING_METHODS = ("GET", "HEAD", "OPTIONS")
# The requests that change nothing, though they are posted.
POSTED_READS = re.compile(r"/paths-info(/|$)|/api/validate-yaml$|/oauth/token$")
HUB_HOSTS = ("huggingface.co", "hf.co")
# The HTTP libraries of huggingface_hub's releases, with the classes whose `send` every request passes.
CLIENTS = {"requests": ["Session"], "httpx": ["Client", "AsyncClient"], "httpx2": ["Client", "AsyncClient"]}


def guard(guards: Guards) -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    guards.on_import("huggingface_hub.hf_api", functools.partial(_allow_only_reads, guards))
    guards.on_import("huggingface_hub.constants", functools.partial(_stop_other_requests, guards))


def _allow_only_reads(guards: Guards, module: Any) -> None:
    def create_repo(original: Any, api: Any, repo_id: str, *args: Any, **kwargs: Any) -> Any:
        return module.RepoUrl(f"{api.endpoint}/{repo_id if '/' in repo_id else f'nobody/{repo_id}'}", api.endpoint)

    def skipped(original: Any, /, *args: Any, **kwargs: Any) -> None:
        guards.skip(f"the hub's {original.__name__}")

    for name, _ in inspect.getmembers(module.HfApi, inspect.isfunction):
        if not (name.startswith("_") or READS.fullmatch(name)):
            guards.wrap(module.HfApi, name, create_repo if name == "create_repo" else skipped)
            if hasattr(module, name):  # the package's own function of that name is bound to one instance
                setattr(module, name, functools.partial(getattr(module.HfApi, name), module.api))


def _stop_other_requests(guards: Guards, constants: Any) -> None:
    """For whatever reaches the hub without HfApi."""
    hosts = {*HUB_HOSTS, urllib.parse.urlsplit(constants.ENDPOINT).netloc.rpartition("@")[2]}

    def sending(send: Any, client: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        address = urllib.parse.urlsplit(str(request.url))
        is_read = request.method in READING_METHODS or POSTED_READS.search(address.path)
        if address.netloc.rpartition("@")[2] in hosts and not is_read:
            guards.stop(f"stopped before it sent {request.method} {address.path} to the hub, where a run only reads")
        return send(client, request, *args, **kwargs)

    def guard_clients(module: Any) -> None:
        with guards.fitting(module.__name__):
            for name in CLIENTS[module.__name__]:
                guards.wrap(getattr(module, name), "send", sending)

    for library in CLIENTS:
        when_imported(library, guard_clients)
