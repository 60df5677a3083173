"""Decides for each HTTP request of this process whether it goes out."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING, Callable, NoReturn
from urllib.parse import urlsplit

from zeromatrix.protocol.addresses import HTTP_PORTS, Address
from zeromatrix.protocol.sandbox import WRITES_ADVICE

from ..base.stops import as_stop
from ..sandbox.endpoints import TCP, Endpoint, resolved
from ..sandbox.guards import Guards
from ..sandbox.own_sockets import OwnSockets
from ..sandbox.refusal import Refused
from .request import HttpRequest

if TYPE_CHECKING:
    from .replies import Reply
    from .sink import Sink

# An exception that comes through one of these may be about an answer that was made up.
CLIENT_LIBRARIES = {
    *("http", "urllib", "urllib3", "requests", "httpx", "httpx2", "aiohttp", "botocore", "boto3", "s3transfer"),
    *("aiobotocore", "fsspec", "s3fs", "gcsfs", "adlfs", "google", "azure", "minio", "mlflow"),
}
# A script checks an answer's status right after the request.
LINES_OF_A_CHECK = 5


class Gate:
    def __init__(self, guards: Guards, check_write: Callable[[HttpRequest], None]) -> None:
        """`check_write` may stop the run at a write that would otherwise be discarded."""
        self._guards, self._check_write = guards, check_write
        self._named = [Address.parse(text) for text in guards.sandbox.addresses]
        self._sinks: dict[int, Sink] = {}
        self._answering = threading.local()
        self._last_discarded = ""
        self._last_callers: list[tuple[str, int]] = []
        guards.excuses.append(self._excuse)

    def sink_for(self, request: HttpRequest) -> Sink | None:
        """None if the request may go out."""
        if getattr(self._answering, "now", False):
            return None
        if request.only_reads:
            return self._sink() if self._is_changed(request) else None
        if self._may_change(request.url):
            return None
        self._check_write(request)
        self._guards.journal.discarded(str(request))
        if sys.exc_info()[1] is None:  # else it only reports a failure that has happened already
            self._last_discarded = str(request)
            self._last_callers = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
        return self._sink()

    def check_upgrade(self, request: HttpRequest) -> None:
        """After an upgrade, as to a WebSocket, no further request is seen."""
        if "upgrade" in request.headers and not self._may_change(request.url):
            refusal = Refused(f"sent {request} with an upgrade", "what would follow can't be told from a write")
            self._guards.stop(str(refusal))

    def stop_for_the_answer(self, request: str) -> NoReturn:
        self._guards.stop(
            str(Refused(f"sent {request}", "the script needs the answer, and the request may be a write"))
        )

    def _may_change(self, url: str) -> bool:
        if any(address.covers(url) for address in self._named):
            return True
        parts, own = urlsplit(url), OwnSockets(self._guards.job_folder)
        port = parts.port or HTTP_PORTS.get(parts.scheme, 0)
        return own.has_port(port) and any(own.has(Endpoint(TCP, ip, port)) for ip in resolved(parts.hostname or ""))

    def _is_changed(self, request: HttpRequest) -> bool:
        if request.method not in ("GET", "HEAD") or not os.path.isdir(self._guards.sandbox.uploads):
            return False
        from . import services, uploads

        return services.is_changed(request, uploads.Uploads(self._guards.sandbox.uploads))

    def _sink(self) -> Sink:
        """A fork has none of its parent's threads."""
        from .sink import Sink  # every Python of a run has a gate, and few need a server

        if os.getpid() not in self._sinks:
            self._sinks[os.getpid()] = Sink(self._answer)
        return self._sinks[os.getpid()]

    def _answer(self, request: HttpRequest, body: Iterator[bytes]) -> Reply:
        from . import replies, services, uploads

        self._answering.now = True
        kept = uploads.Uploads(self._guards.sandbox.uploads)
        try:
            if request.method in ("GET", "HEAD"):
                return services.read(request, kept)
            return services.write(request, body, kept)
        except replies.NeedsTheService:
            why = "it would read back a change that was discarded"
            self._guards.stop(str(Refused(f"sent {request}", why)))
        except ConnectionError:  # the client has given up
            raise
        except Exception as error:
            self._guards.stop(f"stopped before it sent {request}, which could not be discarded: {as_stop(error)}")

    def _excuse(self, error: BaseException) -> str:
        frames = list(traceback.walk_tb(error.__traceback__))
        if not (self._last_discarded and frames):
            return ""
        packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames}
        file, line = frames[-1][0].f_code.co_filename, frames[-1][1]
        is_its_check = any(file == at and 0 <= line - start <= LINES_OF_A_CHECK for at, start in self._last_callers)
        if is_its_check or packages & CLIENT_LIBRARIES:
            return f"it may need the real answer to {self._last_discarded}, which was discarded. {WRITES_ADVICE}"
        return ""
