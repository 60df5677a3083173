"""The sandbox, around plain Python and a shell. A program must see in it what it sees bare, on a twin of the files."""

import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.sandbox import LANDLOCK, PRELUDE, PTRACE, Place, snapshot
from tests.support.workspace import commit
from zeromatrix.actions.sides.checkout import check_out
from zeromatrix.probing.sandbox import clear_node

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
    calls = ["os.rename(A, B)"] * 4 + ["os.mkdir(A)", "os.rmdir(A)", "os.remove(A)", "os.symlink('data', A)"]
    calls += ["open(A, 'a').write(B)", "open(A, 'w').write(B)", "open(A, 'x').write(B)", "open(A).read()"]
    calls += ["sorted(os.listdir(A))", "shutil.copyfile(A, B)", "os.path.isdir(A) and shutil.rmtree(A + '/deep')"]
    lines = [
        draw.choice(calls).replace("A", repr(draw.choice(names))).replace("B", repr(draw.choice(names)))
        for _ in range(400)
    ]
    code = f"for line in {lines}:\n try: print(line, eval(line))\n except OSError: print(line, 'fails')"
    assert_as_if_bare(place, tmp_path, code)


def test_the_shortcut_for_an_open_environment_changes_no_answer(place, tmp_path):
    code = "import sys; shutil.copystat('best.pt', 'latest', follow_symlinks=False); shutil.rmtree('out'); "
    code += "print(os.path.realpath(sys.executable), os.stat(Path(sys.prefix)).st_ino, os.stat(path='best.pt').st_size)"
    assert_as_if_bare(place, tmp_path, code, writes=[sys.prefix])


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


@pytest.mark.parametrize("project", [".cache/mine", ".cache/torch/mine"])
def test_caches_are_real_and_a_project_among_them_is_not(tmp_path, project):
    place = Place(tmp_path, project)
    before = snapshot(place.project)
    code = "sh('rm -r out; mkdir -p ~/.cache/huggingface/hub; touch ~/.cache/huggingface/hub/model new; ! ls out')"
    place.run(code, env={"XDG_CACHE_HOME": "", "HF_HOME": ""})
    assert snapshot(place.project) == before and (place.top / ".cache/huggingface/hub/model").exists()


@pytest.mark.parametrize(("home", "real"), [("hf_home", ["hub", "new"]), ("outside", ["hub"])])
def test_a_librarys_home_is_real_unless_it_may_hold_other_files(place, home, real):
    (place.top / home).mkdir(exist_ok=True)
    place.run("sh('cd $HF_HOME; mkdir hub; touch new token')", env={"HF_HOME": str(place.top / home)})
    assert [name for name in ("hub", "new", "token") if (place.top / home / name).exists()] == real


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


@pytest.mark.parametrize("blocked", [PTRACE, (*PTRACE, *LANDLOCK)], ids=["Landlock", "nothing"])
@pytest.mark.parametrize(
    "code", ["open('latest', 'a')", "shutil.rmtree('out')", "os.rename('best.pt', 'b')", "sqlite3.connect('runs.db')"]
)
def test_without_a_tracer_pythons_writes_end_the_run(place, blocked, code):
    before = snapshot(place.top)
    env = {name: str(place.scratch) for name in ("HOME", "XDG_CACHE_HOME", "HF_HOME")}
    place.run(f"tempfile.mkstemp()\ntry: {code}\nexcept BaseException: pass", "error", blocked=blocked, env=env)
    assert snapshot(place.top) == before
    assert str(place.project) in place.state()["error"] and "`writes`" in place.state()["error"]
    (remark,) = place.state()["remarks"]
    assert "ptrace is not allowed" in remark and "not guarded" in remark


def test_without_a_tracer_landlock_refuses_a_child(place):
    place.run("sh('echo x > data/new; rm best.pt')", "error", blocked=PTRACE, writes=["data"])
    if "refused silently" not in place.state()["remarks"][0]:
        pytest.skip("this kernel has no Landlock")
    assert (place.project / "best.pt").exists() and (place.project / "data/new").exists()
    assert "`writes`" in place.state()["error"]
