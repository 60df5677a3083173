"""What a service would have answered, where that doesn't depend on the service."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from email.utils import formatdate
from typing import Any

from .request import HttpRequest
from .uploads import BLOCK_BYTES, Upload

RANGE = re.compile(r"bytes=(\d*)-(\d*)")


class NeedsTheService(Exception):
    """Only the real service could answer, and the run has been kept from changing it."""


@dataclass
class Reply:
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    # In place of `body`, with a Content-Length among the headers.
    blocks: Iterable[bytes] | None = None
    # Whether the real answer may have held something that the script needs.
    is_blank: bool = False


def as_json(value: Any) -> Reply:
    return Reply(headers={"Content-Type": "application/json"}, body=json.dumps(value).encode())


def as_xml(text: str, status: int = 200) -> Reply:
    return Reply(status, {"Content-Type": "application/xml"}, text.encode())


def content_of(upload: Upload, request: HttpRequest) -> Reply:
    start, end, status = 0, upload.size, 200
    headers = {"ETag": upload.etag, "Last-Modified": formatdate(upload.time, usegmt=True), "Accept-Ranges": "bytes"}
    if wanted := RANGE.fullmatch(request.headers.get("range", "")):
        first, last = wanted.groups()
        start = int(first) if first else max(0, upload.size - int(last or 0))
        end = min(upload.size, int(last) + 1) if first and last else upload.size
        if start >= end:
            return Reply(416)
        status, headers["Content-Range"] = 206, f"bytes {start}-{end - 1}/{upload.size}"
    headers["Content-Length"] = str(end - start)
    return Reply(status, {**upload.headers, **headers}, blocks=_slice(upload.file, start, end))


def _slice(file: str, start: int, end: int) -> Iterator[bytes]:
    with open(file, "rb") as opened:
        opened.seek(start)
        while block := opened.read(min(BLOCK_BYTES, end - opened.tell())):
            yield block
