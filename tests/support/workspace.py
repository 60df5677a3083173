"""A project folder, and the real commands run in it."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support import preloaded
from zeromatrix.cells.project import Project

ROOT = Path(__file__).resolve().parents[2]
SHIPPED = yaml.safe_load((ROOT / "matrix.yaml").read_text())
MARK = "STARTED_BY_TEST"
# A cell's log, as GitHub Actions gets it: the one place where a traceback belongs.
FOLDED_LOG = re.compile(r"^::group::[^\n]*\n::stop-commands::(\w+)$.*?^::\1::$", re.MULTILINE | re.DOTALL)


@dataclass
class Done:
    code: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err

    @property
    def json(self):
        return json.loads(self.out)


class Workspace:
    def __init__(self, folder, preload=False):
        """With `preload`, a plain `run` spares the imports; `start` and `nox` always get a new interpreter."""
        self.folder, self._preload = folder, preload
        self.results = folder / "results"
        folder.mkdir(parents=True, exist_ok=True)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    def matrix(self, stacks, accelerator="cpu", **top):
        """`stacks` maps a name to its install list, or to all its keys."""
        stacks = {name: {"install": stack} if isinstance(stack, list) else stack for name, stack in stacks.items()}
        document = {"stages": [2], "backend": "eager", **top, "accelerators": {accelerator: {"stacks": stacks}}}
        self.write("matrix.yaml", yaml.safe_dump(document, sort_keys=False))
        self.write("noxfile.py", "from zeromatrix.sessions import register\nregister(__file__)\n")

    @property
    def project(self):
        return Project.load(self.folder / "matrix.yaml")

    def start(self, *words, module="zeromatrix", env=None, **options):
        return subprocess.Popen(
            [sys.executable, "-m", module, *map(str, words)],
            cwd=self.folder,
            env=self._variables(env),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            **options,
        )

    def run(self, *words, expect=0, env=None, **options):
        # An interpreter reads its PYTHON variables only as it starts.
        if options or not self._preload or any(name.startswith("PYTHON") for name in env or {}):
            return finish(self.start(*words, env=env, **options), expect)
        return checked(Done(*preloaded.run(list(map(str, words)), self.folder, self._variables(env))), expect)

    def _variables(self, env):
        return {**os.environ, MARK: str(self.folder), **(env or {})}

    def nox(self, *words, **options):
        return self.run(*words, module="nox", **options)

    def csv(self, name="matrix.csv"):
        with (self.results / name).open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    def row(self, file="matrix.csv", **key):
        (found,) = [row for row in self.csv(file) if all(row[name] == str(value) for name, value in key.items())]
        return found

    def runs(self):
        """The oldest first. A name has the time only to the second, and then a random part."""
        folders = (self.results / "runs").glob("*")
        return sorted(folders, key=lambda run: (run.name.partition("-")[0], run.stat().st_mtime_ns))

    def stored_bytes(self):
        return {path: path.read_bytes() for run in self.runs() for path in run.iterdir()}

    def processes(self):
        """All that this workspace's commands started and that still runs."""
        found = []
        for process in psutil.process_iter(["environ", "name", "cmdline"]):
            if (process.info["environ"] or {}).get(MARK) == str(self.folder):
                found.append(process)
        return found


def finish(process, expect=0):
    try:
        out, err = process.communicate(timeout=3000)
    finally:
        process.kill()
    return checked(Done(process.returncode, out, err), expect)


def checked(done, expect):
    assert done.code == expect, done.text
    assert "Traceback" not in FOLDED_LOG.sub("", done.out) + done.err, done.text
    return done


def wait_for(condition, seconds=900):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def git(folder, *arguments):
    return subprocess.run(["git", "-C", folder, *arguments], check=True, capture_output=True, text=True).stdout.strip()


def commit(folder, message="change"):
    if not (folder / ".git").exists():
        git(folder, "init", "--quiet", "--initial-branch=main")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--allow-empty", "--message", message)
    return git(folder, "rev-parse", "HEAD")


def shipped_stack(name):
    stack = SHIPPED["accelerators"]["cpu"]["stacks"][name]
    return {"python": stack["python"], "install": list(stack["install"])}


def tool(name):
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    return path or pytest.skip(f"{name} is not installed; .ci/run installs it")
