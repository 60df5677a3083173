"""Markers, checksums and names of requirements that give an address or a path."""

import hashlib

import pytest

from tests.support.index import source_tree, wheel
from tests.support.machine import newest_versions
from tests.support.workspace import commit
from zeromatrix.matrix.requirements import parse

MARKER = 'python_version >= "3"'


@pytest.mark.parametrize("separator", [" ; ", "; ", ";"])
@pytest.mark.parametrize(
    "location",
    ["lib @ git+https://h.invalid/lib.git@main", "https://h.invalid/a;b/lib-1-py3-none-any.whl", "./my lib[dev]"],
)
def test_a_marker_is_no_part_of_the_location(location, separator):
    marked, plain = parse(location + separator + MARKER), parse(location)
    assert (marked.marker, marked.location, marked.extras) == (MARKER, plain.location, plain.extras)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("lib @ git+https://h.invalid/lib.git@main ; pyton < 3", "no environment marker"),
        (f"git+https://h.invalid/lib.git#sha256={'0' * 64}", "name a commit"),
        ("https://h.invalid/lib-1-py3-none-any.whl#sha256=abc", "64 hexadecimal digits"),
        (f"https://h.invalid/lib.whl#sha256={'0' * 64}", "whole file name"),
    ],
)
def test_a_malformed_one_is_refused(text, words):
    with pytest.raises(ValueError, match=words):
        parse(text)


def test_markers_decide_what_is_installed(work, index, tmp_path):
    commit(repository := source_tree(tmp_path / "lib", "lib", "1.0"))
    source_tree(work.folder / "local", "local", "1.0")
    never = "python_version < '3'"
    url = index.add("unwanted", "1.0")
    work.matrix({"one": [f"lib @ git+{repository.as_uri()}@main ; {MARKER}", f"{url} ; {never}", f"./local; {never}"]})
    work.run("run", "--install-only")
    assert newest_versions() == {"lib": "1.0"}


@pytest.mark.parametrize("form", ["url", "file", "path"])
def test_a_sha256_is_enforced_also_after_the_file_was_installed(work, index, form):
    name, data = wheel("torch", "1.0")
    index.files[name] = data
    (work.folder / name).write_bytes(data)
    location = {"url": f"{index.root}/files/{name}", "file": (work.folder / name).as_uri(), "path": f"./{name}"}[form]
    right = f"{location}#sha256={hashlib.sha256(data).hexdigest()}"
    assert parse(right).pin == "1.0"
    work.matrix({"one": [right]})
    work.run("run", "--install-only")
    work.matrix({"one": [f"{location}#sha256={'0' * 64}"]})
    work.run("run", expect=3)
    assert "Hash mismatch" in work.row()["error"]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("pyproject.toml", 'project = {name = "Real_Name"}'),
        ("pyproject.toml", '[project]\n"name" = "real-name"\n[[tool.uv.index]]\nname = "wrong"'),
        ("setup.py", 'NAME = "real-name"\nsetup(ext_modules=[Extension(name="wrong")], name=NAME)'),
        ("setup.cfg", "[other]\nname = wrong\n[metadata]\nname: real-name"),
    ],
)
def test_a_checkouts_name_is_the_one_that_its_build_would_read(work, file, text):
    work.write(f"lib/{file}", text)
    assert parse("./lib").package(work.folder) == "real-name"


@pytest.mark.parametrize("file", ["pyproject.toml", "setup.py", "setup.cfg"])
def test_a_checkout_with_a_broken_file_goes_by_its_folder(work, file):
    work.write(f"lib/{file}", "[[ (")
    assert parse("./lib").package(work.folder) == "lib"
