import os
import subprocess
import sys

import pytest

from zeromatrix.base.log import Log
from zeromatrix.environment.downloads import DownloadLog

SHOW = [
    "python",
    "-c",
    "import os, helper; print(helper.__version__, os.environ['MINE'], os.environ['DS_ACCELERATOR'])",
]


@pytest.fixture
def stacks(work, index):
    index.add("torch", "1.0", code="import os; raise ImportError(f'rank {os.environ[\"RANK\"]} in {os.getcwd()}')")
    for version in ("1.0", "2.0"):
        index.add("helper", version)
    work.matrix({"one": ["torch", "helper==1.0"], "two": ["torch"]}, env={"MINE": "yes"})
    return work


def shell(work, *words, typed="", env=None):
    command = [sys.executable, "-m", "zeromatrix", "shell", *words]
    variables = {**os.environ, "SHELL": "sh", **(env or {})}
    return subprocess.run(command, cwd=work.folder, env=variables, input=typed, capture_output=True, text=True)


def test_a_command_runs_in_the_environment_and_gives_its_exit_code(stacks):
    assert shell(stacks, "one", "--", *SHOW).stdout == "1.0 yes cpu\n"
    assert shell(stacks, "cpu-zero2(one)", "--with", "helper==2.0", "--", *SHOW).stdout == "2.0 yes cpu\n"
    assert shell(stacks, "cpu/one", typed="python -c 'import helper; exit(7)'").returncode == 7
    assert stacks.runs() == []


def test_a_failed_row_names_the_way_to_repeat_it_by_hand(stacks):
    assert "debug: zeromatrix shell 'cpu-zero2(one)'" in stacks.run("run", "cpu-zero2(one)", expect=1).out
    done = shell(stacks, "cpu-zero2(one)", "--repeat")
    assert f"ImportError: rank 0 in {stacks.folder}" in done.stderr and done.returncode == 1
    assert len(stacks.runs()) == 1


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["cpu-zero2"], "such as cpu/one or cpu/two"), (["on"], "no session"), (["one", "--", "gone"], "no program gone")],
)
def test_bad_usage(stacks, words, cause):
    assert cause in stacks.run("shell", *words, expect=2).err


def test_a_downloads_progress_is_shown(work, index):
    index.add("large", "1.0", code=f"# {os.urandom(1 << 20).hex()}")
    work.matrix({"one": ["large"]})
    assert "downloading large; 0 of 2 MiB are here" in work.run("run", "--install-only").out

    said = []
    log = DownloadLog(Log(), said.append)
    for text in (
        "Downloading torch (1.5GiB)\nDownloading triton (200.0MiB)",
        " Downloaded triton",
        " Downloaded torch",
    ):
        log.write(text)
    assert said[1:] == ["downloading torch; 200 of 1736 MiB are here", "installing"]
