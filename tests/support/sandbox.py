"""Plain Python in the sandbox, a record of a user's files, and a kernel that lacks some calls."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import asdict

from probe.sandbox.tracer import filter_calls
from tests.support.workspace import ROOT
from zeromatrix.probing.sandbox import clear_node, new_sandbox

PTRACE, LANDLOCK = (101,), (444,)
RANK = """
import json, os, shutil, sqlite3, subprocess, sys
from pathlib import Path
from probe.base.reporter import Reporter
from probe.base.stops import blaming_the_stack
from probe.sandbox.entry import sandboxed
from zeromatrix.protocol.sandbox import Sandbox

sandbox = Sandbox(**json.loads(sys.argv[1]))
reporter = Reporter(Path(sandbox.diverted).parent)
reporter.publish()
if user := int(sys.argv[3]):
    os.setgroups([]), os.setgid(user), os.setuid(user)
    __import__("ctypes").CDLL(None).prctl(4, 1, 0, 0, 0)  # as if that user had started it
try:
    with sandboxed(sandbox, reporter) as guards, blaming_the_stack():
        exec(sys.argv[2], {"guards": guards})
except BaseException as error:
    reporter.end(error)
reporter.end()
"""
PRELUDE = """
import os, shutil, sqlite3, subprocess, tempfile
from pathlib import Path
def sh(line): subprocess.run(["bash", "-ec", line], check=True)
"""


class Place:
    def __init__(self, top, project="project"):
        self.top, self.project, self.scratch = top / "user", top / "user" / project, top / "scratch"
        for name in ("best.pt", "train.log", "out/a", "out/deep/b", "data/x", "../outside/kept", "../outside/sub/y"):
            (self.project / name).parent.mkdir(parents=True, exist_ok=True)
            (self.project / name).write_text(f"real {name}\n")
        (self.project / "linked").symlink_to("../outside")
        (self.project / "latest").symlink_to("best.pt")
        self.scratch.mkdir()

    def start(self, code, writes=(), blocked=(), rank=0, user=0, env=()):
        self.sandbox = new_sandbox(self.project, writes, self.scratch, [])
        return subprocess.Popen(
            [sys.executable, "-B", "-c", RANK, json.dumps(asdict(self.sandbox)), PRELUDE + code, str(user)],
            cwd=self.project,
            env={**os.environ, "PYTHONPATH": str(ROOT), "RANK": str(rank), "HOME": str(self.top), **dict(env)},
            stdout=subprocess.PIPE,
            text=True,
            preexec_fn=without_calls(*blocked) if blocked else None,
        )

    def state(self, rank=0):
        return json.loads((self.scratch / f"rank{rank}.json").read_text())

    def run(self, code, status="passed", **options):
        try:
            out = self.start(textwrap.dedent(code), **options).communicate(timeout=300)[0]
        finally:
            clear_node(self.sandbox.local)
        assert self.state()["status"] == status, self.state()["error"]
        return out


def without_calls(*numbers):
    """A `preexec_fn`."""
    return lambda: filter_calls([], [], numbers)


def snapshot(top, but=()):
    found = {}
    for path in top.rglob("*"):
        if path.relative_to(top).parts[0] not in but:
            status = path.lstat()
            content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            found[path] = (status.st_mode, status.st_mtime_ns, status.st_nlink, content)
    return found
