"""Tells the files that zeromatrix wrote from the user's own, by their content, so that they can be copied around.

A file that can hold a comment ends in a checksum, which an edit or a new name breaks. The tables, the badges and the
files of releases without that checksum are known by their form.
"""

import html
import re
from pathlib import Path

from zeromatrix.base.files import digest
from zeromatrix.base.secrets import mask_addresses
from zeromatrix.model.accelerators import ACCELERATORS

COMMENTS = {".html": "<!-- {} -->", ".md": "<!-- {} -->", ".xml": "<!-- {} -->", ".py": "# {}", ".txt": "# {}"}
SIGNATURE = re.compile(r"^(?:<!--|#) Written by zeromatrix, checksum ([0-9a-f]{16})(?: -->)?$", re.MULTILINE)
UNSIGNED_FORMS = {
    "index.html": r"<!doctype html>\n.*<title>ZeRO \+ torch\.compile matrix</title>",
    "matrix.md": r"## ZeRO \+ torch\.compile\n\n(\| stack \| workload \||Nothing has run yet)",
    "junit.xml": r'(<\?xml[^>]*>\s*)?<testsuites [^>]*name="zeromatrix"',
    "upgrade.html": r"\s*<!doctype html>\n.*\. zeromatrix wrote this page on \d",
    "upgrade.md": r"## Verdict: (go|no-go|could-not-tell) from .*\n### Training: ",
}
# Columns are only ever added at the end. These tables have grown; this is how many columns each began with.
FIRST_COLUMN_COUNTS = {"matrix.csv": 31, "suites.csv": 15, "breaks.csv": 11, "checks.csv": 9, "steps.csv": 12}
BADGE_NAME = re.compile(rf"({'|'.join(ACCELERATORS)})-.+\.(svg|json)")
BADGE_START = re.compile(
    r'(<svg xmlns="http://www.w3.org/2000/svg" width="\d+" height="20" role="img" aria-label="|'
    r'\{"schemaVersion": 1, "label": ")'
    r'((?:ZeRO-\d|DDP|FSDP2) graph breaks|(?:DeepSpeed|DDP|FSDP2) \w+)(: |", "message": )'
)
PINS_IN_PAGE = re.compile(r"<summary>upgrade-requirements\.txt</summary><pre>(.*?)</pre>", re.DOTALL)


def signed(path: Path, text: str) -> str:
    """`text` as it is to be stored under that name."""
    if path.suffix not in COMMENTS:
        return text
    text = text.encode(errors="backslashreplace").decode().rstrip("\n") + "\n"
    return text + COMMENTS[path.suffix].format(f"Written by zeromatrix, checksum {_checksum(path, text)}") + "\n"


def _checksum(path: Path, text: str) -> str:
    return digest([path.name, text.split()])  # git and editors may change line ends


def read(path: Path) -> str | None:
    """None for what zeromatrix never writes: a link, a folder, or a file that is not UTF-8 text."""
    try:
        return path.read_text("utf-8") if path.is_file() and not path.is_symlink() else None
    except (OSError, UnicodeDecodeError):
        return None


def is_ours(path: Path, name: str, present: str = "") -> bool:
    """Whether `path` holds a version of the derived file `name`, whose text is now to be `present`."""
    text = read(path)
    if text is None:
        return False
    if signature := SIGNATURE.search(text):
        return signature[1] == _checksum(path, text.replace(signature[0], ""))
    if name.endswith(".csv"):
        found, columns = (each.partition("\n")[0].split(",") for each in (text, present))
        return found == columns[: max(len(found), FIRST_COLUMN_COUNTS.get(name, len(columns)))]
    if name.startswith("badges/"):
        return bool(BADGE_NAME.fullmatch(path.name) and BADGE_START.match(text))
    if name.endswith(".txt"):
        return _is_quoted_by_its_page(path, text)
    return name in UNSIGNED_FORMS and re.match(UNSIGNED_FORMS[name], text, re.DOTALL) is not None


def _is_quoted_by_its_page(pins: Path, text: str) -> bool:
    """Unsigned pins look like any requirements file, but the page that was written with them holds them whole."""
    quoted = PINS_IN_PAGE.search(read(pins.with_name("upgrade.html")) or "")
    return quoted is not None and mask_addresses(html.unescape(quoted[1])) == mask_addresses(text)
