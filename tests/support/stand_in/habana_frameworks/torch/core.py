import types

from . import hpu

__all__ = ["hpu", "step_closure"]

step_closure = types.SimpleNamespace(_mark_step_if_lazy=lambda: None)
