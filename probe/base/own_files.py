"""Where the probe's own code lies."""

from __future__ import annotations

import os

PROBE_FOLDER = os.path.dirname(os.path.dirname(__file__))


def is_the_probe(path: str) -> bool:
    return path.startswith(PROBE_FOLDER + os.sep)
