"""Stops a script that uses the answer to a write that was discarded. It would go on with made-up data.

Printing the answer, or reading it only to close the connection, is no use of it.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable, NoReturn

from ..base.patching import when_imported

# Marks an answer as blank, and names its request.
BLANK_HEADER = "X-Zeromatrix-Discarded"
_OF_HTTPX = "content text json read aread iter_bytes iter_text iter_lines aiter_bytes aiter_text aiter_lines"
# Each client's class of responses, and its ways to the body.
RESPONSES = {
    "http.client": ("HTTPResponse", "read read1 readinto readline"),
    "urllib3.response": ("HTTPResponse", "data json read stream"),
    "requests.models": ("Response", "content text json iter_content iter_lines"),
    "httpx": ("Response", _OF_HTTPX),
    "httpx2": ("Response", _OF_HTTPX),
    "aiohttp.client_reqrep": ("ClientResponse", "read text json"),
}
# These read the body whether or not the script wants it.
CLIENTS = ("http", "urllib", "urllib3", "requests", "httpx", "httpx2", "aiohttp")
SHOWING = ("decode", "encode", "strip", "rstrip", "lstrip", "__getitem__")
USING = (
    *("__eq__", "__ne__", "__hash__", "__len__", "__bool__", "__iter__", "__contains__", "__int__", "__float__"),
    *("__buffer__", "startswith", "endswith", "split", "splitlines", "partition", "lower", "upper", "find", "replace"),
)
Stop = Callable[[str], NoReturn]


def watch_answers(stop: Stop) -> None:
    """`stop` is given the request whose answer is used."""

    def patch(class_name: str, accessors: str, module: Any) -> None:
        response = getattr(module, class_name)
        for name in filter(functools.partial(hasattr, response), accessors.split()):
            original = getattr(response, name)
            if isinstance(original, property):
                setattr(response, name, original.getter(_watched(original.fget, stop)))
            else:
                setattr(response, name, _watched(original, stop))

    for module, (class_name, accessors) in RESPONSES.items():
        when_imported(module, functools.partial(patch, class_name, accessors))


def _watched(accessor: Any, stop: Stop) -> Callable[..., Any]:
    @functools.wraps(accessor)
    def accessing(response: Any, /, *args: Any, **kwargs: Any) -> Any:
        request = (getattr(response, "headers", None) or {}).get(BLANK_HEADER)
        if not request or sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] in CLIENTS:
            return accessor(response, *args, **kwargs)
        used = functools.partial(stop, request)
        if accessor.__name__ not in ("content", "text", "data", "read", "aread"):
            used()
        body = accessor(response, *args, **kwargs)
        return _unusable(body, used) if isinstance(body, (str, bytes)) else _unusable_later(body, used)

    return accessing


async def _unusable_later(body: Any, used: Callable[[], NoReturn]) -> Any:
    return _unusable(await body, used)


def _unusable(body: str | bytes, used: Callable[[], NoReturn]) -> Any:
    """An empty text or empty bytes that can be shown, and calls `used` for anything else."""

    def showing(name: str) -> Callable[..., Any]:
        def method(_: Any, *args: Any, **kwargs: Any) -> Any:
            if name == "__getitem__" and not isinstance(args[0], slice):
                used()
            return _unusable(getattr(body, name)(*args, **kwargs), used)

        return method

    methods = {name: showing(name) for name in SHOWING if hasattr(body, name)}
    methods |= dict.fromkeys(USING, lambda *_, **__: used())
    return type(type(body).__name__, (type(body),), methods)()
