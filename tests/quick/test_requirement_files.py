"""Stacks from requirements.txt, pylock.toml and uv.lock, installed for real from indexes on loopback."""

import hashlib
import subprocess

import pytest
from uv import find_uv_bin

from tests.support.index import Index, source_tree
from tests.support.machine import newest_versions
from tests.support.stored import store
from zeromatrix.cells.definition import Definitions


def installed(work, *words, **options):
    work.run("run", "--install-only", *words, **options)
    return newest_versions()


def definition(work):
    project = work.project
    return Definitions(project).of(project.all_tasks()[0])


def sha256(index, name):
    return hashlib.sha256(next(data for file, data in index.files.items() if file.startswith(name))).hexdigest()


@pytest.fixture
def releases(index):
    for version in ("1.0", "2.0"):
        index.add("torch", version, ["helper"])
        index.add("helper", version)
        index.add("extra", version)
    return index


def test_it_is_read_as_pip_reads_it(work, releases):
    source_tree(work.folder / "own", "own", "3")
    work.write(
        "pins/all.txt",
        f"""
        # a comment
        -r base.txt   # beside this file
        --constraint=limits.txt
        -e ./own
        torch==1.0 \\
            --hash=sha256:{"0" * 64} \\
            --hash=sha256:{sha256(releases, "torch-1.0")}
        missing==1 ; python_version < "3"
        """,
    )
    work.write("pins/base.txt", "extra\n")
    work.write("pins/limits.txt", "helper<2\nnever-installed==1\n")
    work.matrix({"one": ["-r pins/all.txt"]})
    assert installed(work) == {"torch": "1.0", "helper": "1.0", "extra": "2.0", "own": "3"}


def test_a_wrong_hash_is_an_error_and_not_the_stacks_failure(work, releases):
    work.write("requirements.txt", f"torch==1.0 --hash=sha256:{'0' * 64}\n")
    work.matrix({"one": ["-r requirements.txt"]})
    assert "Hash mismatch" in work.run("run", expect=3).out


@pytest.mark.parametrize("option", ["--index-url", "--extra-index-url", "--find-links"])
def test_index_lines_are_followed_and_their_password_stays_out(work, releases, option):
    with Index(password="s3cr3t-word") as own:
        own.add("torch", "5.0")
        address = own.with_password("${PASSWORD}").replace("simple", "flat" if "links" in option else "simple")
        work.write("requirements.txt", f"{option} {address}\ntorch\n")
        work.matrix({"one": ["-r requirements.txt"]})
        assert "PASSWORD, which is not set" in work.run("run", expect=3).out
        assert installed(work, env={"PASSWORD": "s3cr3t-word"}) == {"torch": "5.0"}
    assert bool(releases.requests) == (option != "--index-url")
    assert not any(b"s3cr3t" in data for data in work.stored_bytes().values())


def test_a_new_pin_puts_the_rows_out_of_date_and_a_comment_does_not(work):
    work.write("requirements.txt", "-r base.txt\n")
    work.write("base.txt", "torch==1.0\nextra\n")
    work.matrix({"one": ["-r requirements.txt"]})
    store(work, "cpu-zero2(one)")
    work.run("accept")
    work.write("base.txt", "extra  # why\n\nTorch == 1.0\n")
    work.run("check")
    for text in ("torch==2.0\nextra", "torch==1.0\nextra\n--pre", "torch==1.0\nextra\n-i https://example.invalid/x"):
        work.write("base.txt", text)
        assert "out of date" in work.run("check", expect=3).out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_is_the_same_stack(work, encoding):
    text = f"torch==1.0 \\\n\t--hash=sha256:{'0' * 64}\n# café\nextra"
    work.write("requirements.txt", text)
    work.matrix({"one": ["-r requirements.txt"]})
    clean = definition(work)
    (work.folder / "requirements.txt").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert definition(work) == clean


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("requirements.txt", "torch\ndeepspeed=0.1", "requirements.txt:2: 'deepspeed=0.1' is not a valid requirement"),
        ("requirements.txt", "--indx-url x", "requirements.txt:1: no such option: --indx-url"),
        ("requirements.txt", "-r other.txt", "requirements.txt:1: no file 'other.txt'"),
        ("requirements.txt", "-r ./requirements.txt", "includes itself"),
        ("requirements.txt", "-r https://u:hunter22@example.invalid/r.txt", "****@example.invalid/r.txt is an address"),
        ("requirements.txt", "<<<<<<< HEAD\ntorch", ":1: an unresolved merge conflict"),
        ("requirements.txt", "# nothing", "lists no package"),
        ("requirements.txt", "torch --hash=abc", "requirements.txt:1: Arguments to --hash"),
        ("poetry.lock", "", "export it"),
        ("pylock.toml", "lock-version = ", "pylock.toml: not a valid lock file"),
        ("pylock.toml", "lock-version = '1.0'", "created-by"),
        ("uv.lock", "version = 99", "uv.lock: not a valid lock file"),
    ],
)
def test_a_wrong_file_names_the_cause(work, name, text, message):
    work.write(name, text)
    work.matrix({"one": [f"-r {name}"]})
    error = work.run("list", expect=2).err
    assert "install[0]" in error and message in error


def lock_with_uv(work, index, *more):
    needs = '["torch==1.0", "extra; python_version < \'3\'"]'
    work.write(
        "pyproject.toml", f'[project]\nname = "x"\nversion = "0"\nrequires-python = ">=3.9"\ndependencies = {needs}'
    )
    for words in (["lock"], *more):
        command = [find_uv_bin(), "--no-cache", *words, "--default-index", index.url]
        subprocess.run(command, cwd=work.folder, check=True, capture_output=True)


@pytest.mark.parametrize("entry", ["uv.lock", "-r uv.lock", "-r pylock.toml"])
def test_a_lock_file_gives_its_own_versions_from_its_own_index(work, index, entry):
    with Index() as own:
        for name, version in (("torch", "1.0"), ("torch", "1.5"), ("helper", "1.0"), ("extra", "1.0"), ("later", "1")):
            own.add(name, version, {"torch": ["helper", *["later"] * (version == "1.5")]}.get(name, []))
        index.add("later", "1")
        lock_with_uv(work, own, ["export", "--frozen", "-o", "pylock.toml"])
        own.add("helper", "2.0")
        work.matrix({"one": [entry]})
        assert installed(work) == {"torch": "1.0", "helper": "1.0"}
        assert installed(work, "--with", "torch==1.5") == {"torch": "1.5", "helper": "1.0", "later": "1"}


def test_a_pylock_gives_its_default_groups_and_its_local_files(work, releases):
    source_tree(work.folder / "locks/own", "own", "3", requires=["absent"])
    wheel = "[{{url = '{0}', hashes = {{sha256 = '{1}'}}}}]"
    entries = {
        name: wheel.format(f"{releases.root}/files/{name}-1.0-py3-none-any.whl", sha256(releases, f"{name}-1.0"))
        for name in ("torch", "extra")
    }
    work.write(
        "locks/pylock.dev.toml",
        f"""
        lock-version = "1.0"
        created-by = "a tool"
        default-groups = ["main"]
        packages = [
          {{name = "torch", version = "1.0", marker = "'main' in dependency_groups", wheels = {entries["torch"]}}},
          {{name = "extra", version = "1.0", marker = "'docs' in extras", wheels = {entries["extra"]}}},
          {{name = "own", directory = {{path = "own"}}}},
        ]
        """,
    )
    work.matrix({"one": ["locks/pylock.dev.toml"]})
    assert installed(work) == {"torch": "1.0", "own": "3"}


@pytest.mark.parametrize("known_by", ["its row", "its environment"])
def test_with_holds_everything_else_as_its_stack_resolved_it(work, index, known_by):
    for name in ("helper", "tied"):
        index.add(name, "1.0")
    index.add("torch", "1.0", ["helper", "tied==1.0"])
    work.matrix({"one": ["torch==1.0"]})
    if known_by == "its row":
        store(work, "cpu-zero2(one)", packages={"torch": "1.0", "helper": "1.0", "tied": "1.0"})
    else:
        installed(work)
    for name in ("helper", "tied"):
        index.add(name, "2.0")
    index.add("torch", "2.0", ["helper", "tied==2.0"])
    assert installed(work, "--with", "torch==2.0") == {"torch": "2.0", "helper": "1.0", "tied": "2.0"}
