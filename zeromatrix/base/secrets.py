"""Keeps passwords and tokens out of logs and results."""

import base64
import contextlib
import functools
import hashlib
import netrc
import os
import re
from collections.abc import Mapping, Sequence
from urllib.parse import quote, unquote, urlsplit

from zeromatrix.base.secret_forms import (
    AUTHORIZATION,
    ISSUED_TOKEN,
    holds_a_secret,
    looks_random,
    replace_tokens,
    secrets_inside,
)

MASK = "****"
VARIABLE = re.compile(r"\$\{(\w+)\}")
# By its last word: HF_TOKEN is one, TOKENIZER_PATH and KEY_FILE are not.
SECRET_NAME = re.compile(r"(TOKEN|PASS(WORD|WD|PHRASE)?|SECRET|KEY|CREDENTIAL)S?_?\d*$", re.IGNORECASE)
# Masking can afford to be too eager.
MAYBE_SECRET_NAME = re.compile(r"TOKEN(?!IZ)|PASS|_PWD?$|SECRET|KEY|CREDENTIAL", re.IGNORECASE)
USER_INFO = re.compile(r"(?<=://)[^/\s]+@")
# Masking a shorter word everywhere would shred the text; inside an address any length is masked.
SHORTEST = 4
TOKEN_LENGTH = 16
# `--hub_token X`, `api_key=X` and `"api_key": "X"`.
NAMED_VALUE = re.compile(
    r"""(?<![\w.-])(?=[\w.-]{0,60}?(?:token|key|pass|secret))([\w.-]{1,80})(["']?(?:=|: | ) ?["']?)([^\s"',;)]+)""",
    re.IGNORECASE,
)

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


def _remember_unless_a_word(secret: str) -> None:
    """For what is only guessed to be a secret, or may never be used: masking `test` would shred the text."""
    if len(secret) >= (8 if secret.isalpha() or secret.isdigit() else 6):
        remember(secret)


def remember_variables(variables: Mapping[str, str]) -> None:
    """Any program may print the variables that it inherits."""
    for name, value in variables.items():
        if holds_a_secret(name, value):
            for line in value.splitlines():  # a key file's content is logged line by line
                _remember_unless_a_word(line)
        _remember_in_addresses(value)


def remember_setting(name: str, value: str) -> None:
    """For a file that is meant to hold secrets, where a name that suggests one is enough."""
    if MAYBE_SECRET_NAME.search(name) and not os.path.exists(value):
        for line in value.splitlines():
            _remember_unless_a_word(line)
    remember_variables({name: value})


def remember_arguments(words: Sequence[str]) -> None:
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if not equals and word.startswith("-") and not following.startswith("--"):
            value = following
        if re.fullmatch(r"[\w.+-]+", name) and holds_a_secret(name, value):
            remember(value)
        for secret in secrets_inside(word):
            remember(secret)
        _remember_in_addresses(word)


def _remember_in_addresses(text: str) -> None:
    def note(secret: str) -> str:
        if "${" not in secret:
            _remember_unless_a_word(secret)
            _remember_unless_a_word(unquote(secret))
        return secret

    if "://" in text:
        replace_tokens(text, note)
        for login in USER_INFO.findall(text):
            note(login[:-1].partition(":")[2])


def remember_address(address: str) -> None:
    """Notes the password and the tokens that `address` holds, and the password that netrc has for its host."""
    _remember_in_addresses(address)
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


def with_variables_for_secrets(text: str, prefix: str) -> str:
    """For a file that others install from: each secret in an address becomes `${PREFIX_1}`, `${PREFIX_2}`, ..."""
    numbers: dict[str, int] = {}

    def variable(secret: str) -> str:
        return f"${{{prefix}_{numbers.setdefault(secret, len(numbers) + 1)}}}"

    def login(found: re.Match[str]) -> str:
        name, colon, password = found[0][:-1].partition(":")
        if VARIABLE.fullmatch(password or name) or (not colon and text.endswith("ssh://", 0, found.start())):
            return found[0]
        return f"{name}:{variable(password)}@" if password and not looks_random(name) else f"{variable(found[0])}@"

    return replace_tokens(USER_INFO.sub(login, text), variable)


def with_variables_for_arguments(words: Sequence[str]) -> list[str]:
    """For a file that is committed: a secret in a command becomes a variable that is named after its option."""
    found = []
    numbers: dict[str, int] = {}
    for before, word in zip(["", *words], words, strict=False):
        name, equals, value = word.partition("=") if "=" in word else (before * before.startswith("-"), "", word)
        if re.fullmatch(r"[\w.+-]+", name) and holds_a_secret(name, value) and not value.startswith(("--", "${")):
            variable = re.sub(r"\W", "_", name.lstrip("-")).upper()
            word = f"{name}=${{{variable}}}" if equals else f"${{{variable}}}"
        for secret in secrets_inside(word):
            word = word.replace(secret, f"${{SECRET_{numbers.setdefault(secret, len(numbers) + 1)}}}")
        found.append(with_variables_for_secrets(word, "TOKEN"))
    return found


def mask(text: str) -> str:
    """Hides the known secrets. Use it on free text alone, as a secret may also be the name of a stack or a file."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    text = AUTHORIZATION.sub(rf"\g<scheme>{MASK}", ISSUED_TOKEN.sub(MASK, text))
    return mask_addresses(NAMED_VALUE.sub(_masked_value, text))


def _masked_value(found: re.Match[str]) -> str:
    """In free text a name alone proves little, as in the source line `api_key=args.api_key`."""
    name, between, value = found.groups()
    is_option = name.startswith("--") and not (value.startswith("-") or value.isalpha())
    is_quoted = between.startswith(("'", '"')) and between.endswith(("'", '"')) and "{" not in value
    is_secret = (is_option or is_quoted or looks_random(value)) and holds_a_secret(name, value)
    return f"{name}{between}{MASK}" if is_secret else found[0]


def mask_addresses(text: str) -> str:
    return replace_tokens(USER_INFO.sub(f"{MASK}@", text), lambda _: MASK) if "://" in text else text
