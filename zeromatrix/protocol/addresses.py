"""The addresses that `writes` can name."""

from __future__ import annotations

import posixpath
import re
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

HTTP_PORTS = {"http": 80, "https": 443}
USUAL_PORTS = {
    **HTTP_PORTS,
    "ws": 80,
    "wss": 443,
    "redis": 6379,
    "rediss": 6379,
    "mysql": 3306,
    "mongodb": 27017,
    "amqp": 5672,
    "postgres": 5432,
    "postgresql": 5432,
}
BUCKET_SCHEMES = ("s3", "gs")
BUCKET_IN_A_HOST = re.compile(r"(?P<bucket>.+?)\.(s3[.-]|storage\.googleapis\.com)")
HOST_AND_PORT = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\]):\d+")
# The path of an object, or of a bucket's objects, in Google's JSON interface.
GOOGLE_OBJECT = re.compile(r"(/upload|/download)?/storage/v1/b/(?P<bucket>[^/]+)/o(/(?P<name>.*))?")


def is_address(entry: str) -> bool:
    """Any other entry is a path, which may be a socket's. `./host:1` is a path."""
    return "://" in entry or entry.startswith("@") or HOST_AND_PORT.fullmatch(entry) is not None


def checked_entry(entry: str) -> str:
    """Raises ValueError, with a message for the user."""
    if is_address(entry):
        Address.parse(entry)
    return entry


class Address(NamedTuple):
    # A host's name or IP address, a bucket, or an abstract socket's name with its "@".
    host: str
    port: int = 0
    # What a URL's path must start with.
    path: str = ""
    is_bucket: bool = False

    @staticmethod
    def parse(entry: str) -> Address:
        if entry.startswith("@"):
            return Address(entry)
        parts = urlsplit(entry if "://" in entry else f"//{entry}")
        if not parts.hostname:
            raise ValueError("the address names no host")
        if parts.scheme in BUCKET_SCHEMES:
            return Address(parts.hostname, path=unquote(parts.path), is_bucket=True)
        port = parts.port or USUAL_PORTS.get(parts.scheme.partition("+")[0])
        if port is None:
            raise ValueError(f"the address needs its port, as in {parts.hostname}:5000")
        return Address(parts.hostname, port, unquote(parts.path) if parts.scheme in HTTP_PORTS else "")

    @property
    def is_whole_service(self) -> bool:
        return self.path in ("", "/")

    def covers(self, url: str) -> bool:
        """Whether an HTTP request to that URL may go out."""
        parts = urlsplit(url)
        host, path = parts.hostname or "", unquote(parts.path) or "/"
        if ".." in path.split("/"):
            path = posixpath.normpath(path)
        if not self.is_bucket:
            return (host, parts.port or HTTP_PORTS.get(parts.scheme)) == self[:2] and path.startswith(self.path)
        if google := GOOGLE_OBJECT.fullmatch(path):
            name = google["name"] or parse_qs(parts.query).get("name", [""])[0]
            path = f"/{google['bucket']}/{name}"
        elif in_the_host := BUCKET_IN_A_HOST.match(host):
            path = f"/{in_the_host['bucket']}{path}"
        return f"{path}/".startswith(f"/{self.host}{self.path or '/'}")
