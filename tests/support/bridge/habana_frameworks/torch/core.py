from . import hpu  # noqa: F401
