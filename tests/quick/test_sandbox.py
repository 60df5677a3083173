"""The sandbox, around plain Python and a shell. A program must see in it what it sees bare, on a twin of the files."""

import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from probe.sandbox import calls, landlock
from probe.sandbox.architectures import ARCHITECTURES, NUMBERS
from tests.support.sandbox import PRELUDE, Place, snapshot
from tests.support.workspace import commit, tool
from zeromatrix.actions.sides.checkout import check_out
from zeromatrix.probing.leftovers import clear_node

NO_CACHE_VARIABLES = dict.fromkeys(["XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME"])
SHOW = """
for top in (".", "../outside"):
    for folder, folders, files in sorted(os.walk(top)):
        for name in sorted(folders + files):
            path = Path(folder, name)
            print(path, os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()[:40])
"""


@pytest.fixture
def place(tmp_path):
    return Place(tmp_path / "guarded")


def assert_as_if_bare(place, tmp_path, code, **options):
    twin, before = Place(tmp_path / "bare"), snapshot(place.top)
    bare = subprocess.run(
        [sys.executable, "-c", PRELUDE + code + SHOW], cwd=twin.project, capture_output=True, text=True
    )
    assert bare.returncode == 0, bare.stderr
    assert place.run(code + SHOW, **options) == bare.stdout
    assert snapshot(place.top) == before


PROGRAMS = {
    "overwrite and append": "open('best.pt', 'w').write('new'); open('train.log', 'a').write('more')",
    "absolute": "open(os.path.realpath('best.pt'), 'r+').write('X'); os.truncate(os.path.abspath('out/a'), 3)",
    "through links": "open('latest', 'w').write('new'); os.remove('linked/kept'); open('linked/../outside/n', 'x')",
    "rmtree and again": "shutil.rmtree('out'); os.makedirs('out/deep'); Path('out/c').write_text('c')",
    "replace": "Path('t').write_text('t'); os.replace('t', 'best.pt'); os.rename('train.log', 'out/old.log')",
    "rotate": "os.rename('out', 'bak'); os.mkdir('out'); open('bak/deep/b', 'a').write('!'); "
    "os.rename('bak', 'data/z')",
    "moved and removed": "os.rename('out', 'bak'); shutil.rmtree('bak'); "
    "os.rename('best.pt', 'b'); open('b', 'a').write('!')",
    "hard link": "os.link('best.pt', 'second'); os.remove('best.pt'); open('second', 'a').write('!')",
    "from the temporary folder": "d = tempfile.mkdtemp(); Path(d, 'f').write_text('f'); shutil.move(d, 'out/new')",
    "to the temporary folder": "d = tempfile.mkdtemp(); shutil.move('best.pt', d); "
    "print(Path(d, 'best.pt').read_text())",
    "attributes": "os.chmod('best.pt', 0o600); os.utime('best.pt', (5, 5)); print(os.stat('best.pt')[::8]); "
    "os.chmod('out', 0o700); os.fchmod(os.open('train.log', os.O_RDONLY), 0o600); os.utime(os.open('data/x', 0))",
    "sqlite": "c = sqlite3.connect('out/runs.db'); c.execute('pragma journal_mode=wal'); "
    "c.execute('create table t(x)'); c.close(); "
    "print(sqlite3.connect('out/runs.db').execute('select * from t').fetchall())",
    "working folder": "os.makedirs('run/1'); os.chdir('run/1'); print(os.getcwd().split('/user/')[1]); "
    "open('../../best.pt', 'w'); sh('echo a > here; cat ../../data/x'); os.chdir('../..')",
    "children": "sh('rm -rf out linked/sub; mkdir -p n/e/w; cp -a data n/e; mv best.pt n; sed -i s/real/x/ train.log; "
    "tar cf - n | tar xf - -C data; find . -name x | sort; echo hi > /dev/stdout; touch data/x')",
    "a new program": "sh('printf \"#!/bin/sh\\\\necho ran\" > go; chmod +x go; ./go; cp /bin/echo e; ./e ran')",
    "a descriptor's link": "f = open('best.pt'); open(f'/proc/self/fd/{f.fileno()}', 'w').write('new')",
    "a long listing": "[open(f'data/{n:0200}', 'w') for n in range(400)]\n"
    "print(sum(len(os.listdir('data')) for _ in zip(range(3), os.scandir('data'))))",
    "a socket": "import socket; s = socket.socket(socket.AF_UNIX); s.bind('out/s'); s.listen(); "
    "socket.socket(socket.AF_UNIX).connect('out/s'); os.remove('out/s')",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_sees_its_changes_and_the_user_none(place, tmp_path, name):
    assert_as_if_bare(place, tmp_path, PROGRAMS[name])


@pytest.mark.parametrize("seed", range(4))
def test_random_changes_give_the_results_and_errors_of_the_real_file_system(place, tmp_path, seed):
    draw = random.Random(seed)
    names = ["best.pt", "out", "out/a", "out/deep", "out/deep/b", "data", "data/x", "n", "n/deep", "n/a", "latest"]
    names += ["linked/sub", "linked/kept", "data/n", "n/deep/b", "out/../n"]
    choices = ["os.rename(A, B)"] * 4 + ["os.mkdir(A)", "os.rmdir(A)", "os.remove(A)", "os.symlink('data', A)"]
    choices += ["open(A, 'a').write(B)", "open(A, 'w').write(B)", "open(A, 'x').write(B)", "open(A).read()"]
    choices += ["sorted(os.listdir(A))", "shutil.copyfile(A, B)", "os.path.isdir(A) and shutil.rmtree(A + '/deep')"]
    lines = [
        draw.choice(choices).replace("A", repr(draw.choice(names))).replace("B", repr(draw.choice(names)))
        for _ in range(400)
    ]
    code = f"for line in {lines}:\n try: print(line, eval(line))\n except OSError: print(line, 'fails')"
    assert_as_if_bare(place, tmp_path, code)


READ_AROUND_CHANGES = """
def show(*paths):
    for path in paths:
        for reading in (lambda: open(path).read(), lambda: os.stat(path).st_size, lambda: os.lstat(Path(path))[0]):
            try: print(path, reading())
            except OSError as error: print(path, error)
paths = ["data/x", "out/deep/b", "latest", "linked/kept", "./out/../data/x", "x", "data/new", "best.pt/x"]
for change in [
    "", "open('data/x', 'a').write('!')", "sh('echo child > out/deep/b')", "sh('echo new > best.pt')",
    "os.rename('out', 'old')", "os.rename('old', 'out')", "os.remove('../outside/kept')", "os.chdir('data')",
    "os.fchdir(os.open('..', 0))", "sh('rm linked; ln -s data linked; cp data/x data/kept; touch data/new')",
]:
    exec(change)
    show(*paths)
link = Path(tempfile.mkdtemp(), 'link')
for target in ('../outside/sub', 'data'):
    link.symlink_to(os.path.abspath(target))
    print(os.path.exists(link / 'new'))
    link.unlink()
import pickle, io
assert pickle.loads(pickle.dumps(open)) is open is io.open and pickle.loads(pickle.dumps(os.stat)) is os.stat
shutil.copystat('best.pt', 'latest', follow_symlinks=False); print(os.stat(path='best.pt').st_size)
"""


@pytest.mark.parametrize("spans_nodes", [False, True])
def test_reading_past_the_tracer_changes_no_answer(place, tmp_path, spans_nodes):
    assert_as_if_bare(place, tmp_path, READ_AROUND_CHANGES, spans_nodes=spans_nodes)


def test_a_plain_user_is_guarded_too_and_gets_no_more_rights():
    if os.getuid():
        pytest.skip("every other test has run as a plain user")
    top = Path(subprocess.check_output(["mktemp", "-d"], text=True).strip())
    try:
        place = Place(top)
        subprocess.run(["chown", "-R", "65534:4242", top], check=True)  # a group that the user is not in
        (place.project / "theirs").write_text("root's")
        before = snapshot(place.top)
        code = "sh('rm -r out; echo more >> train.log; cat train.log; ! echo x > theirs')"
        assert place.run(code, user=65534) == "real train.log\nmore\n"
        assert snapshot(place.top) == before and place.state()["remarks"] == []
    finally:
        shutil.rmtree(top)


def test_ranks_share_their_changes_and_a_later_run_starts_from_them(place):
    code = "for n in range(40): os.makedirs(f'out/{n}/x', exist_ok=True); open('train.log', 'a').write('.')"
    for rank in [place.start(code, rank=rank) for rank in range(3)]:
        rank.communicate(timeout=300)
    assert [place.state(rank)["status"] for rank in range(3)] == ["passed"] * 3
    assert place.run("print(open('train.log').read().count('.'), len(os.listdir('out')))") == "121 42\n"


def test_what_writes_names_is_real_and_its_links_lead_no_further(place):
    (place.project / "data/out").symlink_to("../out")
    code = """
        os.makedirs('cache/tokens'); Path('cache/tokens/t').write_text('t'); Path('cache/other').write_text('o')
        Path('tmp').write_text('new'); os.replace('tmp', 'best.pt'); os.remove('data/x'); os.remove('data/out/a')
        os.link('train.log', 'data/log'); open('data/log', 'w')
    """
    place.run(code, writes=["cache/tokens", "best.pt", "data"])
    found = {name: (place.project / name).exists() for name in ("cache/tokens/t", "cache/other", "data/x", "out/a")}
    assert found == {"cache/tokens/t": True, "cache/other": False, "data/x": False, "out/a": True}
    assert [(place.project / name).read_text() for name in ("best.pt", "train.log")] == ["new", "real train.log\n"]


@pytest.mark.parametrize("project", [".cache/mine", ".cache/huggingface/hub/mine"])
def test_a_project_among_the_caches_is_guarded(tmp_path, project):
    place = Place(tmp_path, project)
    before = snapshot(place.top)
    place.run("sh('rm -r out; touch new; ! ls out')", env=NO_CACHE_VARIABLES)
    assert snapshot(place.top) == before


def test_at_a_git_ref_an_untracked_folder_is_a_folder(place):
    repository = place.project
    (repository / "data/beside").symlink_to("../../outside/kept")
    (repository / ".gitignore").write_text("out\ndata\n")
    commit(repository)
    place.project = place.top / "far/side"
    place.project.parent.mkdir()
    check_out(repository, "HEAD", place.project, left_out=repository / "results")
    before = snapshot(place.top)
    code = "print(sum('b' in files for *_, files in os.walk('.'))); shutil.rmtree('out'); os.mkdir('out')"
    assert place.run(code + "; print(os.listdir('out'))") == "1\n[]\n"
    assert snapshot(place.top) == before
    assert place.run("print(open('data/beside').read())").startswith("real ../outside/kept")
    place.run("os.makedirs('data/cache'); open('data/cache/t', 'w'); open('data/other', 'w')", writes=["data/cache"])
    assert (repository / "data/cache/t").exists() and not (repository / "data/other").exists()


@pytest.mark.parametrize(
    "code",
    ["try: open('data/huge', 'r+')\nexcept BaseException: pass", "os.system('echo >> data/huge')"],
    ids=["caught", "a child's"],
)
def test_a_huge_file_is_read_moved_and_replaced_but_never_copied(place, code):
    with (place.project / "data/huge").open("w") as file:
        file.truncate(1 << 40)
    place.run("os.rename('data/huge', 'h'); assert open('h').read(1) == '\\0'; os.rename('h', 'data/huge')")
    place.run(code, "error")
    assert f"{place.project}/data/huge" in place.state()["error"] and "`writes`" in place.state()["error"]
    place.run("open('data/huge', 'w')")
    assert (place.project / "data/huge").stat().st_size == 1 << 40


def test_shared_memory_is_real_while_it_runs_and_only_its_own_is_removed(place):
    theirs, ours = (Path(f"/dev/shm/zeromatrix-test-{os.getpid()}-{name}") for name in ("theirs", "ours"))
    theirs.write_text("data")
    try:
        place.start(f"sh('echo x > {theirs}; echo x > {ours}')").communicate(timeout=300)
        assert ours.exists()
        clear_node(place.sandbox.local)
        assert theirs.read_text() == "data" and not ours.exists() and not os.path.exists(place.sandbox.local)
    finally:
        theirs.unlink()
        ours.unlink(missing_ok=True)


def test_without_a_tracer_nothing_runs(place):
    assert place.run("print('it ran')", "error", blocked=["ptrace"]) == ""
    assert "ptrace is not allowed" in place.error


ENTRY_FOR_EXIT = """
from zeromatrix_probe.sandbox.tracer import Tracer
passing = Tracer._pass
Tracer._pass = lambda tracer, call, changed: passing(tracer, call, changed._replace(arguments={}))
"""


def test_a_tracer_whose_changes_are_lost_is_found_out_before_the_script_runs(place):
    """As where a kernel stops at a call's entry, and the arguments are put back before the call is made."""
    before = snapshot(place.top)
    place.run("open('best.pt', 'w')", "error", before=ENTRY_FOR_EXIT)
    assert "a test of the tracer" in place.error and snapshot(place.top) == before


def test_under_gvisor_a_program_sees_its_changes_and_the_user_none(place, tmp_path):
    under = [tool("runsc"), "--network=none", "--ignore-cgroups", f"--root={tmp_path}/runsc", "do"]
    under += ["-force-overlay=false", f"-cwd={place.project}"]
    if subprocess.run([*under, "true"], capture_output=True).returncode:
        pytest.skip("gVisor can't start here")
    code = "\n".join(PROGRAMS[name] for name in ("overwrite and append", "rotate", "a socket", "a long listing"))
    assert_as_if_bare(place, tmp_path, code, under=under)


FORGOTTEN = """
from zeromatrix_probe.sandbox import calls
calls.TRACED.remove("truncate"), calls.TRACED.remove("kill")
"""


def test_landlock_refuses_what_the_tracer_has_let_through(place):
    if landlock.version() < landlock.WITH_SIGNALS:
        pytest.skip("this kernel's Landlock is missing or old")
    (place.top / ".cache").mkdir()
    with subprocess.Popen(["sleep", "600"]) as job:
        try:
            for code in ("os.truncate('best.pt', 0)", f"os.kill({job.pid}, 9)"):
                place.run(code, "failed", before=FORGOTTEN, env=NO_CACHE_VARIABLES)
                assert "PermissionError" in place.error
            assert job.poll() is None and (place.project / "best.pt").read_text() == "real best.pt\n"
        finally:
            job.kill()


def test_a_call_that_is_newer_than_the_table_does_not_exist(place):
    code = "import ctypes; libc = ctypes.CDLL(None, use_errno=True); libc.syscall(470, 0, 0, 0, 0)\n"
    assert place.run(code + "print(os.strerror(ctypes.get_errno()))") == "Function not implemented\n"


@pytest.mark.parametrize(
    ("header", "machine"), [("x86_64-linux-gnu/asm/unistd_64.h", "x86_64"), ("asm-generic/unistd.h", "aarch64")]
)
def test_the_numbers_of_the_calls_are_the_kernels(header, machine):
    if not Path("/usr/include", header).exists():
        pytest.skip("the kernel's headers are not installed")
    text = Path("/usr/include", header).read_text().replace("_fstatat", "_newfstatat")
    theirs = {name: int(number) for name, number in re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", text)}
    ours = ARCHITECTURES[machine].numbers
    assert {name: number for name, number in ours.items() if number <= 450} == {
        name: number for name, number in theirs.items() if name in NUMBERS and number <= 450
    }
    assert NUMBERS.keys() >= {*calls.TRACED, *calls.ABSENT}


def test_a_named_pipe_is_written_only_if_writes_names_it(place):
    os.mkfifo(place.project / "orders")
    reader = os.open(place.project / "orders", os.O_RDONLY | os.O_NONBLOCK)
    place.run("sh('mkfifo own; cat own & echo hi > own; wait; echo stop > orders')", "error")
    assert os.read(reader, 9) == b"" and f"{place.project}/orders" in place.error
    place.run("sh('echo stop > orders')", writes=["orders"])
    assert os.read(reader, 9) == b"stop\n"
    os.close(reader)
