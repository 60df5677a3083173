"""The supervisor and the probe's own plumbing, with real processes that need no torch."""

import os
import socket
import sys
import textwrap
from contextlib import ExitStack

import pytest

from tests.support.workspace import ROOT
from zeromatrix.base.errors import CouldNotTell
from zeromatrix.base.log import Log
from zeromatrix.kinds import checks
from zeromatrix.probing import supervise
from zeromatrix.probing.nodes import Launch, LocalRank, ThisNode

RANK = """
import ctypes, json, os, pathlib, sys, time
from zeromatrix.protocol.checks import Outcome
from probe.base.reporter import Reporter
from probe.base.stops import blaming_the_stack
reporter = Reporter(pathlib.Path.cwd())
reporter.publish(phase="train", doing="step 1")
try:
{}
except BaseException as error:
    reporter.end(error)
reporter.end()
"""


@pytest.fixture
def ranks(tmp_path, monkeypatch):
    monkeypatch.setattr(supervise, "GRACE_SECONDS", 0.5)

    def run(*bodies, timeout=60, progress=lambda doing: None):
        for state in tmp_path.glob("rank*.json"):
            state.unlink()
        with ExitStack() as running:
            processes = [
                running.enter_context(
                    LocalRank(
                        Launch(
                            [sys.executable, "-c", RANK.format(textwrap.indent(body, "    "))],
                            {**os.environ, "RANK": str(rank), "PYTHONPATH": str(ROOT)},
                            str(tmp_path),
                            str(tmp_path / f"rank{rank}.json"),
                        ),
                        Log(),
                    )
                )
                for rank, body in enumerate(bodies)
            ]
            return supervise.supervise(supervise.RunningJob(tmp_path, processes), timeout, progress)

    return run


def in_the_stack(code):
    return f"with blaming_the_stack():\n    {code}"


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("pass", "passed", ""),
        (in_the_stack("raise KeyError('lost')"), "failed", "KeyError: 'lost'"),
        (in_the_stack("raise ValueError('\\udcff')"), "failed", "ValueError"),
        (in_the_stack("sys.exit(0)"), "failed", "exit(0) called at"),
        (in_the_stack("open('/dev/full', 'wb', 0).write(b'x')"), "error", "No space left"),
        (in_the_stack("raise RuntimeError('No working C++ compiler')"), "error", "compiler"),
        ("reporter.publish(no_such_field=1)", "error", "zeromatrix itself failed at reporter.py:"),
        ("os._exit(0)", "failed", "exited with code 0 and no result (step 1)"),
        ("ctypes.string_at(0)", "failed", "crashed with SIGSEGV"),
        ("os.kill(os.getpid(), 9)", "error", "when memory runs out"),
    ],
)
def test_who_is_to_blame(ranks, body, status, words):
    ending = ranks(body)
    assert (ending.status, ending.phase) == (status, "" if status == "passed" else "train") and words in ending.error


def test_a_pass_needs_every_rank_and_the_first_cause_is_named(ranks):
    assert ranks("pass", "os._exit(0)").error.startswith("rank 1: exited")
    lost_peer = in_the_stack("raise RuntimeError('Connection closed by peer')")
    assert ranks(lost_peer, in_the_stack("1 / 0")).error.startswith("rank 1: ZeroDivisionError")


def test_a_hang_names_the_slowest_rank(ranks):
    ending = ranks("reporter.publish(doing='step 2'); time.sleep(99)", "time.sleep(99)", timeout=5)
    assert (ending.status, ending.orderly) == ("failed", False) and "after 5 s (step 1)" in ending.error


def answering(outcome):
    return f"reporter.publish(item='numerics', checks={{'numerics': Outcome({outcome})}})"


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (answering("'passed', 0.02"), ("passed", 0.02, "")),
        (answering("'failed', 0.9"), ("failed", 0.9, "numerics")),
        (answering("'skipped'"), ("skipped", None, "")),
        ("reporter.publish(item='numerics'); ctypes.string_at(0)", ("failed", None, "train")),
    ],
)
def test_a_check_is_as_good_as_its_worst_rank(ranks, other, expected):
    (found,) = checks.read("mlp", ["numerics"], ranks(answering("'passed', 0.01"), other))
    assert (found.status, found.figure, found.phase) == expected


def test_a_build_is_named_and_does_not_use_up_the_stacks_time(ranks, monkeypatch):
    build = "reporter.publish(building='cpu_adam'); time.sleep({}); reporter.publish(building='')"
    said = set()
    assert ranks(build.format(5), timeout=4, progress=said.add).status == "passed" and "building cpu_adam" in said
    monkeypatch.setattr(supervise, "BUILD_SECONDS", 0.2)
    ending = ranks(build.format(99))
    assert ending.status == "error" and "building cpu_adam had not ended" in ending.error


def test_the_ranks_port_is_free_and_none_that_linux_gives_to_connections(monkeypatch):
    assert ThisNode().free_port() < 32_768
    with socket.create_server(("127.0.0.1", 0)) as taken, socket.socket() as spare:
        spare.bind(("", 0))
        ports = [taken.getsockname()[1], spare.getsockname()[1]]
        monkeypatch.setattr("zeromatrix.probing.nodes.RENDEZVOUS_PORTS", ports)
        with pytest.raises(CouldNotTell, match="no port"):
            ThisNode().free_port()
        spare.close()
        assert {ThisNode().free_port() for _ in range(10)} == {ports[1]}
