"""The real installer against indexes on loopback."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.index import Index, source_tree, wheel
from tests.support.machine import environments, newest_versions
from tests.support.workspace import ROOT, commit, finish, git, wait_for

PASSWORD = "s3cr3t/pw"
QUOTED = "s3cr3t%2Fpw"


def install(work, *words, **options):
    return work.run("run", "--install-only", *words, **options)


@pytest.fixture
def vendor():
    with Index(password=PASSWORD, unknown=403) as served:
        yield served


def assert_no_password(work, done):
    files = [
        path for folder in (work.results, Path(os.environ["ZEROMATRIX_CACHE"]) / "envs") for path in folder.rglob("*")
    ]
    texts = [done.text.encode(), *(path.read_bytes() for path in files if path.is_file() and not path.is_symlink())]
    assert not [text for text in texts if b"s3cr3t" in text]


@pytest.mark.parametrize("by", ["address", "variable", "netrc", "override"])
def test_a_tied_package_comes_from_its_index_alone(work, index, vendor, monkeypatch, tmp_path, by):
    vendor.add("torch", "2.3.1+xpu", ["helper"], code="raise ImportError('tiny')")
    vendor.add("helper", "9.0+vendor")
    index.add("torch", "99.0")
    index.add("helper", "1.0")
    decoy, data = wheel("torch", "100.0")
    (tmp_path / decoy).write_bytes(data)
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    url = {"address": vendor.with_password(QUOTED), "variable": vendor.with_password("${PW}"), "netrc": vendor.url}
    monkeypatch.setenv("PW", PASSWORD)
    if by == "netrc":
        monkeypatch.setenv("NETRC", str(work.write("netrc", f"machine 127.0.0.1 login user password {PASSWORD}")))
    if by == "override":
        monkeypatch.setenv("ZEROMATRIX_INDEX_MY_VENDOR", url["address"])
    work.matrix(
        {"one": [{"index": "my-vendor", "packages": ["torch"]}]},
        indexes={"my-vendor": url.get(by, f"{index.root}/gone/")},
    )

    done = work.run("run", expect=1)

    assert newest_versions() == {"torch": "2.3.1+xpu", "helper": "1.0"}
    assert vendor.asked_for() == {"torch"} and "torch" not in index.asked_for()
    assert (work.row()["phase"], work.row()["error"]) == ("import", "ImportError: tiny")
    assert_no_password(work, done)


def test_flat_pages_wheel_urls_and_no_deps(work, index):
    with Index() as page:
        page.add("flat", "1.0+xpu")
        url = page.add("direct", "2.0")
        index.add("flat", "5.0")
        index.add("bare", "1.0", ["unwanted"])
        entries = [{"index": "page", "packages": "flat"}, url, {"packages": "bare", "no_deps": True}]
        work.matrix({"one": entries}, indexes={"page": {"url": f"{page.root}/flat/", "flat": True}})
        install(work)
    assert newest_versions() == {"flat": "1.0+xpu", "direct": "2.0", "bare": "1.0"}
    assert work.runs() == []


@pytest.mark.parametrize("fault", ["closed", "wrong password", "403", "unset variable", "drop"])
def test_an_index_fault_is_an_error_and_the_next_run_works(work, vendor, monkeypatch, fault):
    with Index() as closed:
        pass
    vendor.add("other" if fault == "403" else "torch", "1.0")
    vendor.fault = "drop" if fault == "drop" else None
    good = vendor.with_password(QUOTED)
    url = {
        "closed": closed.with_password(QUOTED),
        "wrong password": vendor.with_password("s3cr3t-old"),
        "unset variable": vendor.with_password("${NOT_SET}"),
    }
    work.matrix({"one": [{"index": "vendor", "packages": "torch==1.0"}]}, indexes={"vendor": url.get(fault, good)})

    done = work.run("run", expect=3)

    assert (work.row()["status"], work.row()["phase"], work.row()["breaks"]) == ("error", "install", "")
    assert {"unset variable": "NOT_SET", "drop": "Failed to download"}.get(fault, "127.0.0.1") in work.row()["error"]
    assert_no_password(work, done)
    vendor.add("torch", "1.0")
    vendor.fault = None
    install(work, env={"ZEROMATRIX_INDEX_VENDOR": good})
    assert newest_versions() == {"torch": "1.0"}


@pytest.mark.parametrize(
    "entries",
    [
        ["torch==7"],
        ["nothing"],
        ["torch==1.0", "picky"],
        ["torch==1.0", {"then": ["picky"]}],
        ["torch==1.0", {"then": ["torch==2.0"]}],
    ],
)
def test_pins_that_cannot_be_resolved_fail(work, index, entries):
    index.add("torch", "1.0")
    index.add("torch", "2.0")
    index.add("picky", "1.0", ["torch>=2"])
    work.matrix({"one": entries})
    work.run("run", expect=1)
    assert (work.row()["status"], work.row()["phase"]) == ("failed", "install")
    assert environments() == []


def test_a_later_step_fits_itself_to_the_earlier_pins(work, index):
    for version in ("1.0", "2.0"):
        index.add("torch", version)
        index.add("vision", version, [f"torch=={version}"])
    work.matrix({"one": ["torch==1.0", {"then": ["vision"]}]})
    install(work)
    assert newest_versions() == {"torch": "1.0", "vision": "1.0"}


def test_a_workloads_requirement_is_added_to_the_stack_and_can_be_swapped(work, index):
    index.add("torch", "1.0")
    index.add("models", "1.0", ["torch"])
    index.add("models", "2.0", ["torch"])
    work.matrix({"one": ["torch==1.0"]}, workloads={"mlp": {"install": "models==1.0"}})
    install(work)
    assert newest_versions() == {"torch": "1.0", "models": "1.0"}
    install(work, "--with", "models==2.0")
    assert newest_versions() == {"torch": "1.0", "models": "2.0"}


def test_pips_indexes_count_and_its_constraints_do_not(work, index, monkeypatch):
    index.add("torch", "1.0")
    with Index() as extra:
        extra.add("torch", "0.5")
        extra.add("other", "2.0")
        index.add("other", "1.0")
        limit = work.write("limit.txt", "torch<1")
        config = work.write(
            "pip.conf",
            f"[global]\nindex-url = {index.url}\n[install]\nextra-index-url = {extra.url}\nconstraint = {limit}",
        )
        monkeypatch.delenv("PIP_INDEX_URL")
        work.matrix({"one": ["torch", "other"]})
        install(work, env={"PIP_CONFIG_FILE": str(config), "UV_CONSTRAINT": str(limit)})
    assert newest_versions() == {"torch": "1.0", "other": "2.0"}


def test_one_environment_for_a_stack_until_a_pin_changes_or_a_refresh(work, index):
    index.add("torch", "1.0")
    work.matrix({"one": ["torch>=1"]}, stages=[0, 1, 2, 3])
    assert install(work).out.count("installing") == 1
    index.add("torch", "2.0")
    index.requests.clear()
    install(work)
    assert (index.requests, newest_versions()) == ([], {"torch": "1.0"})
    assert install(work, "--refresh").out.count("installing") == 1
    assert (len(environments()), newest_versions()) == (1, {"torch": "2.0"})
    work.matrix({"one": ["torch==1.0"]})
    install(work)
    assert (len(environments()), newest_versions()) == (2, {"torch": "1.0"})


def test_a_failed_refresh_keeps_the_working_environment(work, index):
    index.add("torch", "1.0")
    work.matrix({"one": ["torch"]})
    install(work)
    index.add("torch", "2.0")
    index.fault = "drop"
    install(work, "--refresh", expect=3)
    assert "installing" not in install(work).out


def test_two_runs_at_once_build_once(work, index):
    index.add("torch", "1.0", code="raise ImportError('tiny')")
    work.matrix({"one": ["torch==1.0"]}, stages=[2, 3])
    outputs = [finish(process, 1).out for process in [work.start("run", f"cpu-zero{stage}") for stage in (2, 3)]]
    assert sum(output.count(": installing") for output in outputs) == 1
    assert [row["error"] for row in work.csv()] == ["ImportError: tiny"] * 2


@pytest.mark.parametrize("damage", ["interpreter", "package"])
def test_a_damaged_environment_is_built_again(work, index, damage):
    index.add("torch", "1.0")
    work.matrix({"one": ["torch"]})
    install(work)
    ((folder, _),) = environments()
    if damage == "interpreter":
        (folder / "bin/python").unlink()
    else:
        shutil.rmtree(next(folder.glob("lib/*/site-packages/torch-1.0.dist-info")))
    assert "installing" in install(work).out
    assert not folder.exists()


def test_a_missing_python_is_an_error(work):
    work.matrix({"one": {"install": ["torch"], "python": "3.99"}})
    work.run("run", expect=3)
    assert "no Python 3.99" in work.row()["error"]


def test_the_users_packages_do_not_leak_in(work, index):
    index.add("torch", "1.0", code="import leaked")
    work.write("leaks/leaked.py", "")
    user_site = work.folder / f"user/lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
    work.write(user_site / "leaked.py", "")
    work.matrix({"one": ["torch"]})
    path = os.pathsep.join([str(work.folder / "leaks"), str(ROOT)])
    work.run("run", expect=1, env={"PYTHONPATH": path, "PYTHONUSERBASE": str(work.folder / "user")})
    assert work.row()["error"] == "ModuleNotFoundError: No module named 'leaked'"


def test_a_checkout_is_installed_with_extras_again_when_changed_and_never_written_to(work, index):
    index.add("tools", "1.0")
    index.add("setuptools", "80")
    source_tree(work.folder, "deepspeed", "0.1", ["tools; extra == 'dev'"], code="A = 1")
    work.matrix({"one": [".[dev,autotuning]"]})
    commit(work.folder)
    work.run("run", expect=1)
    assert newest_versions() == {"deepspeed": "0.1", "tools": "1.0", "setuptools": "80"}
    assert git(work.folder, "status", "--short") == "?? results/"
    assert "installing" not in install(work).out
    assert "No module named 'torch'" in work.run("report", expect=1).out

    work.write("code.py", "A = 2")
    assert "out of date" in work.run("report", expect=3).out
    install(work)
    assert "A = 2" in next(environments()[-1][0].glob("lib/*/site-packages/deepspeed/__init__.py")).read_text()


def test_a_branch_is_resolved_on_every_run_unless_told_not_to(work, tmp_path):
    repository = source_tree(tmp_path / "lib", "lib", "1.0")
    first = commit(repository)
    work.matrix({"one": [f"git+{repository.as_uri()}@main"]})
    install(work)
    commit(source_tree(repository, "lib", "2.0"))
    work.nox("--install-only", "-R")
    assert newest_versions() == {"lib": "1.0"}
    install(work)
    assert newest_versions() == {"lib": "2.0"}
    install(work, "--with", f"lib @ git+{repository.as_uri()}@{first[:9]}")
    assert newest_versions() == {"lib": "1.0"}
    install(work, "--with", f"git+{repository.as_uri()}@nowhere", expect=1)


def test_bytecode_is_shared_between_stacks_on_one_torch(work, index):
    index.add("torch", "1.0", code="raise ImportError(__file__)")
    index.add("extra", "1.0")
    work.matrix({"one": ["torch"], "two": ["torch", "extra"]})
    work.run("run", expect=1)
    first, second = (next(folder.glob("lib/*/site-packages/torch/__pycache__/*.pyc")) for folder, _ in environments())
    assert first.samefile(second)
    assert environments()[1][0].name in work.row(stack="two")["error"]


def test_clean_frees_idle_environments_only(work, index):
    flag = work.folder / "running"
    index.add("torch", "1.0", code=f"import pathlib, time\npathlib.Path({str(flag)!r}).touch()\ntime.sleep(600)")
    index.add("idle", "1.0")
    work.matrix({"busy": ["torch"], "idle": ["idle"]})
    install(work)
    running = work.start("run", "cpu-zero2(busy)")
    wait_for(flag.exists)

    def states(*words):
        return {entry["stack"]: entry["state"] for entry in work.run("clean", "--json", *words).json["environments"]}

    assert states() == states("--older-than", "1") == {"cpu/busy": "in use", "cpu/idle": "idle"}
    assert states("--all") == {"cpu/busy": "in use", "cpu/idle": "removed"}
    running.terminate()
    finish(running, 130)
    assert states("--all") == {"cpu/busy": "removed"}
    assert environments() == []


@pytest.mark.parametrize(
    ("accelerator", "install", "vision", "flavour"),
    [
        ("cpu", ["torch==2.8.0", "torchvision"], ["cpu", "cu128"], "cpu"),
        ("cpu", ["deepspeed", "torchvision"], ["cpu", "cu128"], "cpu"),
        ("cpu", ["torchvision==0.23"], ["cpu", "cu128"], "cpu"),
        ("cpu", ["deepspeed", "torch==2.8.0+cu128", "torchvision"], ["cpu", "cu128"], "cu128"),
        ("cpu", ["torch==2.8.0", "torchvision"], ["cu128"], "cu128"),
        ("cuda", ["torch==2.8.0", "torchvision"], ["cpu", "cu128"], "cu128"),
    ],
    ids=["pinned", "brought along", "without DeepSpeed", "asked for", "half on offer", "a device"],
)
def test_a_cpu_stack_takes_the_cpu_builds_where_the_index_has_them(work, index, accelerator, install, vision, flavour):
    index.add("torch", "2.8.0+cpu")
    index.add("torch", "2.8.0+cu128", requires=["nvidia-cublas"])
    index.add("deepspeed", "1.0", requires=["torch"])
    for name in ("nvidia-cublas", "setuptools"):
        index.add(name, "1.0")
    for each in vision:
        index.add("torchvision", f"0.23+{each}", requires=["torch==2.8.0"])
    work.matrix({"one": install}, accelerator)
    work.run("run", "--install-only")
    versions = newest_versions()
    assert (versions["torch"], versions["torchvision"]) == (f"2.8.0+{flavour}", f"0.23+{flavour}")
    assert ("nvidia-cublas" in versions) == (flavour != "cpu")


def test_inductor_gets_its_setuptools_without_deepspeed(work, index):
    index.add("torch", "2.8.0", module="torch/_inductor")
    index.add("setuptools", "80")
    work.matrix({"one": ["torch==2.8.0"]}, stages=["ddp"])
    work.run("run", "--install-only")
    assert newest_versions() == {"torch": "2.8.0", "setuptools": "80"}
