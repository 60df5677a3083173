"""All that zeromatrix takes from pip's private modules. pyproject.toml bounds pip to the releases that are tested."""

import importlib
from importlib import metadata
from optparse import Values
from typing import Any, NamedTuple

from zeromatrix.base.errors import CouldNotTell


class PublicIndex(NamedTuple):
    url: str
    files_host: str


def _private(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"pip._internal.{module}"), name)
    except (ImportError, AttributeError) as error:
        found = next((f"pip {each.version}" for each in metadata.distributions(name="pip")), "a Python without pip")
        advice = "install zeromatrix again, which brings a pip that it works with"
        raise CouldNotTell(f"zeromatrix can't work with {found}: it lacks {module}.{name}; {advice}") from error


def parse_line(line: str) -> tuple[str, Values]:
    """The requirement and the options on one line of a requirements file. Raises ValueError with the cause."""
    refusal = _private("req.req_file", "OptionParsingError")
    try:
        requirement, options = _private("req.req_file", "get_line_parser")(None)(line)
    except refusal as error:
        raise ValueError(error.msg.strip().splitlines()[-1].rpartition("error: ")[2]) from None
    return requirement, options


def public_index() -> PublicIndex:
    """uv has the same default, and no way to ask for it."""
    index = _private("models.index", "PyPI")
    return PublicIndex(index.simple_url, index.file_storage_domain)
