"""An HTTP request, and whether it only reads."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

READING_METHODS = ("GET", "HEAD", "OPTIONS", "PROPFIND")
# The login of an instance on AWS, Alibaba Cloud or IBM Cloud.
PUT_LOGIN = re.compile(r"/latest/api/token|/instance_identity/v1/token")
POSTED_READ_PATHS = re.compile(
    "|".join(
        [
            r"/paths-info(/|$)|/api/validate-yaml$|/oauth/token$",  # the Hugging Face Hub
            r":(generateAccessToken|generateIdToken|signBlob|signJwt)$",  # logins at Google
            r"/v1/auth/[\w/-]+/login(/[^/]+)?$",  # a login at Vault
            r"/git-upload-pack$",
            r"/mlflow/[\w/-]*(search|get-latest-versions)$",
        ]
    )
)
# OAuth's request for a token, as a form or as JSON.
TOKEN_REQUEST = re.compile(rb"(^|&)grant_type=|\"grant_?type\"\s*:", re.IGNORECASE)
LFS_DOWNLOAD = re.compile(rb"\"operation\"\s*:\s*\"download\"")
AWS_READS = re.compile(r"(Get|BatchGet|List|Describe|AssumeRole)\w*|Query|Scan|Decrypt")
# A login is short, and the start of a checkpoint is not worth searching.
LONGEST_LOGIN = 1 << 16


class HttpRequest(NamedTuple):
    method: str
    url: str
    # With their names in lower case.
    headers: dict[str, str]
    # Empty where it is long, or a stream.
    body: bytes

    @staticmethod
    def of(method: Any, url: Any, headers: Mapping[Any, Any] | None, body: Any) -> HttpRequest:
        """From whatever a client holds."""
        is_short = isinstance(body, (str, bytes, bytearray)) and len(body) <= LONGEST_LOGIN
        named = {_text(name).lower(): _text(value) for name, value in (headers or {}).items()}
        content = _text(body).encode(errors="replace") if is_short else b""
        return HttpRequest(_text(method).upper(), _text(url), named, content)

    @property
    def path(self) -> str:
        return unquote(urlsplit(self.url).path)

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(urlsplit(self.url).query, keep_blank_values=True))

    @property
    def aws_operation(self) -> str:
        """Of those services that post every request."""
        if target := self.headers.get("x-amz-target"):
            return target.rpartition(".")[2]
        form = re.search(rb"(?:^|&)Action=(\w+)&(.*&)?Version=\d{4}-", self.body)
        return form[1].decode() if form else ""

    @property
    def only_reads(self) -> bool:
        if self.method == "PUT":
            return PUT_LOGIN.fullmatch(self.path) is not None
        if self.method != "POST":
            return self.method in READING_METHODS
        is_login = TOKEN_REQUEST.search(self.body) and re.search(r"/token/?$", self.path)
        is_lfs_download = LFS_DOWNLOAD.search(self.body) and self.path.endswith("/objects/batch")
        is_aws_read = AWS_READS.fullmatch(self.aws_operation) or "select-type" in self.query
        is_query = self.path.endswith("/graphql") and b'"query"' in self.body and b"mutation" not in self.body
        return bool(is_login or is_lfs_download or is_aws_read or is_query or POSTED_READ_PATHS.search(self.path))

    def __str__(self) -> str:
        """Without a login or a query, which may hold secrets."""
        parts = urlsplit(self.url)
        return f"{self.method} {parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _text(value: Any) -> str:
    return value.decode("latin-1") if isinstance(value, (bytes, bytearray)) else str(value)
