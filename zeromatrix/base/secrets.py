"""Keeps passwords out of logs and results."""

import base64
import contextlib
import functools
import hashlib
import netrc
import os
import re
from collections.abc import Mapping
from urllib.parse import quote, unquote, urlsplit

MASK = "****"
VARIABLE = re.compile(r"\$\{(\w+)\}")
# By its last word: HF_TOKEN is one, TOKENIZER_PATH and KEY_FILE are not.
SECRET_NAME = re.compile(r"(TOKEN|PASS(WORD|WD|PHRASE)?|SECRET|KEY|CREDENTIAL)S?_?\d*$", re.IGNORECASE)
# Masking can afford to be too eager.
MAYBE_SECRET_NAME = re.compile(r"TOKEN(?!IZ)|PASS|SECRET|KEY|CREDENTIAL", re.IGNORECASE)
USER_INFO = re.compile(r"(?<=://)[^/\s]+@")
# Masking a shorter word everywhere would shred the text; inside an address any length is masked.
SHORTEST = 4
TOKEN_LENGTH = 16

_known: set[str] = set()


def names_a_secret(name: str) -> bool:
    return SECRET_NAME.search(name) is not None


def is_secret(name: str, value: str) -> bool:
    return names_a_secret(name) and len(value) >= TOKEN_LENGTH


@functools.cache
def slow_digest(name: str, value: str) -> str:
    """A salted hash that is slow to guess at, for a value that may be a password."""
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(value), f"zeromatrix {name}".encode(), 100_000).hex()[:16]


def remember(secret: str) -> None:
    if len(secret) >= SHORTEST:
        _known.update((secret, quote(secret, safe="")))


def remember_address(address: str) -> None:
    """Notes the password that `address` holds, or that netrc has for its host."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(address)
        # A long name without a password is a token; a short one is a user's name, and may be any common word.
        name = parts.username or ""
        secret = parts.password or (name if len(name) >= TOKEN_LENGTH else "")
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
        if MAYBE_SECRET_NAME.search(match[1]):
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
    """Hides the known secrets. Use it on free text alone, as a secret may also be the name of a stack or a file."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return mask_addresses(text)


def mask_addresses(text: str) -> str:
    return USER_INFO.sub(f"{MASK}@", text) if "://" in text else text
