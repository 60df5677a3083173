"""Answers as the JSON interface of Google Cloud Storage does."""

from __future__ import annotations

import base64
import contextlib
import importlib
import json
import re
import time
import uuid
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode

from zeromatrix.protocol.addresses import GOOGLE_OBJECT

from .replies import NeedsTheService, Reply, as_json, content_of
from .request import HttpRequest
from .uploads import State, Upload, Uploads, blocks_of, key_of

CHUNK_RANGE = re.compile(r"bytes (?:(?P<start>\d+)-\d+|\*)/(?P<total>\d+|\*)")
MORE_TO_COME = 308


def concerns(request: HttpRequest) -> bool:
    return GOOGLE_OBJECT.fullmatch(request.path) is not None


def is_changed(request: HttpRequest, uploads: Uploads) -> bool:
    return uploads.get(key_of(request.url)) is not None


def read(request: HttpRequest, uploads: Uploads) -> Reply:
    upload = uploads.get(key_of(request.url))
    if upload is None or upload.state is State.UNKNOWN:
        raise NeedsTheService
    if upload.state is State.DELETED:
        return Reply(404, body=json.dumps({"error": {"code": 404, "message": "No such object"}}).encode())
    return content_of(upload, request) if request.query.get("alt") == "media" else _described(upload)


def write(request: HttpRequest, body: Iterator[bytes], uploads: Uploads) -> Reply | None:
    """None for what only the service could do, such as a copy."""
    key, query = key_of(request.url), request.query
    kind = query.get("uploadType")
    if request.method == "DELETE":
        uploads.put(key, state=State.DELETED)
        return Reply(204)
    if "upload_id" in query:
        return _chunk(request, body, uploads)
    if kind == "media":
        return _described(uploads.put(key + query["name"], body))
    if kind == "resumable":
        name = query.get("name") or json.loads(b"".join(body))["name"]
        session = urlencode({"uploadType": kind, "name": name, "upload_id": uuid.uuid4().hex})
        return Reply(headers={"Location": f"{request.url.partition('?')[0]}?{session}"})
    if kind == "multipart":
        description, content = _two_parts(b"".join(body), request.headers["content-type"])
        return _described(uploads.put(key + (query.get("name") or json.loads(description)["name"]), [content]))
    return None


def _two_parts(body: bytes, content_type: str) -> list[bytes]:
    """gcsfs ends its lines with LF, and Google's own client with CRLF."""
    boundary = b"--" + content_type.partition("boundary=")[2].strip('"').encode()
    line_end = b"\r\n" if body.startswith(boundary + b"\r\n") else b"\n"
    parts = (line_end + body).split(line_end + boundary)[1:3]
    return [part.partition(line_end * 2)[2] for part in parts]


def _chunk(request: HttpRequest, body: Iterator[bytes], uploads: Uploads) -> Reply:
    chunks = uploads.parts_of(request.query["upload_id"])
    where = CHUNK_RANGE.fullmatch(request.headers.get("content-range", ""))
    chunks.put(f"{int(where['start'] or 1 << 62) if where else 0:020}", body)
    received = sum(chunk.size for chunk in chunks.under(""))
    if where and (where["total"] == "*" or received < int(where["total"])):
        return Reply(MORE_TO_COME, {"Range": f"bytes=0-{received - 1}"})
    blocks = (block for chunk in chunks.under("") for block in blocks_of(chunk.file))
    whole = uploads.put(key_of(request.url) + request.query["name"], blocks)
    chunks.clear()
    return _described(whole)


def _described(upload: Upload) -> Reply:
    _, bucket, name = upload.key.split("/", 2)
    moment = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(upload.time))
    facts: dict[str, Any] = {"kind": "storage#object", "bucket": bucket, "name": name, "size": str(upload.size)}
    facts |= {"generation": "1", "metageneration": "1", "timeCreated": moment, "updated": moment}
    facts["md5Hash"] = base64.b64encode(bytes.fromhex(upload.md5)).decode()
    with contextlib.suppress(ImportError):  # a client that checks this sum has the library
        checksum = importlib.import_module("google_crc32c").Checksum()
        for block in blocks_of(upload.file):
            checksum.update(block)
        facts["crc32c"] = base64.b64encode(checksum.digest()).decode()
    return as_json(facts)
