"""Launchers that start their ranks from a function, such as mp.spawn.

Each of the probe's ranks runs the script as their parent would, and at the launcher calls the function itself.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import pickle
import re
import runpy
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Callable, NamedTuple

from zeromatrix.protocol.changes import RESUMED
from zeromatrix.protocol.jobs import ScriptJob

from ..base import rank_variables
from ..base.meetings import Meetings
from ..base.patching import when_imported, wrap_everywhere
from ..base.reporter import Reporter

# The names under which a function takes the number of its ranks.
COUNT_OF_RANKS = re.compile(r"world.*|size|ws?|n(um)?_?(procs?|processes|gpus?|devices|ranks).*", re.IGNORECASE)
# In the job's folder.
MEETING = "launched"


class Launch(NamedTuple):
    """A launcher's call: `function` would be called with `arguments` in each of `ranks` processes."""

    launcher: str
    function: Any
    arguments: Sequence[Any]
    ranks: int
    forks: bool

    @property
    def passes_the_rank(self) -> bool:
        return self.launcher == "mp.spawn"


def follow(on_launch: Callable[[Launch], Any], is_wanted: Callable[[], bool]) -> None:
    def replacing(read: Callable[[dict[str, Any]], Launch], launch: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(launch).bind(*args, **kwargs)
        given.apply_defaults()
        is_a_function = callable(next(value for name, value in given.arguments.items() if name != "config"))
        if is_a_function and is_wanted() and (found := read(given.arguments)).ranks:
            return on_launch(found)
        return launch(*args, **kwargs)

    for module, name, read in (
        ("torch.multiprocessing.spawn", "start_processes", _of_spawn),
        ("torch.distributed.launcher.api", "launch_agent", _of_elastic_launch),
        ("accelerate.launchers", "notebook_launcher", _of_accelerate),
        ("accelerate.launchers", "debug_launcher", _of_accelerate),
    ):
        when_imported(module, functools.partial(wrap_everywhere, name=name, wrapper=functools.partial(replacing, read)))


def _of_spawn(given: dict[str, Any]) -> Launch:
    return Launch("mp.spawn", given["fn"], given["args"], given["nprocs"], forks=given["start_method"] == "fork")


def _of_elastic_launch(given: dict[str, Any]) -> Launch:
    config, function = given["config"], given["entrypoint"]
    is_torchrun = getattr(function, "__name__", "") == "run_script_path"
    ranks = 0 if is_torchrun else config.nproc_per_node * config.max_nodes
    return Launch("elastic_launch", function, given["args"], ranks, forks=config.start_method == "fork")


def _of_accelerate(given: dict[str, Any]) -> Launch:
    ranks = (given["num_processes"] or 0) * given.get("num_nodes", 1)
    function = given["function"]
    if precision := given.get("mixed_precision"):
        function = functools.partial(_in_precision, precision, function)
    return Launch("accelerate's launcher", function, given["args"], ranks if ranks > 1 else 0, forks=True)


def _in_precision(precision: str, function: Any, /, *args: Any) -> Any:
    os.environ.setdefault("ACCELERATE_MIXED_PRECISION", precision)
    return function(*args)


class _Joined:
    """What mp.spawn gives a parent that doesn't wait."""

    def join(self, *_: Any, **__: Any) -> bool:
        return True

    def pids(self) -> list[int]:
        return []


def as_this_rank(job: ScriptJob, reporter: Reporter, launch: Launch) -> Any:
    """Only the first rank goes on with what the parent does afterwards."""
    from ..trace.randomness import seed_script

    rank_variables.restore()
    when_imported(
        "torch.distributed.distributed_c10d",
        lambda module: wrap_everywhere(module, "init_process_group", functools.partial(_joining, job, reporter)),
    )
    function, arguments = launch.function, launch.arguments
    if not launch.forks:
        seed_script(reporter.rank, is_resumed=RESUMED in job.changes)
        function, arguments = _as_a_new_process_gets_them(function, arguments, reporter, job.ranks)
    leading = [reporter.rank] if launch.passes_the_rank else []
    result = function(*_for_so_many_ranks(function, [*leading, *arguments], launch, job.ranks))
    if reporter.rank:
        raise SystemExit
    return _Joined() if launch.passes_the_rank else {0: result}


def _as_a_new_process_gets_them(
    function: Any, arguments: Sequence[Any], reporter: Reporter, ranks: int
) -> tuple[Any, Any]:
    """From the one parent, and after the script's top level has run again, which may set a seed."""
    pickled = b""
    with contextlib.suppress(RuntimeError, TypeError, AttributeError, pickle.PicklingError):  # as for a queue
        pickled = b"" if reporter.rank else pickle.dumps((function, arguments))
    pickled = bytes.fromhex(Meetings(reporter.folder / MEETING, reporter.rank, ranks).gather(pickled.hex())[0])
    parent, again = sys.modules["__main__"], ModuleType("__mp_main__")
    if spec := getattr(parent, "__spec__", None):
        vars(again).update(runpy.run_module(spec.name, run_name=again.__name__, alter_sys=True))
    else:
        vars(again).update(runpy.run_path(str(parent.__file__), run_name=again.__name__))
    if not pickled:
        return function, arguments
    sys.modules["__main__"] = sys.modules[again.__name__] = again
    return pickle.loads(pickled)


def _for_so_many_ranks(function: Any, arguments: list[Any], launch: Launch, ranks: int) -> list[Any]:
    names = list(inspect.signature(function).parameters)
    return [
        ranks if type(value) is int and value == launch.ranks and COUNT_OF_RANKS.fullmatch(name) else value
        for name, value in zip([*names, *[""] * len(arguments)], arguments)
    ]


def _joining(job: ScriptJob, reporter: Reporter, start: Any, /, *args: Any, **kwargs: Any) -> None:
    """At the job's own address, as the script's may be taken, or differ in each rank's copy of the parent."""
    given = inspect.signature(start).bind(*args, **kwargs).arguments
    if (stated := given.get("world_size", -1)) not in (-1, job.ranks):
        reporter.abort(
            f"the script keeps its {stated} ranks in a way that can't be changed to {job.ranks}; pass "
            f"--ranks {stated}, or give its function their number as an argument named world_size"
        )
    rank_variables.restore()
    start(**{**given, "init_method": "env://", "store": None})
