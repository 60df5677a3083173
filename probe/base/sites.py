"""Where in the script a call comes from."""

from __future__ import annotations

import os
import sys
import traceback

import torch

from .imports import OUR_FOLDERS

Site = tuple[str, ...]
PASSED_OVER = tuple(os.path.join(folder, "") for folder in (*OUR_FOLDERS, os.path.dirname(torch.__file__)))


def call_site() -> Site:
    """The running lines from the outermost on, but for torch's and the probe's."""
    running = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())]
    return tuple(
        f"{os.path.basename(file)}:{line}" for file, line in reversed(running) if not file.startswith(PASSED_OVER)
    )
