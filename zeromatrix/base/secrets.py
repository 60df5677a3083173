"""Keeps passwords out of logs and results."""

import base64
import contextlib
import netrc
import os
import re
from collections.abc import Mapping
from urllib.parse import quote, unquote, urlsplit

MASK = "****"
VARIABLE = re.compile(r"\$\{(\w+)\}")
SECRET_NAME = re.compile(r"TOKEN|PASS|SECRET|KEY|CREDENTIAL", re.IGNORECASE)
USER_INFO = re.compile(r"(?<=://)[^/\s]+@")
# Masking a shorter word everywhere would shred the text; inside an address any length is masked.
SHORTEST = 4
TOKEN_LENGTH = 16

_known: set[str] = set()


def remember(secret: str) -> None:
    if len(secret) >= SHORTEST:
        _known.update((secret, quote(secret, safe="")))


def remember_address(address: str) -> None:
    """Notes the password that `address` holds, or that netrc has for its host."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(address)
        secret = parts.password or (parts.username if parts.scheme.endswith(("http", "https")) else "") or ""
        remember(secret)
        remember(unquote(secret))
        if parts.password:
            remember(base64.b64encode(unquote(f"{parts.username}:{parts.password}").encode()).decode())
        with contextlib.suppress(OSError, netrc.NetrcParseError):
            entry = netrc.netrc(os.environ.get("NETRC")).authenticators(parts.hostname or "")
            remember((entry[2] or "") if entry else "")


def expand(text: str, variables: Mapping[str, str] = os.environ) -> str:
    """Fills in each `${VAR}` that is set, and leaves the others as they stand."""

    def value(match: re.Match[str]) -> str:
        if SECRET_NAME.search(match[1]):
            remember(variables.get(match[1], ""))
        return variables.get(match[1]) or match[0]

    return VARIABLE.sub(value, text)


def expand_address(address: str) -> str:
    """As `expand`, but a value before the `@` is quoted, and a long word elsewhere is taken for a token."""
    login = USER_INFO.search(address)

    def value(match: re.Match[str]) -> str:
        text = expand(match[0])
        if text == match[0]:
            return text
        in_login = login is not None and login.start() <= match.start() < login.end()
        if in_login or (len(text) >= TOKEN_LENGTH and "/" not in text):
            remember(text)
        return quote(text, safe="%:") if in_login else text

    expanded = VARIABLE.sub(value, address)
    remember_address(expanded)
    return expanded


def without_credentials(address: str) -> str:
    return USER_INFO.sub("", address)


def mask(text: str) -> str:
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return USER_INFO.sub(f"{MASK}@", text) if "://" in text else text
