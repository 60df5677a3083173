"""Tells an index that lacks a package from an address that is no working index.

To an installer, a server that answers 404 or a login page to everything looks like the first.
"""

import contextlib
import netrc
import re
import ssl
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html.parser import HTMLParser
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit

from packaging.utils import canonicalize_name

from zeromatrix.base import interrupts
from zeromatrix.base.errors import CouldNotTell
from zeromatrix.base.secrets import without_credentials
from zeromatrix.environment import stalls
from zeromatrix.environment.indexes import PackageIndex

# Many an index has no front page, but nearly each has one of these.
COMMON_PACKAGES = ("pip", "setuptools", "torch", "deepspeed")
DISTRIBUTION = re.compile(r".+-\d.*\.(whl|tar\.gz|tar\.bz2|zip)")
MOST_BYTES, MOST_NAMES = 1 << 20, 10


class _Page(HTMLParser):
    def __init__(self, answer: str, text: str = "") -> None:
        super().__init__()
        self.answer = answer
        self.link_names: list[str] = []
        self._declares_api = bool(re.match(r'\s*\{.*"api-version"', text, re.DOTALL))
        with contextlib.suppress(AssertionError):  # how the parser refuses some malformed pages
            self.feed(text)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        values = dict(attrs)
        self._declares_api |= tag == "meta" and values.get("name") == "pypi:repository-version"
        if tag == "a":
            path = re.split("[?#]", values.get("href") or "")[0]
            self.link_names.append(unquote(path.rstrip("/").rpartition("/")[2]))

    @property
    def is_listing(self) -> bool:
        return self._declares_api or any(map(DISTRIBUTION.fullmatch, self.link_names))


@dataclass(frozen=True)
class Client:
    """Reaches an index as uv does, given uv's variables."""

    variables: Mapping[str, str]
    insecure_hosts: Sequence[str]

    def require_working(self, index: PackageIndex, packages: Sequence[str]) -> None:
        """Raises unless the index lists anything at all. `packages` are the likeliest to be there."""
        if index.url.startswith("file:"):
            if not Path(unquote(urlsplit(index.url).path)).exists():
                raise CouldNotTell(f"the index {index} does not exist")
            return
        answers = []
        for page in self._pages(index, packages):
            if page.is_listing:
                return
            answers.append(page.answer)
        raise CouldNotTell(f"the index {index} lists no package at all: it answers {answers[0]}")

    def _pages(self, index: PackageIndex, packages: Sequence[str]) -> Iterator[_Page]:
        if index.flat:
            yield self._get(index, "")
            return
        for name in dict.fromkeys([*packages[:MOST_NAMES], *COMMON_PACKAGES]):
            yield self._get(index, name)
        yield (front := self._get(index, ""))
        for name in [name for name in front.link_names if re.fullmatch(r"\w[\w.-]*", name, re.ASCII)][:MOST_NAMES]:
            yield self._get(index, canonicalize_name(name))

    def _get(self, index: PackageIndex, package: str) -> _Page:
        interrupts.check()
        parts = urlsplit(without_credentials(index.url))
        path = parts.path if index.flat else f"{parts.path.rstrip('/')}/{package}{'/' if package else ''}"
        request = urllib.request.Request(
            parts._replace(path=quote(path, safe="/%+:@=,")).geturl(),
            headers={"Accept": "text/html, application/vnd.pypi.simple.v1+json;q=0.5", "User-Agent": "zeromatrix"},
        )
        try:
            with self._opener(index).open(request, timeout=stalls.limit(self.variables)) as response:
                text = response.read(MOST_BYTES).decode(errors="replace")
        except HTTPError as error:
            error.close()
            return _Page(f"{error.code} {error.reason}")
        except (OSError, HTTPException, ValueError) as error:
            raise CouldNotTell(f"the index {index} can't be reached: {error}") from error
        return _Page("with a page that is no listing, as a login page is", text)

    def _opener(self, index: PackageIndex) -> urllib.request.OpenerDirector:
        parts = urlsplit(without_credentials(index.url))
        context = ssl.create_default_context() if parts.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if parts.scheme == "https" and (certificates := self.variables.get("SSL_CERT_FILE")):
            context.load_verify_locations(certificates)
        if {parts.hostname, parts.netloc} & {host.rpartition("://")[2] for host in self.insecure_hosts}:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        proxies = {
            scheme: proxy
            for scheme in ("http", "https")
            if (proxy := self._variable(f"{scheme}_proxy") or self._variable("all_proxy"))
        }
        logins = urllib.request.HTTPPasswordMgrWithPriorAuth()
        if login := self._login(index):
            logins.add_password(None, f"{parts.scheme}://{parts.netloc}", *login, is_authenticated=True)
        return urllib.request.build_opener(
            urllib.request.ProxyHandler(proxies),
            urllib.request.HTTPSHandler(context=context),
            urllib.request.HTTPBasicAuthHandler(logins),
        )

    def _variable(self, name: str) -> str | None:
        return self.variables.get(name.upper()) or self.variables.get(name)

    def _login(self, index: PackageIndex) -> tuple[str, str] | None:
        parts = urlsplit(index.url)
        prefix = f"UV_INDEX_{re.sub('[^A-Z0-9]', '_', index.name.upper())}"
        if parts.username:
            return unquote(parts.username), unquote(parts.password or "")
        if password := self.variables.get(f"{prefix}_PASSWORD"):
            return self.variables.get(f"{prefix}_USERNAME", ""), password
        with contextlib.suppress(OSError, netrc.NetrcParseError):
            if entry := netrc.netrc(self.variables.get("NETRC")).authenticators(parts.hostname or ""):
                return entry[0], entry[2] or ""
        return None
