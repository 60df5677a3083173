"""What a run has uploaded or deleted. Like its files, that is kept in scratch, where all ranks can read it back."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from enum import Enum
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from zeromatrix.protocol.addresses import GOOGLE_OBJECT

AMAZON_HOST = re.compile(r"((?P<bucket>.+)\.)?s3([.-][\w.-]+)?\.amazonaws\.com")
BLOCK_BYTES = 1 << 20


class State(str, Enum):
    STORED = "stored"
    DELETED = "deleted"
    # The service would have made it from something that the run doesn't have, as by a copy.
    UNKNOWN = "unknown"


class Upload(NamedTuple):
    key: str
    state: State
    file: str
    size: int
    md5: str
    time: float
    # Those that the service would give back with it.
    headers: dict[str, str]

    @property
    def etag(self) -> str:
        return f'"{self.md5}"'


def key_of(url: str) -> str:
    """One name for an object, in whichever form its URL has the bucket."""
    parts = urlsplit(url)
    path = unquote(parts.path)
    if google := GOOGLE_OBJECT.fullmatch(path):
        return f"gs/{google['bucket']}/{google['name'] or ''}"
    if amazon := AMAZON_HOST.fullmatch(parts.hostname or ""):
        return f"s3/{amazon['bucket']}{path}" if amazon["bucket"] else f"s3{path}"
    return f"{parts.hostname}:{parts.port or ''}{path}"


def blocks_of(file: str | Path) -> Iterator[bytes]:
    with open(file, "rb") as opened:
        while block := opened.read(BLOCK_BYTES):
            yield block


class Uploads:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def _record(self, key: str) -> Path:
        return self._folder / f"{hashlib.sha256(key.encode(errors='replace')).hexdigest()}.json"

    def _read(self, record: Path) -> Upload:
        upload = Upload(**json.loads(record.read_bytes()))
        return upload._replace(state=State(upload.state), file=str(self._folder / upload.file))

    def get(self, key: str) -> Upload | None:
        record = self._record(key)
        return self._read(record) if record.exists() else None

    def under(self, prefix: str) -> list[Upload]:
        uploads = map(self._read, self._folder.glob("*.json"))
        return sorted(upload for upload in uploads if upload.key.startswith(prefix))

    def put(
        self, key: str, blocks: Iterable[bytes] = (), headers: dict[str, str] | None = None, state: State = State.STORED
    ) -> Upload:
        self._folder.mkdir(exist_ok=True)
        record, staged, md5 = self._record(key), self._folder / uuid.uuid4().hex, hashlib.md5(usedforsecurity=False)
        with staged.open("wb") as content:
            for block in blocks:
                md5.update(block)
                content.write(block)
            size = content.tell()
        staged.replace(record.with_suffix(".data"))
        upload = Upload(key, state, f"{record.stem}.data", size, md5.hexdigest(), time.time(), headers or {})
        staged.write_text(json.dumps(upload._asdict()), encoding="utf-8")
        staged.replace(record)
        return self._read(record)

    def parts_of(self, upload_id: str) -> Uploads:
        """Keeps the parts of one upload until they are joined."""
        self._folder.mkdir(exist_ok=True)
        return Uploads(os.path.join(self._folder, hashlib.sha256(upload_id.encode()).hexdigest()))

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
