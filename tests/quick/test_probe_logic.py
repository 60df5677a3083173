"""The parts of the probe that need no torch."""

import sysconfig
from collections import Counter
from pathlib import Path

import pytest

from probe.base import stops
from probe.compiling import breaks
from tests.support.workspace import ROOT
from zeromatrix.protocol.checks import CHECKS
from zeromatrix.protocol.jobs import Device, Job, OpsJob

PLACES = breaks.Places(Path("/project"), Path("/project/models/mine.py"))


def test_a_job_survives_its_file():
    job = OpsJob("ops", Device("cpu", "cpu", ["gloo"], [], False), 1, op="cpu_adam")
    assert Job.loads(job.dumps()) == job


def test_the_table_of_checks_and_their_files_agree():
    assert {path.stem for path in (ROOT / "probe/checks").glob("[!_]*.py")} == set(CHECKS)


@pytest.mark.parametrize(
    ("reason", "line"),
    [
        ("0/1: guard failed on <Foo at 0x7f00deadbeef>  # /a/b.py:3", "guard failed on <Foo>"),
        (
            "Failed to trace\n  Hint: x\n  Developer debug context: call_method print\n",
            "Failed to trace: call_method print",
        ),
        ("id 140000000000123 in /home/me/lib/file.py", "id <id> in file.py"),
        ("", "no reason given"),
    ],
)
def test_a_reason_is_the_same_on_every_machine(reason, line):
    assert breaks.one_line(reason) == line


@pytest.mark.parametrize(
    ("path", "located"),
    [
        ("/project/models/mine.py", ("user", "models/mine.py")),
        ("/project/.venv/lib/site-packages/peft/lora.py", ("other", "peft/lora.py")),
        (f"{sysconfig.get_path('stdlib')}/copy.py", ("other", "copy.py")),
        ("<eval_with_key>.12", ("other", "<eval_with_key>")),
        ("/elsewhere/x.py", ("other", "x.py")),
    ],
)
def test_whose_file_it_is(path, located):
    assert breaks.locate(path, PLACES) == located


def test_a_resumed_frame_counts_as_its_function():
    names = ("forward", "torch_dynamo_resume_in_forward_at_3", "<resume in <resume in forward>>")
    events = Counter({breaks.Event("break", "/project/a.py", name, 3, "print"): 2 for name in names})
    assert [(line.function, line.count) for line in breaks.lines(events, PLACES)] == [("forward", 6)]


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (RuntimeError("backend='x' raised:\n  Boom\nmore"), "RuntimeError: backend='x' raised: Boom"),
        (ValueError("first\nsecond"), "ValueError: first"),
        (AssertionError(), "AssertionError: at test_probe_logic.py:"),
    ],
)
def test_an_exception_on_one_line(error, line):
    with pytest.raises(stops.StackFailed) as raised, stops.blaming_the_stack():
        raise error
    assert str(raised.value).startswith(line)
