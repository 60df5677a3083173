"""A check has its own time and memory, and what it lacks of them is never the stack's fault."""

import collections
import itertools
import types

import pytest

from tests.quick.test_supervisor import ranks
from zeromatrix.kinds import checks
from zeromatrix.probing import supervise

__all__ = ["ranks"]
EXPORTING = "reporter.publish(item='export', doing='checking export')\n"


def test_each_part_of_a_check_has_the_whole_timeout(ranks, monkeypatch, tmp_path):
    """The clock moves only as the rank comes to its next part: four parts take 160 s of a limit of 60 s."""
    clock, seen = types.SimpleNamespace(now=0, sleep=lambda _: None), []
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(supervise, "time", clock)

    def progress(doing):
        if doing.startswith("checking") and seen.count(doing) == 1:
            clock.now += 40
        elif seen.count(doing) == 2:
            (tmp_path / doing).touch()
        seen.append(doing)

    parts = """
for part in range(4):
    reporter.publish(item="export", doing=f"checking export as {part}")
    while not os.path.exists(reporter.state.doing):
        time.sleep(0.01)
"""
    assert ranks(parts, timeout=60, progress=progress).status == "passed" and clock.now == 160


def test_a_check_that_hangs_neither_passes_nor_fails(ranks, monkeypatch):
    seconds, seen = itertools.count(step=10), []
    clock = types.SimpleNamespace(monotonic=lambda: next(seconds) if "checking export" in seen else 0)
    clock.sleep = lambda _: None
    monkeypatch.setattr(supervise, "time", clock)
    ending = ranks(f"{EXPORTING}time.sleep(600)", progress=seen.append)
    assert ending.status == "error" and "timed out after 60 s (checking export)" in ending.error
    assert [check.status for check in checks.read("mlp", ["export"], ending)] == ["error"]


@pytest.mark.parametrize(
    ("last_words", "status"),
    [
        ("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE)", "error"),
        ("terminate called: PT_DEVMEM Allocation failed for size::1024", "error"),
        ("double free or corruption", "failed"),
    ],
)
def test_a_rank_that_a_checks_cost_aborts_is_an_error(ranks, last_words, status):
    assert ranks(f"{EXPORTING}print({last_words!r}, flush=True); os.abort()").status == status


@pytest.mark.parametrize(("sign", "status"), [("print(part, flush=True)", "passed"), ("pass", "failed")])
def test_the_clock_starts_again_at_output_before_the_first_step(ranks, monkeypatch, tmp_path, sign, status):
    """Each of four parts of a download takes 40 s of a limit of 60 s."""
    clock, polls = types.SimpleNamespace(now=0, sleep=lambda _: None), collections.Counter()
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(supervise, "time", clock)

    def progress(_):
        for begun in list(tmp_path.glob("begun-*")):
            polls[begun] += 1
            if polls[begun] == 20:  # by now its line has been read
                clock.now += 40
            elif polls[begun] == 22:
                begun.rename(tmp_path / begun.name.replace("begun", "done"))

    parts = f"""
from zeromatrix.protocol.adaptations import Obstacles
reporter.publish(obstacles=Obstacles(script_has_started=True))
for part in range(4):
    {sign}
    open(f"begun-{{part}}", "w").close()
    while not os.path.exists(f"done-{{part}}"):
        time.sleep(0.01)
"""
    assert ranks(parts, timeout=60, progress=progress).status == status
