"""What a secret looks like: by the name that it is given, by its own form, or by its place in an address."""

import itertools
import os
import re
from collections.abc import Callable

# These always name a secret. A name that only ends in `token` or `key`, such as eos_token or text_key, often doesn't.
SURE_NAME = re.compile(
    r"(^|_)(password|passwd|passphrase|secret|credentials?|authorization|cookie|apikey|pat|webhook(_url)?|dsn"
    r"|(api|access|secret|private|license|account|wandb|comet)_?key"
    r"|(api|access|auth|bearer|refresh|session|security|private|job|hub|hf|gh|github|gitlab|wandb)_?token)(_?\d+)?$"
    r"|^token$|password$"
)
LIKELY_NAME = re.compile(r"(token|key|(^|_)(pass|pwd|auth|sig|signature))s?(_?\d+)?$|secret")
# In an address, these say no more than that the value opens it.
QUERY_NAME = re.compile(r"(token|key|(^|_)(pass|pwd|auth|sig|signature|jwt|hmac))$")
# As Hugging Face, GitHub, GitLab, OpenAI, Weights & Biases, Slack and AWS issue them, and a JSON web token.
ISSUED_TOKEN = re.compile(
    r"\b(?:(?:hf|gh[pousr])_[A-Za-z0-9]{30,}|(?:github_pat_|glpat-|sk-proj-|wandb_v1_|xox[abp]-)[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]+)\b"
)
# The value of an HTTP header, wherever it is shown.
AUTHORIZATION = re.compile(
    r"""(?P<scheme>authorization["']?[:=,] ?["']?(?:bearer|basic|token|apikey) )(?P<secret>[\w.~+/=-]{4,})""",
    re.IGNORECASE,
)
# `"name": "value"` in JSON or a Python dict, `Name: value` in a header, and `name=value` in a list of settings.
INNER_SETTING = re.compile(
    r"""(?P<name>[\w.-]+)\\?["']?\s*[:=]\s*(?:\\?["'](?P<quoted>(?:[^"'\\]|\\[^"'])*)|(?=(?P<bare>[^\s"',;&}\]]+)))"""
)
SCHEME = re.compile(r"(bearer|basic|token|apikey)( |$)", re.IGNORECASE)
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
ADDRESS = re.compile(r"(?<=://)([^/\s\"'<>?#]+)([^\s\"'<>`?#]*)(\?[^\s\"'<>`#]*)?")
BEFORE_A_TOKEN = ("t", "token", "tokens", "priv", "auth", "key", "secret")
# The hash of a commit or of a file's content is a name, but an index's address has no use for one.
HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{60,}")
SENTENCE_END = ".,:;)]\\"


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")


def looks_random(value: str) -> bool:
    """Unlike Meta-Llama-3-8B-Instruct, manylinux2014 or conversation_history."""
    for word in re.findall(r"[A-Za-z0-9]{10,}", value):
        changes = sum(one.isdigit() != other.isdigit() for one, other in itertools.pairwise(word))
        odd_capitals = len(re.findall(r"[a-z][A-Z](?![a-z]{2})", word))
        if changes >= 4 or odd_capitals >= 3 or (changes and len(word) >= 16 and not re.search("[A-Z][a-z]{4}", word)):
            return True
    return bool(UUID.search(value) or re.search(r"(?i)(secret|token(?!iz)).{0,40}\d{3}", value))


def holds_a_secret(name: str, value: str) -> bool:
    """Whether an option, a variable or a setting of that name has one as its value."""
    if "${" in value or value.lower() in ("true", "false", "none", "null", "auto"):
        return False
    if SURE_NAME.search(_plain(name)):
        return not os.path.exists(value)
    is_long_word = re.fullmatch(r"[\w.~+/=-]{16,}", value) and re.search(r"\d", value) and not value.isdigit()
    is_token = looks_random(value) or is_long_word or (name.isupper() and len(value) >= 16)
    return bool(LIKELY_NAME.search(_plain(name)) and is_token and not os.path.exists(value))


def secrets_inside(word: str) -> list[str]:
    """Those in one argument that has settings of its own, such as a header or JSON."""
    secrets = [found["secret"] for found in AUTHORIZATION.finditer(word)]
    secrets += re.findall(r"(?i)\bbearer ([\w.~+/=-]{8,})", word)
    for found in INNER_SETTING.finditer(ADDRESS.sub("", word)):
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", found["name"])  # as in accessToken
        value = found["quoted"] or found["bare"] or ""
        is_the_whole_word = word.startswith(f"{found['name']}=") and found.start() == 0
        if not (is_the_whole_word or SCHEME.match(value)) and len(value) >= 4 and holds_a_secret(name, value):
            secrets.append(value)
    return secrets


def replace_tokens(text: str, replacement: Callable[[str], str]) -> str:
    """`text`, with the tokens in the path or query of each address replaced."""

    def in_path(path: str) -> str:
        parts = path.split("/")
        for at, part in enumerate(parts[1:], 1):
            is_word = re.fullmatch(r"[\w=~%-]{8,}|eyJ[\w.-]+", part)
            announced = parts[at - 1] in BEFORE_A_TOKEN and (len(part) >= 16 or re.search(r"\d", part))
            is_hash = HASH.fullmatch(part) and at > 2 and "simple" not in parts[at:]
            if is_word and (announced or (len(part) >= 12 and looks_random(part) and not is_hash)):
                parts[at] = replacement(part)
        return "/".join(parts)

    def in_query(field: re.Match[str]) -> str:
        name, value = field[1] or "", field[2].rstrip(SENTENCE_END)
        named = QUERY_NAME.search(_plain(name)) or SURE_NAME.search(_plain(name))
        if not value or "${" in value or not (named or (looks_random(value) and not _names_a_version(name))):
            return field[0]
        return name + replacement(value) + field[2][len(value) :]

    def in_address(found: re.Match[str]) -> str:
        if found.string.endswith("file://", 0, found.start()):
            return found[0]
        query = re.sub(r"(?<=[?&])((?:amp;)?[\w.-]+=)?([^&]*)", in_query, found[3] or "")
        return found[1] + in_path(found[2]) + query

    return ADDRESS.sub(in_address, text)


def _names_a_version(name: str) -> bool:
    return (
        re.search(r"(^|_)(ref|rev|revision|sha\d*|commit|version|tag|branch|date|file|filename)$", _plain(name))
        is not None
    )
