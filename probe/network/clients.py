"""Puts the gate before each of Python's HTTP clients, at the one place that all its requests pass.

http.client serves urllib, urllib3, requests and botocore. A client that is not here gets no connection.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import socket
import sys
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from ..base.patching import when_imported, wrap_required
from ..sandbox.asking import as_a_guarded_client
from ..sandbox.guards import Guards
from .gate import Gate
from .request import HttpRequest
from .unanswered import watch_answers

# Set while a client sends a request that the gate has let through.
_is_let_through = ContextVar("is_let_through", default=False)
# On a connection of http.client: the headers and the body of the request that it is about to start.
PENDING = "_zeromatrix_pending"


def guard(guards: Guards, gate: Gate) -> None:
    for name in ("connect", "connect_ex"):
        wrap_required(socket.socket, name, _connecting)
    guards.on_import("http.client", functools.partial(_guard_http_client, guards, gate), required=False)
    guards.on_import("urllib3.connection", lambda module: _note_requests(guards, module.HTTPConnection), required=False)
    for name in ("httpx", "httpx2"):
        guards.on_import(name, functools.partial(_guard_httpx, guards, gate))
    guards.on_import("aiohttp", functools.partial(_guard_aiohttp, guards, gate))
    watch_answers(gate.stop_for_the_answer)
    when_imported("boto3.s3.transfer", _without_the_native_client)


def _without_the_native_client(transfer: Any) -> None:
    """On large instances boto3 hands its transfers to awscrt, whose requests can't be seen."""
    transfer.HAS_CRT = False
    transfer._should_use_crt = lambda config: False


@contextlib.contextmanager
def _let_through() -> Iterator[None]:
    token = _is_let_through.set(True)
    try:
        yield
    finally:
        _is_let_through.reset(token)


def _connecting(connect: Any, /, *args: Any) -> Any:
    if not (_is_let_through.get() or _is_for_http_client()):
        return connect(*args)
    with as_a_guarded_client():
        return connect(*args)


def _is_for_http_client() -> bool:
    """Its subclasses connect in ways of their own, and before they name a request."""
    client = sys.modules.get("http.client")
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "connect")
    return client is not None and any(isinstance(frame.f_locals.get("self"), client.HTTPConnection) for frame in frames)


def _note_requests(guards: Guards, connection_class: Any) -> None:
    def requesting(request: Any, connection: Any, method: Any, url: Any, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(("body", "headers"), args)), **kwargs}
        setattr(connection, PENDING, (given.get("headers"), given.get("body")))
        return request(connection, method, url, *args, **kwargs)

    wrap_required(connection_class, "request", requesting)


def _url_of(connection: Any, target: str) -> str:
    if "://" in target.partition("?")[0] and not target.startswith("/"):  # as it is sent to a proxy
        return target
    host, port = connection.host, connection.port
    if connection._tunnel_host:
        host, port = connection._tunnel_host, connection._tunnel_port
    scheme = "https" if connection.default_port == 443 else "http"
    name = f"[{host.strip('[]')}]" if ":" in host else host
    return f"{scheme}://{name}{'' if port == connection.default_port else f':{port}'}{target}"


def _guard_http_client(guards: Guards, gate: Gate, client: Any) -> None:
    def starting(start: Any, connection: Any, method: str, url: str, *args: Any, **kwargs: Any) -> None:
        headers, body = vars(connection).pop(PENDING, (None, None))
        request = HttpRequest.of(method, _url_of(connection, url or "/"), headers, body)
        sink = gate.sink_for(request)
        start(connection, method, url, *args, **kwargs)
        if sink:
            if connection.sock:
                connection.sock.close()
            connection.sock = socket.create_connection(sink.socket.getsockname())
            connection.putheader(sink.url_header, request.url)

    def adding_header(add: Any, connection: Any, name: Any, *values: Any) -> None:
        gate.check_upgrade(HttpRequest.of("GET", _url_of(connection, "/"), {name: ""}, None))
        add(connection, name, *values)

    _note_requests(guards, client.HTTPConnection)
    wrap_required(client.HTTPConnection, "putrequest", starting)
    wrap_required(client.HTTPConnection, "putheader", adding_header)


def _guard_httpx(guards: Guards, gate: Gate, httpx: Any) -> None:
    def routed(transport: Any, given: Any, plain_transport: Any) -> tuple[Any, Any]:
        """The transport and the request that take the place of those given."""
        body = given.read() if isinstance(given.stream, httpx.ByteStream) else None
        request = HttpRequest.of(given.method, given.url, given.headers, body)
        gate.check_upgrade(request)
        if not (sink := gate.sink_for(request)):
            return transport, given
        headers = [*given.headers.raw, (sink.url_header, request.url)]
        return plain_transport(verify=False), httpx.Request(
            given.method, sink.url, headers=headers, stream=given.stream
        )

    def sending(send: Any, transport: Any, request: Any) -> Any:
        transport, request = routed(transport, request, httpx.HTTPTransport)
        with _let_through():
            return send(transport, request)

    async def sending_later(send: Any, transport: Any, request: Any) -> Any:
        transport, request = routed(transport, request, httpx.AsyncHTTPTransport)
        with _let_through():
            return await send(transport, request)

    wrap_required(httpx.HTTPTransport, "handle_request", sending)
    wrap_required(httpx.AsyncHTTPTransport, "handle_async_request", sending_later)


def _guard_aiohttp(guards: Guards, gate: Gate, aiohttp: Any) -> None:
    async def connecting(connect: Any, connector: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
        """A session asks its connector for each request, also where that has a connection already."""
        request = HttpRequest.of(given.method, given.url, given.headers, getattr(given.body, "_value", given.body))
        gate.check_upgrade(request)
        if not (sink := gate.sink_for(request)):
            with _let_through():
                return await connect(connector, given, *args, **kwargs)
        given.headers[sink.url_header] = request.url
        to_the_sink = copy.copy(given)
        to_the_sink.url, to_the_sink.proxy = type(given.url)(sink.url), None
        return await connect(connector, to_the_sink, *args, **kwargs)

    wrap_required(aiohttp.BaseConnector, "connect", connecting)
