"""Which sockets belong to the run, on any of its nodes.

Nobody can know a port before its owner has bound it and asked for its number. The tracer notes it at those two calls,
as a file in its node's folder, before the owner goes on.
"""

from __future__ import annotations

import ctypes
import hashlib
import ipaddress
import os
from pathlib import Path

from . import endpoints
from .endpoints import ABSTRACT, TCP, UDP, UNIX, Endpoint
from .kernel import checked, libc
from .own_processes import node_folder

ANY_IPV4, ANY_ADDRESS = "0.0.0.0", "::"
LOOPBACK_FOR = {ANY_IPV4: "127.0.0.1", ANY_ADDRESS: "::1"}
LISTENING = "0A"
SOCKADDR_IN6_BYTES = 28


class _Interface(ctypes.Structure):
    """The start of a `struct ifaddrs`."""

    _fields_ = [("next", ctypes.c_void_p), ("name", ctypes.c_char_p), ("flags", ctypes.c_uint), ("at", ctypes.c_void_p)]


def _interface_addresses() -> set[str]:
    first = ctypes.c_void_p()
    checked(libc.getifaddrs(ctypes.byref(first)))
    addresses, position = set(), first.value
    while position:
        interface = _Interface.from_address(position)
        endpoint = interface.at and endpoints.parse(ctypes.string_at(interface.at, SOCKADDR_IN6_BYTES))
        if endpoint and endpoint.kind == TCP:
            addresses.add(endpoint.host)
        position = interface.next
    libc.freeifaddrs(first)
    return addresses


def _record(endpoint: Endpoint) -> str:
    if endpoint.kind == UNIX:  # it may be renamed
        status = os.lstat(endpoint.host)
        return f"{UNIX} {status.st_dev} {status.st_ino} {status.st_mtime_ns}"
    if endpoint.kind in (TCP, UDP):
        return f"{endpoint.kind} {endpoint.host} {endpoint.port}"
    return f"{ABSTRACT} {hashlib.sha256(os.fsencode(endpoint.host)).hexdigest()}"


def _bindings(endpoint: Endpoint) -> list[Endpoint]:
    """Each address that a socket may be bound to, and get what is sent to `endpoint`."""
    if endpoint.kind not in (TCP, UDP):
        return [endpoint]
    host = LOOPBACK_FOR.get(endpoint.host, endpoint.host)
    hosts = [host, ANY_ADDRESS] if ":" in host else [host, ANY_ADDRESS, ANY_IPV4]
    return [endpoint._replace(host=each) for each in hosts]


class OwnSockets:
    def __init__(self, job_folder: Path) -> None:
        self._node = node_folder(job_folder)

    def announce_node(self) -> None:
        for address in _interface_addresses():
            (self._node / f"address {address}").touch()

    def add(self, endpoint: Endpoint) -> None:
        (self._node / _record(endpoint)).touch()

    def is_on_this_node(self, endpoint: Endpoint) -> bool:
        if endpoint.kind not in (TCP, UDP):
            return endpoint.kind in (UNIX, ABSTRACT)
        address = ipaddress.ip_address(endpoint.host)
        return address.is_loopback or address.is_unspecified or (self._node / f"address {address}").exists()

    def _records_of_the_node_with(self, host: str) -> list[str]:
        """By listing, as a network file system remembers for a while that a name was missing."""
        for node in self._node.parent.iterdir():
            if f"address {host}" in (records := os.listdir(node)):
                return records
        return []

    def is_on_another_node(self, endpoint: Endpoint) -> bool:
        return not self.is_on_this_node(endpoint) and bool(self._records_of_the_node_with(endpoint.host))

    def has(self, endpoint: Endpoint) -> bool:
        wanted = set(map(_record, _bindings(endpoint)))
        if self.is_on_this_node(endpoint):
            return any((self._node / record).exists() for record in wanted)
        return not wanted.isdisjoint(self._records_of_the_node_with(endpoint.host))

    def has_port(self, port: int) -> bool:
        """On any address of any node. It spares a name lookup where the answer is no."""
        return any(self._node.parent.glob(f"*/{TCP} * {port}"))


def is_served_here(endpoint: Endpoint) -> bool:
    """Whether any program of this node waits at that TCP port or abstract name."""
    if endpoint.kind == ABSTRACT:
        return any(row[-1].rstrip("@") == endpoint.host for row in _table("unix"))
    listeners = {_listener(row[1]) for row in (*_table("tcp"), *_table("tcp6")) if row[3] == LISTENING}
    return not listeners.isdisjoint(_bindings(endpoint))


def _table(name: str) -> list[list[str]]:
    file = Path("/proc/net", name)
    lines = os.fsdecode(file.read_bytes()).splitlines()[1:] if file.exists() else []
    return [line.split(maxsplit=7) for line in lines if line]


def _listener(text: str) -> Endpoint:
    """The kernel writes each four bytes of an address as one number of this processor."""
    address, _, port = text.partition(":")
    words = [bytes.fromhex(address[start : start + 8])[::-1] for start in range(0, len(address), 8)]
    return Endpoint(TCP, endpoints.plain_ip(b"".join(words)), int(port, 16))
