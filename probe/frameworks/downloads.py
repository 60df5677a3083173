"""What Hugging Face's libraries and torch download goes into the user's real cache. Nothing else does."""

from __future__ import annotations

import functools
import os
from typing import Any

from ..base.patching import when_imported, wrap_everywhere, wrap_required
from ..sandbox.asking import as_a_download
from ..sandbox.guards import Guards

# What one of these writes is a download. A release that has another way downloads into the run, and loses only time.
DOWNLOADING = (
    ("huggingface_hub.file_download", "hf_hub_download"),
    ("huggingface_hub.file_download", "_cache_commit_hash_for_specific_revision"),
    ("huggingface_hub._snapshot_download", "snapshot_download"),
    ("datasets.utils.file_utils", "get_from_cache"),
)


def guard(guards: Guards) -> None:
    def uploading(upload: Any, /, *args: Any, **kwargs: Any) -> None:
        guards.stop(f"stopped before hf_xet's {upload.__name__}, as a run only reads from the hub")

    def xet(module: Any) -> None:
        """The tracer lets its threads connect."""
        for owner in (module, getattr(module, "XetSession", None)):
            for name in (name for name in dir(owner) if "upload" in name):
                wrap_required(owner, name, uploading)

    guards.on_import("hf_xet", xet)
    # hf_transfer's connections can't be told from any other native client's. Plain HTTP brings the same files.
    when_imported("huggingface_hub.constants", lambda module: setattr(module, "HF_HUB_ENABLE_HF_TRANSFER", False))
    for module, name in DOWNLOADING:
        when_imported(module, functools.partial(wrap_everywhere, name=name, wrapper=_fetching))
    when_imported("torch.hub", lambda module: wrap_everywhere(module, "download_url_to_file", _fetching_to_a_file))
    # gcsfs would ask about each bucket through gRPC, a native client.
    os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"


def _fetching(fetch: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("local_dir"):  # the script's own folder, wherever that lies
        return fetch(*args, **kwargs)
    with as_a_download():
        return fetch(*args, **kwargs)


def _fetching_to_a_file(fetch: Any, url: str, dst: Any, *args: Any, **kwargs: Any) -> Any:
    if os.path.lexists(dst):
        return fetch(url, dst, *args, **kwargs)
    return _fetching(fetch, url, dst, *args, **kwargs)
