"""Utilities that need neither torch nor a stack: reporting, blame and patching."""
