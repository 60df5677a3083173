"""A run acts on its own processes alone. The other job here is the test's own."""

import ctypes
import os
import subprocess

import psutil
import pytest

from tests.support.sandbox import Place
from zeromatrix.probing.leftovers import clear_node
from zeromatrix.protocol.sandbox import Topic


@pytest.fixture
def place(tmp_path):
    return Place(tmp_path)


@pytest.fixture
def job():
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as running:
        yield psutil.Process(running.pid)
        running.kill()


ACTIONS = {
    "os.kill": "os.kill(JOB, 9)",
    "its group": "os.killpg(JOB, 15)",
    "a descriptor": "import signal; signal.pidfd_send_signal(os.pidfd_open(JOB), 9)",
    "psutil": "import psutil; psutil.Process(JOB).suspend()",
    "a shell": "sh(f'kill {JOB}')",
    "by its path, with no variables": "subprocess.run(['/bin/sh', '-c', f'kill -9 {JOB}'], env={}, check=True)",
    "its priority": "os.setpriority(os.PRIO_PROCESS, JOB, 19); os.setpriority(os.PRIO_PGRP, JOB, 19)",
    "its cores": "os.sched_setaffinity(JOB, [min(os.sched_getaffinity(0))])",
    "its limits": "import resource; resource.prlimit(JOB, resource.RLIMIT_NOFILE, (8, 8))",
}


def state_of(job):
    is_running = job.status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED)
    return is_running, job.nice(), job.cpu_affinity(), job.rlimit(psutil.RLIMIT_NOFILE)


@pytest.mark.parametrize("name", ACTIONS)
def test_another_job_goes_on_as_it_was(place, job, name):
    before = state_of(job)
    place.run(f"JOB = {job.pid}; os.kill(JOB, 0)\n{ACTIONS[name]}")
    assert state_of(job) == before and f"process {job.pid} (sleep)" in " ".join(place.discarded)


def test_its_settings_in_proc_are_refused(place, job):
    place.run(
        f"open('/proc/self/oom_score_adj', 'w').write('500'); open('/proc/{job.pid}/oom_score_adj', 'w')", "failed"
    )
    assert f"Permission denied: '/proc/{job.pid}/" in place.error


OWN = """
import signal
for ending in (lambda pid: os.kill(pid, 15), lambda pid: os.killpg(pid, 15), lambda pid: sh(f"kill {pid}")):
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    os.setpriority(os.PRIO_PROCESS, child.pid, 19)
    ending(child.pid)
    print(child.wait())
signal.signal(signal.SIGUSR2, lambda *_: print("heard"))
signal.raise_signal(signal.SIGUSR2)
try: os.kill(child.pid, 9)
except ProcessLookupError: print("gone")
"""


def test_its_own_processes_get_their_signals(place):
    assert place.run(OWN).split() == ["-15", "-15", "-15", "heard", "gone"] and place.discarded == []


def test_one_rank_may_signal_another(place):
    waiting = place.start("print(os.getpid(), flush=True); import time; time.sleep(60)")
    place.start(f"os.kill({int(waiting.stdout.readline())}, 15)", rank=1).communicate(timeout=60)
    waiting.communicate(timeout=60)
    clear_node(place.sandbox.local)
    assert waiting.returncode == -15


def test_a_rank_finds_the_stand_in_programs(place, tmp_path):
    programs = tmp_path / "bin"
    programs.mkdir()
    for name in ("scancel", "sbatch", "pkill", "pip", "docker"):
        (programs / name).write_text(f"#!/bin/sh\necho the real {name}")
        (programs / name).chmod(0o755)
    env = {"PATH": f"{programs}:{os.environ['PATH']}"}
    code = "sh('scancel 7; pkill -f train; pip install x; docker --version')\n"
    code += "subprocess.run(['scancel', '8'], env={'PATH': os.environ['PATH']})"
    assert place.run(code, env=env) == "the real docker\n"
    assert place.discarded == ["`pkill -f train`", "`scancel 7`", "`scancel 8`"]
    assert "`pip install` was skipped" in Topic.REMARKS.entries(place.scratch)[0]
    assert place.run("os.system('sbatch eval.sh')", "error", env=env) == "" and "before `sbatch`" in place.error


def test_another_programs_shared_memory_is_neither_removed_nor_written(place):
    libc = ctypes.CDLL(None)
    segment = libc.shmget(0, 4096, 0o600)
    try:
        start = "import ctypes; libc = ctypes.CDLL(None); own = libc.shmget(0, 4096, 0o600)\n"
        place.run(start + f"libc.shmat(own, None, 0); libc.shmctl(own, 0, None); libc.shmctl({segment}, 0, None)")
        assert place.discarded == [f"a change of the System V shared memory segment {segment}"]
        place.run(f"import ctypes; ctypes.CDLL(None).shmat({segment}, None, 0)", "error")
    finally:
        assert libc.shmctl(segment, 0, None) == 0
