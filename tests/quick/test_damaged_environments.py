"""An environment whose files were deleted or cut short is built again."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support.machine import environments
from zeromatrix.base import locks
from zeromatrix.environment import inventory
from zeromatrix.environment.cache import Environment

CODE = "raise ImportError('whole')"


def installed(pattern):
    return next(environments()[-1][0].glob(f"lib/*/site-packages/{pattern}"))


def install(work, *words):
    return work.run("run", "--install-only", *words).out


@pytest.fixture
def built(work, index):
    index.add("helper", "1.0", code=CODE)
    index.add("torch", "1.0", ["helper"], code="import helper")
    work.matrix({"one": ["torch"], "two": ["helper"]})
    install(work, "cpu-zero2(one)")
    return work


def test_a_deleted_package_is_put_back(built):
    shutil.rmtree(installed("helper"))
    assert "installing" in install(built, "cpu-zero2(one)")
    assert CODE in installed("helper/__init__.py").read_text()


@pytest.mark.parametrize("checksums", [True, False])
def test_a_truncated_file_is_downloaded_again_as_the_cache_shares_it(work, index, checksums):
    index.add("torch", "1.0", code=CODE, checksums=checksums)
    work.matrix({"one": ["torch"]})
    install(work)
    assert installed("torch/__init__.py").stat().st_nlink > 1
    os.truncate(installed("torch/__init__.py"), 5)
    install(work)
    assert CODE in installed("torch/__init__.py").read_text()


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 5)], ids=["deleted", "truncated"])
def test_a_new_environment_does_not_take_over_the_caches_damage(built, damage):
    damage(next(Path(os.environ["ZEROMATRIX_CACHE"]).glob("uv/archive-*/*/helper/__init__.py")))
    install(built, "cpu-zero2(two)")
    assert CODE in installed("helper/__init__.py").read_text()


def test_truncated_bytecode_is_compiled_again(built):
    built.run("run", "cpu-zero2(one)", expect=1)
    os.truncate(installed("helper/__pycache__/*.pyc"), 30)
    built.run("run", expect=1)
    assert [row["error"] for row in built.csv()] == [
        "ImportError: whole",
        "ModuleNotFoundError: No module named 'torch'",
    ]


def test_a_file_with_a_new_time_is_judged_by_its_content(built):
    ((folder, _),) = environments()
    file = installed("helper/__init__.py")
    os.utime(file, (1, 1))
    assert not inventory.damage(folder)
    file.write_bytes(bytes(file.stat().st_size))
    assert inventory.damage(folder).changed == [str(file.relative_to(folder))]


def test_metadata_that_its_record_misstates_is_no_damage(built):
    """As in the real wheel of IPEX 2.8."""
    ((folder, _),) = environments()
    metadata = installed("helper-*/METADATA")
    metadata.write_text(metadata.read_text().rstrip())
    assert not inventory.against_records(folder)
    inventory.take(folder)
    os.utime(metadata, (1, 1))
    assert not inventory.damage(folder)


def test_an_environment_from_before_inventories_is_checked_by_its_records(built):
    ((folder, _),) = environments()
    (folder / inventory.FILE).unlink()
    assert not inventory.damage(folder)
    (folder / inventory.FILE).unlink()
    installed("helper/__init__.py").unlink()
    assert "helper/__init__.py is missing" in str(inventory.damage(folder))


def test_a_command_keeps_its_build_cache_when_a_lower_one_becomes_free(tmp_path):
    """Its fork server knows only that one."""
    environment, other_command = Environment(tmp_path, None, {}), locks.try_lock(tmp_path / "caches/cell0.lock")
    with environment.build_cache("cell") as first:
        other_command.release()
    assert locks.is_held(tmp_path / "caches/cell1.lock")
    with environment.build_cache("cell") as second, environment.build_cache("cell") as beside:
        assert [each.folder.name for each in (first, second, beside)] == ["cell1", "cell1", "cell0"]
