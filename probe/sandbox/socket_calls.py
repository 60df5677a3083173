"""Every system call that gives a socket an address, or sends to one."""

from __future__ import annotations

import errno
import os
import stat
import struct
import time
from collections import Counter
from pathlib import Path
from typing import NoReturn

from zeromatrix.protocol.addresses import Address
from zeromatrix.protocol.sandbox import Sandbox

from . import endpoints, readers, services
from .datagrams import DatagramTraps
from .endpoints import ABSTRACT, LONGEST_ADDRESS, TCP, UDP, UNIX, Endpoint
from .file_calls import FileCalls, Name
from .journal import Journal
from .kernel import failure
from .overlay import Overlay
from .own_sockets import OwnSockets, is_served_here
from .refusal import Refused
from .tracer import Answer, Call, Changed

LONGEST_SOCKET_PATH = 107
MESSAGE_NAME = struct.Struct("PI")
MMSGHDR_BYTES = 64
# How long a shared disk may take to show that another node has bound a port.
PEER_SECONDS = 10


class SocketCalls:
    def __init__(self, sandbox: Sandbox, job_folder: Path, overlay: Overlay, files: FileCalls) -> None:
        self._overlay, self._files, self._journal = overlay, files, Journal(job_folder)
        self._named = [Address.parse(text) for text in sandbox.addresses]
        self._spans_nodes, self._local = sandbox.spans_nodes, sandbox.local
        self._own = OwnSockets(job_folder)
        self._own.announce_node()
        self._traps = DatagramTraps(self._refuse)
        self._datagram_sockets: set[str] = set()
        self._short_links: dict[str, str] = {}
        self._known_ips: dict[str, set[str]] = {}
        # The threads that are connecting for a Python client whose requests are judged.
        self.guarded_clients: Counter[int] = Counter()

    def make_datagram_socket(self, call: Call) -> Answer:
        def made(descriptor: int) -> int:
            self._datagram_sockets.add(call.opened(descriptor))
            return descriptor

        return Changed({}, made)

    def _address(self, call: Call, pointer: int, size: int) -> tuple[bytes, Endpoint | None]:
        address = call.read(pointer, min(size, LONGEST_ADDRESS)) if pointer and size > 0 else b""
        return address, endpoints.parse(address, call.opened(call.integer(0)) in self._datagram_sockets)

    def bind(self, call: Call) -> Answer:
        address, endpoint = self._address(call, call.arguments[1], call.integer(2))
        if endpoint is None:
            return None
        changes: dict[int, bytes | int] = {}
        if endpoint.kind == UNIX:
            found = self._files.find(call, Name(1, follow=False), endpoint.host)
            place = found.entry.actual if found.entry.mode else self._overlay.place_for(found.entry)
            changes = self._with_path(address, place, 1) if found.at(place) else {}
            endpoint = Endpoint(UNIX, place)

        def bound(result: int) -> int:
            self._own.add(endpoint)
            return result

        return Changed(changes, bound)

    def own_address(self, call: Call) -> Answer:
        """The kernel may have chosen the port."""

        def told(result: int) -> int:
            (size,) = struct.unpack("I", call.read(call.arguments[2], 4))
            _, endpoint = self._address(call, call.arguments[1], size)
            if endpoint and endpoint.kind in (TCP, UDP, ABSTRACT):
                self._own.add(endpoint)
            return result

        return Changed({}, told)

    def reach(self, call: Call, address_at: int) -> Answer:
        """For a call that has an address and its length among its arguments."""
        address, endpoint = self._address(call, call.arguments[address_at], call.integer(address_at + 1))
        if endpoint is None:
            return None
        if endpoint.kind == UNIX:
            place = self._reachable_path(call, endpoint)
            return Changed(self._with_path(address, place, address_at)) if place else None
        if self._may_reach(call, endpoint):
            return None
        if endpoint.kind == UDP and call.name == "connect":
            return Changed({address_at: endpoints.redirected(address, *self._traps.standing_for(endpoint))})
        self._unless_its_own_meanwhile(endpoint)
        return None

    def send_messages(self, call: Call, count_at: int | None = None) -> Answer:
        for number in range(1 if count_at is None else call.integer(count_at)):
            header = call.read(call.arguments[1] + number * MMSGHDR_BYTES, MESSAGE_NAME.size)
            _, endpoint = self._address(call, *MESSAGE_NAME.unpack(header))
            if endpoint and endpoint.kind == UNIX:
                if self._reachable_path(call, endpoint):  # an address inside a message can't be replaced
                    raise failure(errno.ENOENT)
            elif endpoint and not self._may_reach(call, endpoint):
                self._unless_its_own_meanwhile(endpoint)
        return None

    def _reachable_path(self, call: Call, given: Endpoint) -> str:
        """Where the socket really lies, or nothing if the kernel finds it by itself."""
        found = self._files.find(call, Name(1), given.host)
        if not stat.S_ISSOCK(found.entry.mode):
            raise failure(errno.ECONNREFUSED if found.entry.mode else errno.ENOENT)
        real = Endpoint(UNIX, found.entry.actual)
        if not (self._overlay.places.is_named(real.host) or self._may_reach(call, real)):
            self._turn_away(real)
        return real.host if found.at(real.host) else ""

    def _with_path(self, address: bytes, place: str, address_at: int) -> dict[int, bytes | int]:
        if len(os.fsencode(place)) > LONGEST_SOCKET_PATH:
            folder, name = os.path.split(place)
            if folder not in self._short_links:
                self._short_links[folder] = f"{self._local}/{os.getpid()}.{len(self._short_links)}"
                os.symlink(folder, self._short_links[folder])
            place = f"{self._short_links[folder]}/{name}"
        address = address[:2] + os.fsencode(place)
        return {address_at: address, address_at + 1: len(address) + 1}

    def _may_reach(self, call: Call, endpoint: Endpoint) -> bool:
        return (
            self.guarded_clients[call.thread] > 0
            or self._own.has(endpoint)
            or self._is_the_rendezvous(endpoint)
            or services.is_needed(endpoint, self._own.is_on_this_node(endpoint))
            or self._is_named(call, endpoint)
            or readers.is_a_reader(call.thread)
        )

    def _is_the_rendezvous(self, endpoint: Endpoint) -> bool:
        """Ranks call it before the first has bound it."""
        return str(endpoint.port) == os.environ.get("MASTER_PORT") and self._is_the_first_node(endpoint)

    def _is_the_first_node(self, endpoint: Endpoint) -> bool:
        return self._is_host(os.environ.get("MASTER_ADDR", ""), endpoint)

    def _is_host(self, name: str, endpoint: Endpoint) -> bool:
        known = self._known_ips.setdefault(name, set())
        if name and endpoint.host not in known:  # a name may give other addresses each time
            known |= endpoints.resolved(name)
        return endpoint.host in known

    def _is_named(self, call: Call, endpoint: Endpoint) -> bool:
        """A native client's paths can't be seen, so the start of a URL serves it only where its command shows them."""
        if endpoint.kind == ABSTRACT:
            return any(address.host == endpoint.host for address in self._named)
        there = [each for each in self._named if each.port == endpoint.port and self._is_host(each.host, endpoint)]
        if any(address.is_whole_service for address in there):
            return True
        urls = readers.urls_of(call.thread) if there else []
        return bool(urls) and all(any(address.covers(url) for address in there) for url in urls)

    def _unless_its_own_meanwhile(self, endpoint: Endpoint) -> None:
        """A client may be earlier than the run's own server. It is told that nobody is there, and tries again."""
        if endpoint.kind in (TCP, ABSTRACT) and self._own.is_on_this_node(endpoint):
            if not is_served_here(endpoint):
                raise failure(errno.ECONNREFUSED)
            if self._own.has(endpoint):
                return
        elif self._spans_nodes and (self._own.is_on_another_node(endpoint) or self._is_the_first_node(endpoint)):
            deadline = time.monotonic() + PEER_SECONDS
            while time.monotonic() < deadline:
                if self._own.has(endpoint):
                    return
                time.sleep(0.05)
            self._journal.discarded(f"a connection to {endpoint}")
            raise failure(errno.ECONNREFUSED)
        self._turn_away(endpoint)

    def _turn_away(self, endpoint: Endpoint) -> NoReturn:
        if not services.is_optional(endpoint):
            self._refuse(endpoint)
        self._journal.discarded(f"a connection to {endpoint}")
        raise failure(errno.ECONNREFUSED)

    @staticmethod
    def _refuse(endpoint: Endpoint) -> NoReturn:
        raise Refused(
            f"reached {endpoint}", "that is outside the run, and what it would send can't be told from a write"
        )
