"""Imports the stack once, and then forks the ranks of one job after another. It never runs a workload itself."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import inspect
import json
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

from zeromatrix.protocol.jobs import LONGEST_MESSAGE, ForkServerJob

from ..base.imports import cache_own_bytecode, is_the_users
from ..base.reporter import Reporter
from ..base.stops import NotMeasured
from ..main import main
from ..stack.importing import import_stack

PR_SET_PDEATHSIG = 1
# A thread that has been joined may still be listed for a moment.
THREAD_EXIT_SECONDS = 0.5
# The one switch for this that every torch from 2.3 on has.
NO_EARLY_WORKERS = "TORCH_TNT_IN_USE"
NO_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")


def run(job: ForkServerJob, reporter: Reporter) -> None:
    started = time.time()
    with _without_triton_workers():
        import_stack(job, reporter)
        importlib.import_module("torch._dynamo")
        reporter.publish(doing="importing the compiler")
        _load_compiler(job.backend)
        with contextlib.suppress(Exception):  # it only saves time, and a rank that needs it will say what is wrong
            importlib.import_module("..scripts.watch", __package__)
        cache_own_bytecode()
        inspect.getmodule(inspect.currentframe())  # its first call resolves the path of every module
    if obstacle := _why_not_to_fork(started):
        raise NotMeasured(obstacle)
    channel = socket.socket(fileno=job.channel)
    channel.set_inheritable(False)

    def tell(**news: Any) -> None:
        channel.send(json.dumps(news).encode())

    tell(pid=os.getpid())
    running = set()
    while True:
        message, outputs, *_ = socket.recv_fds(channel, LONGEST_MESSAGE, 1)
        if not message:
            os._exit(0)
        order = json.loads(message)
        pid = os.fork()
        if pid == 0:
            channel.close()
            _become_rank(order["job"], order["place"], outputs[0])
        os.close(outputs[0])
        running.add(pid)
        tell(pid=pid)
        while order["is_last"] and running:
            pid, status = os.wait()
            running.discard(pid)
            tell(pid=pid, code=os.waitstatus_to_exitcode(status))


@contextlib.contextmanager
def _without_triton_workers() -> Iterator[None]:
    """As it is imported, Inductor would start them, and a thread that talks to them. It starts them later if needed."""
    was_set = NO_EARLY_WORKERS in os.environ
    os.environ.setdefault(NO_EARLY_WORKERS, "1")
    yield
    if not was_set:
        del os.environ[NO_EARLY_WORKERS]


def _load_compiler(backend: str) -> None:
    """What every row would load before it traces anything. Newer DeepSpeed loads Inductor even with no backend."""
    if backend != "inductor":
        importlib.import_module("torch._inductor.compile_fx")
        return
    # In full before the thread starts, as that needs it.
    vectors = importlib.import_module("torch._inductor.codecache")
    vectors = sys.modules.get("torch._inductor.cpu_vec_isa", vectors)
    with ThreadPoolExecutor() as beside:
        # It waits for a process for each vector instruction set, to see which of them work here.
        found = beside.submit(vectors.valid_vec_isa_list)
        for name in ("compile_fx", "codegen.cpp"):
            importlib.import_module(f"torch._inductor.{name}")
    found.result()


def _why_not_to_fork(started: float) -> str:
    """A fork has none of its parent's other threads, and a device's runtime doesn't survive it."""
    deadline = time.monotonic() + THREAD_EXIT_SECONDS
    while len(os.listdir("/proc/self/task")) > 1:
        if time.monotonic() > deadline:
            return "the import started a thread"
        time.sleep(0.005)
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # the listing's own descriptor
            target = os.readlink(f"/proc/self/fd/{name}")
            if target.startswith("/dev/") and target not in NO_DEVICES:
                return f"the import opened {target}"
    for module in list(sys.modules.values()):
        # A row must record the user's files as it reads them. A file that the import wrote itself is none of those.
        path = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(path, str) and is_the_users(path) and os.path.isfile(path) and os.path.getmtime(path) < started:
            return f"the import read {path}"
    return ""


def _become_rank(job_file: str, place: dict[str, str], output: int) -> NoReturn:
    os.setsid()
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    os.close(output)
    os.environ.update(place)
    main(job_file)
