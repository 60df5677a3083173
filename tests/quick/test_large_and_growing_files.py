"""Requirements files near their size limit, and files that change in a checkout during a run."""

import pytest

from tests.support.index import source_tree
from tests.support.workspace import commit
from zeromatrix.base.errors import UsageError
from zeromatrix.matrix import pip_internals, requirement_files

HASHES = "".join(f" \\\n    --hash=sha256:{number:064}" for number in range(20))


def read(tmp_path, text):
    (tmp_path / "r.txt").write_text(text)
    return requirement_files.read(requirement_files.Reference("r.txt"), tmp_path).packages


def test_pins_and_hashes_are_read_without_a_parser_for_each_line(tmp_path, monkeypatch):
    monkeypatch.setattr(pip_internals, "parse_line", None)
    packages = read(tmp_path, "".join(f"p{number}==1.0{HASHES}\n    # via a\n" for number in range(8000)))
    assert (len(packages), packages[-1].hashes[19]) == (8000, f"sha256:{19:064}")


def test_a_flood_of_one_line_is_one_package(tmp_path):
    assert len(read(tmp_path, "torch==1.0\n" * 30_000)) == 1


@pytest.mark.parametrize(
    ("line", "count", "cause"),
    [("p{}==1\n", 30_000, "20000 different"), ("--pre\n", 3000, "2000 lines"), ("a{} ", 30_000, "100000 characters")],
)
def test_more_than_an_environment_can_hold_is_refused(tmp_path, line, count, cause):
    with pytest.raises(UsageError, match=rf"r.txt:\d+: .* the limit of {cause}"):
        read(tmp_path, "".join(map(line.format, range(count))))


@pytest.mark.parametrize(
    ("name", "tracked", "voids"),
    [("train.log", False, False), ("logs/slurm-1.out", False, False), ("kept.log", True, True), ("a.dat", False, True)],
)
def test_a_log_may_grow_in_a_checkout_and_any_other_file_is_named(work, index, name, tracked, voids):
    source_tree(work.folder, "lib", "1.0")
    work.matrix({"one": ["torch", "."]})
    commit(work.folder)
    path = work.write(name, "")
    if tracked:
        commit(work.folder)
    index.add("torch", "1.0", code=f"open({str(path)!r}, 'a').write('more')\nraise ImportError('its own fault')")
    out = work.run("run", expect=3 if voids else 1).out
    assert (f"its files changed while it ran: {name};" if voids else "its own fault") in out
