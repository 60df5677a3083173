"""Watches Dynamo at work. Its own counter misses some breaks and counts others three times."""

from __future__ import annotations

import functools
import inspect
import os
import re
import sys
import time
import traceback
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Callable

import torch

from ..base.own_files import PROBE_FOLDER
from ..base.releases import not_supported
from ..base.stops import NotMeasured, describe
from .breaks import Event

RECOMPILE_LIMIT = 100
# The probe's wrappers lie between a script and what it calls. They must add no graph and no break.
WATCHING = tuple(
    os.path.join(PROBE_FOLDER, start)
    for start in (
        "audit",
        "base",
        "ending",
        "engines",
        "features/driving",
        "handover",
        "inspection",
        "scripts",
        "trace",
    )
)
# A frame without tensor work is passed over, not given up.
EMPTY_FRAME = ("no content in function call", "No ops traced")
# For these Dynamo names the place where it cut the graph; the cause is in the exception before it.
INDIRECT = ("step_unsupported", "store_attr", "comprehension_graph_break")
# The files of each package that only lead to the model's own code. ZeRO-3 puts its linear.py in place of torch's.
PLUMBING = {
    "deepspeed": r"runtime/(?!zero/linear\.py)|utils/",
    "torch": r"nn/modules/module\.py|_functorch/|_dynamo/|autograd/",
}


@dataclass
class _Attempt:
    """What happened while Dynamo converted one frame."""

    code: Any
    unsupported: BaseException | None = None
    cut: Event | None = None
    skip: Event | None = None
    recompile: Event | None = None


@dataclass
class DynamoRecorder:
    events: Counter[Event] = field(default_factory=Counter)
    frames: int = 0
    traces: int = 0
    model_graphs: int = 0
    seconds: float = 0.0
    fault: str = ""
    backend_error: str = ""
    _attempts: list[_Attempt] = field(default_factory=list)

    def install(self) -> None:
        try:
            self._install()
        except (AttributeError, ImportError) as error:
            raise unreadable(str(error)) from error

    def _install(self) -> None:
        from torch._dynamo import convert_frame as convert
        from torch._dynamo import exc, guards
        from torch._dynamo import output_graph as graph

        # What tells Dynamo to run a frame as it is, and still to compile those that it calls.
        self._passed_over = getattr(convert, "ConvertFrameReturn", lambda: None)
        if hasattr(guards, "profile_guard_manager"):
            # Only for a line in its debug log, Dynamo would flush the processor's cache after every frame.
            guards.profile_guard_manager = lambda *args: 0.0
        if hasattr(convert, "ConvertFrameAssert"):
            convert.ConvertFrameAssert.__call__ = self._around_frame(convert.ConvertFrameAssert.__call__, 1)
        else:
            make = convert.convert_frame_assert
            convert.convert_frame_assert = lambda *args, **kwargs: self._around_frame(make(*args, **kwargs), 0)
        reasons = "get_and_maybe_log_recompilation_reason"
        self._after(convert, reasons if hasattr(convert, reasons) else reasons + "s", self._on_recompile)
        self._after(graph.OutputGraph, "__init__", self._on_trace)
        self._after(graph.OutputGraph, "compile_subgraph", self._on_cut)
        self._after(graph.OutputGraph, "call_user_compiler", self._on_compiled)
        self._after(exc.Unsupported, "__init__", self._on_unsupported)
        self._after(exc.SkipFrame, "__init__", self._on_skip)

    def _after(self, owner: Any, name: str, note: Callable[[_Attempt, Any, Any], None]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if self._attempts:
                try:
                    note(self._attempts[-1], args[0], result)
                except (AttributeError, LookupError, TypeError) as error:
                    self.fault = f"{name}: {error}"  # raising here would look like a fault of Dynamo's
            return result

        setattr(owner, name, watched)

    def _around_frame(self, convert: Callable[..., Any], frame_position: int) -> Callable[..., Any]:
        @functools.wraps(convert)
        def watched(*args: Any, **kwargs: Any) -> Any:
            code = getattr(args[frame_position], "f_code", None)
            if code is None:
                self.fault = "the frame converter takes no frame"
                return convert(*args, **kwargs)
            if code.co_filename.startswith(WATCHING):
                return self._passed_over()
            self.frames += 1
            attempt = _Attempt(code)
            self._attempts.append(attempt)
            start = time.perf_counter()
            try:
                return convert(*args, **kwargs)
            except Exception as error:
                # Dynamo swallows this and runs the frame uncompiled, or else training fails.
                # It never starts on a generator's frame, and the caller's break is on record.
                if not code.co_flags & inspect.CO_GENERATOR:
                    attempt.skip = _event("skipped_frame", attempt, _first_cause(error))
                if isinstance(error, torch._dynamo.exc.BackendCompilerFailed):
                    self.backend_error = self.backend_error or describe(getattr(error, "inner_exception", error))
                raise
            finally:
                self._attempts.pop()
                self.seconds += time.perf_counter() - start
                self.events.update(event for event in (attempt.skip or attempt.cut, attempt.recompile) if event)

        return watched

    def _on_trace(self, attempt: _Attempt, graph: Any, _: Any) -> None:
        self.traces += 1
        attempt.cut = None  # a restarted analysis cuts again

    def _on_compiled(self, attempt: _Attempt, graph: Any, _: Any) -> None:
        calls = [node for node in graph.graph.nodes if node.op.startswith("call")]
        files = {file for node in calls for file in re.findall(r'File "(.*?)"', node.stack_trace or "")}
        # A model of nothing but torch.nn's modules has no line of anyone's code.
        self.model_graphs += not all(map(_is_plumbing, files)) if files else bool(calls)

    def _on_unsupported(self, attempt: _Attempt, error: BaseException, _: Any) -> None:
        attempt.unsupported = error

    def _on_cut(self, attempt: _Attempt, graph: Any, _: Any) -> None:
        cause = graph.compile_subgraph_reason
        if not cause.graph_break:
            return
        attempt.cut = _located("break", attempt, cause.user_stack, cause.reason)
        if attempt.unsupported is not None:
            fuller = _event("break", attempt, _first_cause(attempt.unsupported))
            if cause.reason in INDIRECT or fuller[:4] == attempt.cut[:4]:
                attempt.cut = fuller

    def _on_skip(self, attempt: _Attempt, skip: BaseException, _: Any) -> None:
        if any(words in str(skip) for words in EMPTY_FRAME):
            return
        here = _located("skipped_frame", attempt, torch._guards.TracingContext.extract_stack(), str(skip))
        handling = sys.exc_info()[1]
        if handling is not None and handling is attempt.unsupported:
            here = _event("skipped_frame", attempt, _first_cause(handling))
        attempt.skip = here

    def _on_recompile(self, attempt: _Attempt, _: Any, reasons: list[str]) -> None:
        attempt.recompile = _located("recompile", attempt, [], reasons[0] if reasons else "a guard failed")


def raise_recompile_limit() -> None:
    """For a module, as DeepSpeed's own compile job does. A script keeps the limit that it really has."""
    config = torch._dynamo.config
    setattr(config, "recompile_limit" if hasattr(config, "recompile_limit") else "cache_size_limit", RECOMPILE_LIMIT)


def _is_plumbing(path: str) -> bool:
    for package, pattern in PLUMBING.items():
        folder = os.path.join(os.path.dirname(getattr(sys.modules.get(package), "__file__", None) or "/none/x"), "")
        if path.startswith(folder):
            return re.match(pattern, path[len(folder) :]) is not None
    return False


def _first_cause(error: BaseException) -> BaseException:
    """Newer torch wraps the real break in "graph break in loop" and the like."""
    while getattr(error.__cause__, "real_stack", None):
        assert error.__cause__ is not None
        error = error.__cause__
    return error


def _event(kind: str, attempt: _Attempt, error: BaseException) -> Event:
    return _located(kind, attempt, getattr(error, "real_stack", None), getattr(error, "msg", None) or str(error))


def _located(kind: str, attempt: _Attempt, stack: Any, reason: str) -> Event:
    stack = [frame for frame in stack or [] if not frame.filename.startswith(WATCHING)]
    # Dynamo's own stack has the frames that it has inlined, and Python's those that are running.
    inlined = [(frame.filename, frame.lineno) for frame in reversed(stack)]
    running = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())]
    callers = (*inlined, *running)
    if stack:
        return Event(kind, stack[-1].filename, stack[-1].name, stack[-1].lineno, str(reason), callers)
    code = attempt.code
    return Event(kind, code.co_filename, code.co_name, code.co_firstlineno, str(reason), callers)


def unreadable(detail: str) -> NotMeasured:
    return NotMeasured(not_supported("torch", f"Dynamo's internals can't be read: {detail}"))


def own_counts() -> dict[str, int]:
    try:
        counters = torch._dynamo.utils.counters
        return {"dynamo_breaks": sum(counters["graph_break"].values()), "graphs": counters["stats"]["unique_graphs"]}
    except (AttributeError, KeyError) as error:
        raise unreadable(str(error)) from error
