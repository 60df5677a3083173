"""The files of a real model, in a folder or on the hub. Only the small ones are read, and never a weight."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

CONFIG = "config.json"
WEIGHT_FILES = (
    "*.safetensors",
    "*.bin",
    "*.pt",
    "*.pth",
    "*.ckpt",
    "*.gguf",
    "*.msgpack",
    "*.h5",
    "*.onnx",
    "*.onnx_data",
)
SNAPSHOTS = "huggingface_hub._snapshot_download"
OF_THE_HUB = ("revision", "cache_dir", "token", "local_files_only")


@dataclass(frozen=True)
class Source:
    place: str
    subfolder: str = ""
    # For the hub's client. They may have a token, so they are never written down.
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_a_call(cls, place: Any, options: dict[str, Any]) -> Source:
        for_the_hub = {name: options[name] for name in OF_THE_HUB if options.get(name) is not None}
        return cls(os.fspath(place), options.get("subfolder") or "", for_the_hub)

    @property
    def name(self) -> str:
        """The same in another checkout of the project."""
        place = self.place
        if os.path.isdir(place) and Path(place).absolute().is_relative_to(Path.cwd()):
            place = os.path.relpath(place)
        revision = f"@{self.options['revision']}" if "revision" in self.options else ""
        return "/".join(filter(None, [place + revision, self.subfolder]))

    def file(self, name: str) -> Path | None:
        if os.path.isdir(self.place):
            path = Path(self.place, self.subfolder, name)
            return path if path.is_file() else None
        # Whatever keeps it from the hub, the script's own call then meets too, and names.
        with contextlib.suppress(Exception):
            hub = importlib.import_module("huggingface_hub")
            return Path(hub.hf_hub_download(self.place, name, subfolder=self.subfolder or None, **self.options))
        return None

    @property
    def config_text(self) -> str:
        file = self.file(CONFIG)
        return file.read_text("utf-8") if file else ""

    @property
    def is_part_of_a_pipeline(self) -> bool:
        return bool(self.subfolder) or Path(self.place, "..", "model_index.json").is_file()

    def shards(self, weights_file: str) -> dict[str, str]:
        """The file of each tensor of the real checkpoint. Empty where only its weights would tell."""
        if index := self.file(f"{weights_file}.index.json"):
            return dict(json.loads(index.read_bytes())["weight_map"])
        return dict.fromkeys(self._tensors_in(weights_file), weights_file)

    def _tensors_in(self, name: str) -> list[str]:
        """From the file's header."""
        with contextlib.suppress(Exception):  # it may be a pointer of git-lfs, or the hub may be out of reach
            if not os.path.isdir(self.place):
                options = {key: value for key, value in self.options.items() if key in ("revision", "token")}
                inside = "/".join(filter(None, [self.subfolder, name]))
                hub = importlib.import_module("huggingface_hub")
                return list(hub.parse_safetensors_file_metadata(self.place, inside, **options).tensors)
            with Path(self.place, self.subfolder, name).open("rb") as file:
                (length,) = struct.unpack("<Q", file.read(8))
                return [key for key in json.loads(file.read(min(length, 1 << 27))) if key != "__metadata__"]
        return []
