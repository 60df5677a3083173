"""Runs one command and outlives all that it starts. A script, started by process.py.

The job arrives as one line of JSON on standard input, and each further line is a signal number to pass on, or a last
will. When that pipe closes, as it does even if zeromatrix is killed, every descendant is killed. Then the last will is
run, unless it was withdrawn.
"""

import contextlib
import ctypes
import json
import os
import resource
import select
import signal
import site
import subprocess
import sys

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
CANNOT_START = 126


def kill_descendants() -> None:
    while True:
        try:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
        except ChildProcessError:
            return
        if "psutil" not in sys.modules:  # only now: most commands leave nothing behind
            site.main()
        import psutil

        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
        os.waitpid(-1, 0)


def raise_open_files(wanted: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if wanted > hard:
        print(f"zeromatrix: open_files is {wanted}, but the hard limit here is {hard}", flush=True)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(wanted, hard)), hard))


def read_lines() -> list[bytes]:
    """The whole lines that have come; none once the pipe has closed."""
    text = b""
    while not text.endswith(b"\n"):
        if not (more := os.read(0, 1 << 16)):
            return []
        text += more
    return text.splitlines()


def main() -> None:
    # Orphans now come to this process rather than to init, even those that left the process group.
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    orders = read_lines()
    if not orders:
        return
    job, last_will, is_abandoned = json.loads(orders.pop(0)), None, False
    if job["open_files"]:
        raise_open_files(job["open_files"])
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    try:
        child = subprocess.Popen(
            job["command"],
            env=job["variables"],
            cwd=job["folder"],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            pass_fds=job["pass_fds"],
            preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0),  # in case the guard itself is killed
        )
    except OSError as error:
        print(f"zeromatrix: can't start {job['command'][0]}: {error.strerror}", flush=True)
        sys.exit(CANNOT_START)
    while child.poll() is None and not is_abandoned:
        for order in map(json.loads, orders):
            if isinstance(order, int):
                child.send_signal(order)
            else:
                last_will = order
        if woken in select.select([0, woken], [], [])[0]:
            orders = []
            if set(os.read(woken, 256)) - {signal.SIGCHLD}:
                break
        else:
            orders = read_lines()
            is_abandoned = not orders
    code = -signal.SIGTERM if child.returncode is None else child.returncode
    kill_descendants()
    if is_abandoned and last_will:
        command, folder = last_will
        subprocess.run(command, cwd=folder, check=False)
    if code < 0:  # die as the child did
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code)


if __name__ == "__main__":
    sys.path = [entry for entry in sys.path if os.path.realpath(entry) != os.path.dirname(os.path.realpath(__file__))]
    main()
