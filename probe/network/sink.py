"""A server inside the run, which gets the requests that must not leave it.

Each client still sends its request and reads the answer in its own way, so its streams, checksums and callbacks work.
"""

from __future__ import annotations

import contextlib
import io
import threading
import uuid
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Callable

from .replies import Reply
from .request import LONGEST_LOGIN, HttpRequest
from .unanswered import BLANK_HEADER
from .uploads import BLOCK_BYTES

Answering = Callable[[HttpRequest, Iterator[bytes]], Reply]


class Sink(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, answer: Answering) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        # It carries the request's real URL. Nobody else on this machine knows its name, so nobody else gets an answer.
        self.url_header = f"x-zeromatrix-{uuid.uuid4().hex}"
        self.url = f"http://127.0.0.1:{self.socket.getsockname()[1]}"
        threading.Thread(target=self.serve_forever, name="zeromatrix-sink", daemon=True).start()

    def server_bind(self) -> None:
        self.socket.bind(self.server_address)  # its base class would look up the host's name


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Sink

    def __getattr__(self, name: str) -> Any:
        if name.startswith("do_"):
            return self._serve
        raise AttributeError(name)

    def log_message(self, format: str, *args: Any) -> None:
        """The script's output is not ours to add to."""

    def _serve(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        url = headers.pop(self.server.url_header, None)
        if url is None:
            self.send_error(403)
            return
        body = self._body(headers)
        is_short = 0 < int(headers.get("content-length", 0)) <= LONGEST_LOGIN
        start = b"".join(body) if is_short else b""
        request = HttpRequest(self.command, url, headers, start)
        reply = self.server.answer(request, iter([start]) if is_short else body)
        for _ in body:  # a client may not listen before it has sent all
            pass
        with contextlib.suppress(ConnectionError):
            self._send(request, reply)

    def _body(self, headers: dict[str, str]) -> Iterator[bytes]:
        if "chunked" in headers.get("transfer-encoding", "").lower():
            blocks = _chunks(self.rfile)
        else:
            blocks = _exactly(self.rfile, int(headers.get("content-length", 0)))
        if "aws-chunked" in headers.get("content-encoding", ""):
            yield from _chunks(io.BufferedReader(_Joined(blocks)))
            for _ in blocks:
                pass
        else:
            yield from blocks

    def _send(self, request: HttpRequest, reply: Reply) -> None:
        # The client would otherwise send its next request here too.
        headers = {"Content-Length": str(len(reply.body)), **reply.headers, "Connection": "close"}
        if reply.is_blank:
            headers[BLANK_HEADER] = str(request)
        self.send_response(reply.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if request.method != "HEAD":
            self.wfile.writelines([reply.body] if reply.blocks is None else reply.blocks)


def _exactly(stream: io.BufferedIOBase, size: int) -> Iterator[bytes]:
    while size:
        block = stream.read(min(size, BLOCK_BYTES))
        if not block:
            raise ConnectionError("the client has stopped sending")
        size -= len(block)
        yield block


def _chunks(stream: io.BufferedIOBase) -> Iterator[bytes]:
    while size := int(stream.readline().partition(b";")[0].strip() or b"0", 16):
        yield from _exactly(stream, size)
        stream.readline()
    while stream.readline().strip():  # the trailers
        pass


class _Joined(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._current = blocks, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._current.readinto(buffer):
            return count
        self._current = io.BytesIO(next(self._blocks, b""))
        return self._current.readinto(buffer)
