"""Socket addresses, as the kernel takes them and as people write them."""

from __future__ import annotations

import ipaddress
import os
import socket
import struct
from typing import NamedTuple

TCP, UDP, UNIX, ABSTRACT = "tcp", "udp", "unix", "abstract"
LONGEST_ADDRESS = 128
# These reach the kernel alone.
INWARD_FAMILIES = (socket.AF_UNSPEC, socket.AF_NETLINK, socket.AF_ALG)


class Endpoint(NamedTuple):
    kind: str
    # An IP address, a path, or an abstract name with "@" before it.
    host: str
    port: int = 0

    def __str__(self) -> str:
        if self.kind not in (TCP, UDP):
            return self.host
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def plain_ip(address: str | bytes) -> str:
    """One spelling for each address, so that ::ffff:127.0.0.1 is 127.0.0.1."""
    parsed = ipaddress.ip_address(address.partition("%")[0] if isinstance(address, str) else address)
    return str(getattr(parsed, "ipv4_mapped", None) or parsed)


def parse(address: bytes, is_datagram: bool = False) -> Endpoint | None:
    """None for an address that leads to no other program."""
    family = struct.unpack_from("H", address)[0] if len(address) > 2 else socket.AF_UNSPEC
    if family in INWARD_FAMILIES:
        return None
    if family == socket.AF_UNIX and address[2]:
        return Endpoint(UNIX, os.fsdecode(address[2:].partition(b"\0")[0]))
    if family == socket.AF_UNIX:
        return Endpoint(ABSTRACT, os.fsdecode(b"@" + address[3:].rstrip(b"\0").replace(b"\0", b"@")))
    packed = address[4:8] if family == socket.AF_INET else address[8:24]
    if family in (socket.AF_INET, socket.AF_INET6) and len(packed) in (4, 16):
        return Endpoint(UDP if is_datagram else TCP, plain_ip(packed), struct.unpack_from("!H", address, 2)[0])
    return Endpoint("other", f"an address of the socket family {family}")


def redirected(address: bytes, host: str, port: int) -> bytes:
    """An internet address of the same family as `address`."""
    if struct.unpack_from("H", address)[0] == socket.AF_INET:
        return address[:2] + struct.pack("!H", port) + socket.inet_aton(host) + address[8:]
    packed = socket.inet_pton(socket.AF_INET6, host if ":" in host else f"::ffff:{host}")
    return address[:2] + struct.pack("!H", port) + address[4:8] + packed + address[24:]


def resolved(host: str) -> set[str]:
    """Its IP addresses; none if the name is not known."""
    try:
        return {plain_ip(str(found[4][0])) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)}
    except (OSError, UnicodeError):
        return set()
