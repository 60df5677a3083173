"""What depends on how nox was started."""

import signal

import pytest

from tests.support.index import source_tree
from tests.support.machine import newest_versions
from tests.support.workspace import finish, wait_for


def test_nothing_runs_on_after_a_parallel_nox_is_killed(work, index):
    flag = work.folder / "running"
    index.add("torch", "1.0", code=f"import pathlib, time\npathlib.Path({str(flag)!r}).touch()\ntime.sleep(120)")
    work.matrix({"one": ["torch"]}, stages=[2, 3])
    running = work.start("-j", "2", module="nox")
    wait_for(flag.exists)
    running.kill()
    finish(running, -signal.SIGKILL)
    wait_for(lambda: not work.processes(), 30)


@pytest.mark.parametrize("options", [[], ["-j", "2"]], ids=["alone", "parallel"])
def test_a_path_is_relative_to_where_nox_was_started(work, index, options):
    index.add("torch", "1.0")
    work.matrix({"one": ["torch"]})
    for name in ("matrix.yaml", "noxfile.py"):
        work.write(f"sub/{name}", (work.folder / name).read_text())
        (work.folder / name).unlink()
    source_tree(work.folder / "lib", "lib", "1.0")
    source_tree(work.folder / "sub/lib", "lib", "666")
    out = work.nox("-f", "sub/noxfile.py", *options, "--", "--with", "./lib", expect=1).out
    assert newest_versions() == {"torch": "1.0", "lib": "1.0"}
    assert "zeromatrix --matrix sub/matrix.yaml compare" in out


def test_a_session_named_in_a_cluster_of_options_is_required_in_ci(work):
    work.matrix({"one": ["torch"]}, "xpu")
    work.nox("-vsxpu-zero2", "-j", "2", env={"CI": "true"}, expect=1)
    assert "no xpu device" in work.row()["error"]
