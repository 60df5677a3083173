"""Learns the secrets in a file that a script has read, such as `.env`, as the script may print them."""

import contextlib
import io
import re
from pathlib import Path

from dotenv.parser import parse_stream

from zeromatrix.base.errors import UsageError
from zeromatrix.base.files import read_user_text
from zeromatrix.base.secrets import remember_setting

LONGEST_MB = 1
# A line of JSON, YAML, TOML or an INI file, and a password in .netrc.
SETTING = re.compile(r"""([\w.-]+)["']?[ \t]*[:=][ \t]*(?:"([^"\n]*)"|'([^'\n]*)'|(\S+))|(password)\s+(\S+)""")


def remember_file(path: Path) -> None:
    with contextlib.suppress(UsageError):  # it is gone, large or no text
        text = read_user_text(path, LONGEST_MB)
        for binding in parse_stream(io.StringIO(text)):
            remember_setting(binding.key or "", binding.value or "")
        for match in SETTING.finditer(text):
            name, *values = filter(None, match.groups())
            remember_setting(name, "".join(values))
        if len(text.split()) == 1 and "=" not in text.rstrip("=\n"):  # the file is the secret
            remember_setting(path.name, text.strip())
