"""Stands for the probe's protocol.py, which lies inside this package in a wheel and beside it in a checkout."""

import importlib.util
import sys
from typing import TYPE_CHECKING

from zeromatrix.base.files import probe_folder

if TYPE_CHECKING:
    from probe.protocol import *  # noqa: F403
else:
    _spec = importlib.util.spec_from_file_location(__name__, probe_folder() / "protocol.py")
    sys.modules[__name__] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[__name__])
