"""Plain Python in the sandbox, a record of a user's files, and a kernel that lacks some calls."""

import json
import os
import shutil
import subprocess
import sys
import textwrap

from probe.sandbox.seccomp import filter_calls
from tests.support.workspace import ROOT
from zeromatrix.model.accelerators import ACCELERATORS
from zeromatrix.probing.leftovers import clear_node
from zeromatrix.probing.sandbox import new_sandbox
from zeromatrix.protocol.adaptations import AS_IS
from zeromatrix.protocol.changes import NO_CHANGES
from zeromatrix.protocol.jobs import TrainingJob
from zeromatrix.protocol.sandbox import Preprocessing, Topic

RANK = """
import os, sys
from pathlib import Path
launch = __import__("runpy").run_path(sys.argv[1])
launch["register_packages"]()
from zeromatrix.protocol.jobs import Job
from zeromatrix_probe import frameworks
from zeromatrix_probe.base.reporter import Reporter
from zeromatrix_probe.base.stops import blaming_the_stack
from zeromatrix_probe.launching.descendants import guard_descendants
from zeromatrix_probe.sandbox.entry import sandboxed

folder, code, user, before = Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]), sys.argv[5]
sandbox = Job.loads((folder / "job.json").read_text()).sandbox
reporter = Reporter(folder)
reporter.publish()
exec(before)
if user:
    import encodings.idna, shutil, sqlite3, subprocess, tempfile  # that user may not be able to read them
    os.setgroups([]), os.setgid(user), os.setuid(user)
    __import__("ctypes").CDLL(None).prctl(4, 1, 0, 0, 0)  # as if that user had started it
try:
    with sandboxed(sandbox, reporter) as guards, blaming_the_stack():
        frameworks.guard(guards)
        guard_descendants(reporter)
        exec(compile(code, "script.py", "exec"), sys.modules["__main__"].__dict__)
except BaseException as error:
    reporter.end(error)
reporter.end()
"""
PRELUDE = """
import os, shutil, sqlite3, subprocess, sys, tempfile
from pathlib import Path
def sh(line): subprocess.run(["bash", "-ec", line], check=True)
"""
# No client may look for a login anywhere but in its variables, or go through a proxy.
OFFLINE = {
    "AWS_ACCESS_KEY_ID": "made-up",
    "AWS_SECRET_ACCESS_KEY": "made-up",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_DEFAULT_REGION": "us-east-1",
    "NO_GCE_CHECK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "no_proxy": "*",
    "NO_PROXY": "*",
}


class Place:
    def __init__(self, top, project="project"):
        self.top, self.project, self.scratch = top / "user", top / "user" / project, top / "scratch"
        for name in ("best.pt", "train.log", "out/a", "out/deep/b", "data/x", "../outside/kept", "../outside/sub/y"):
            (self.project / name).parent.mkdir(parents=True, exist_ok=True)
            (self.project / name).write_text(f"real {name}\n")
        (self.project / "linked").symlink_to("../outside")
        (self.project / "latest").symlink_to("best.pt")
        self.scratch.mkdir()

    def prepare(self, writes=(), side="one", trusts_the_cache=False, spans_nodes=False):
        shared = self.scratch.parent / "preprocessing"
        preprocessing = Preprocessing(str(shared / side), str(shared / "cuts"), trusts_the_cache)
        self.sandbox = new_sandbox(
            self.project, writes, self.scratch, [], preprocessing=preprocessing, spans_nodes=spans_nodes
        )
        cpu = ACCELERATORS["cpu"].for_probe()
        job = TrainingJob(
            "module", cpu, 1, str(self.project), 2, 1, "none", [], "", "", self.sandbox, NO_CHANGES, "", False, AS_IS
        )
        (self.scratch / "job.tmp").write_text(job.dumps())
        (self.scratch / "job.tmp").replace(self.scratch / "job.json")

    def start(self, code, *, blocked=(), rank=0, user=0, env=(), before="", under=(), **job):
        """`before` runs outside the sandbox, and `under` is a command that starts the rank."""
        self.prepare(**job)
        arguments = [ROOT / "probe/launch.py", self.scratch, PRELUDE + textwrap.dedent(code), str(user), before]
        variables = {**os.environ, **OFFLINE, "RANK": str(rank), "HOME": str(self.top), **dict(env)}
        return subprocess.Popen(
            [*under, sys.executable, "-c", RANK, *arguments],
            cwd=self.project,
            env={name: value for name, value in variables.items() if value is not None},
            stdout=subprocess.PIPE,
            text=True,
            preexec_fn=without_calls(*blocked) if blocked else None,
            start_new_session=True,
        )

    def state(self, rank=0):
        return json.loads((self.scratch / f"rank{rank}.json").read_text())

    @property
    def error(self):
        return self.state()["error"]

    @property
    def discarded(self):
        return Topic.DISCARDED.entries(self.scratch)

    def run(self, code, status="passed", **options):
        try:
            out = self.start(code, **options).communicate(timeout=300)[0]
        finally:
            clear_node(self.sandbox.local)
        assert self.state()["status"] == status, self.error
        return out

    def forget_the_run(self):
        shutil.rmtree(self.scratch)
        self.scratch.mkdir()


def without_calls(*names):
    """A `preexec_fn`."""
    return lambda: filter_calls([], [], names)


def snapshot(top, but=()):
    found = {}
    for path in top.rglob("*"):
        if path.relative_to(top).parts[0] not in but:
            status = path.lstat()
            content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            found[path] = (status.st_mode, status.st_mtime_ns, status.st_nlink, content)
    return found
