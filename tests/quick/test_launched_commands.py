"""A workload's command on its way to a launcher, with a made-up torch that can't train."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.sandbox import without_calls
from tests.support.stored import store
from tests.support.workspace import wait_for
from zeromatrix.actions.sides.additions import words_of
from zeromatrix.devices.room import fitted
from zeromatrix.matrix import script
from zeromatrix.matrix.named_files import named_files
from zeromatrix.matrix.stage_guess import guessed_stage


@pytest.mark.parametrize(
    ("line", "variables", "words", "is_python"),
    [
        ("env A=1 B='x y' python3 -u train.py --n=2", {"A": "1", "B": "x y"}, ["train.py", "--n=2"], True),
        ("python -m torch.distributed.run train.py", {}, ["python", "-m", "torch.distributed.run", "train.py"], False),
        ("python -X dev train.py", {}, ["python", "-X", "dev", "train.py"], False),
        ("trl sft", {}, ["trl", "sft"], False),
        ("bare.sh 1", {}, ["bash", "bare.sh", "1"], False),
        ("./start", {}, ["/usr/bin/env", "zsh", "./start"], False),
        ("python no-suffix", {}, ["no-suffix"], True),
    ],
)
def test_what_a_line_stands_for(work, line, variables, words, is_python):
    for name, text in {"bare.sh": "true", "start": "#!/usr/bin/env zsh\r\n", "no-suffix": "pass"}.items():
        work.write(name, text)
    assert script.command(script.parse(line), work.folder) == (variables, words, is_python)


@pytest.mark.parametrize(
    ("asked", "most", "ranks"), [(8, 2, 2), (8, 6, 4), (2, 64, 2), (1, 8, 1), (3, 2, 2), (8, 1, 1)]
)
def test_the_ranks_divide_the_launchers_where_they_can(asked, most, ranks):
    assert fitted(asked, most) == ranks


def test_a_recipe_names_files_and_a_stage(work):
    work.write("sft.yaml", "deepspeed: conf/a.json  # or conf/b.json")
    for name, stage in (("a", 3), ("b", 1)):
        work.write(f"conf/{name}.json", json.dumps({"zero_optimization": {"stage": stage}}))
    assert [each.name for each in named_files(["tuner", "--config=sft.yaml"], work.folder)] == ["sft.yaml", "a.json"]
    assert guessed_stage(["tuner", "sft.yaml"], work.folder) == 3
    assert guessed_stage(["swift", "--deepspeed", "zero1"], work.folder) == 1


LEFT_OVER = "deepspeed_config:\n  zero_stage: 3\nfsdp_config:\n  fsdp_version: 2\n"


@pytest.mark.parametrize(
    ("line", "recipe", "code", "stage"),
    [
        ("torchrun train.py", "", "import torch", "ddp"),
        ("torchrun train.py", "", "import torch\n# import deepspeed\nfully_shard(model)", "fsdp2"),
        ("torchrun train.py", "", "import torch\nimport deepspeed", 2),
        ("torchrun train.py --fsdp full_shard", "", "", "fsdp2"),
        ("deepspeed train.py", "", "", 2),
        ("train.py --engine {stage}", "", "", 2),
        ("accelerate launch --config_file a.yaml train.py", f"distributed_type: MULTI_GPU\n{LEFT_OVER}", "", "ddp"),
        ("accelerate launch --config_file a.yaml train.py", f"\ufeffdistributed_type: FSDP\n{LEFT_OVER}", "", "fsdp2"),
        ("accelerate launch --config_file a.yaml train.py", f"distributed_type: DEEPSPEED\n{LEFT_OVER}", "", 3),
        ("accelerate launch --config_file a.yaml train.py --deepspeed zero1", "distributed_type: 'NO'", "", 1),
        ("tuner a.yaml", "deepspeed:\r\nfsdp: []\r\nfsdp_config: null  # later\r\nlr: 1", "", "ddp"),
        ("tuner a.yaml", "deepspeed: false\nfsdp:\n- full_shard", "", "fsdp2"),
        ("tuner a.yaml", "fsdp:\ndeepspeed:\n\n  bf16: true", "", 2),
    ],
)
def test_the_engine_that_a_command_seems_to_ask_for(work, line, recipe, code, stage):
    work.write("a.yaml", recipe)
    work.write("train.py", code)
    assert guessed_stage(line.split(), work.folder) == stage


def test_a_side_may_list_several_files_and_requirements(work, monkeypatch):
    monkeypatch.chdir(work.folder)
    for name in ("pyproject.toml", "a b.txt"):
        work.write(name, "")
    assert words_of("pyproject.toml[x] -r 'a b.txt' torch==2") == ["pyproject.toml[x]", "a b.txt", "torch==2"]
    assert [words_of(side) for side in ("a b.txt", "main:c d.txt")] == [["a b.txt"], ["main:c d.txt"]]
    assert words_of("pyproject.toml[x, y]") == ["pyproject.toml[x, y]"]


def ended(work, index, text, expect=3, **options):
    index.add("torch", "1.0")
    work.write("train.sh", text)
    work.matrix({"one": ["torch==1.0"]}, workloads={"it": {"script": "bash train.sh"}})
    work.run("run", expect=expect, **options)
    return work.row()["error"]


CHILD = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'raise KeyError(8)'], env={'PYTHONPATH': 'x'})"


@pytest.mark.parametrize(
    ("text", "code", "said"),
    [
        ("echo all done", 3, "ended without starting a launcher or a training; its last output: all done"),
        ("trainer-cli go", 3, "exit code 127: train.sh: line 1: trainer-cli: command not found"),
        ("python -c 'import gone' &> log.txt; true", 1, "ModuleNotFoundError: No module named 'gone'"),
        (f'python -c "{CHILD}" &> log.txt; true', 1, "KeyError: 8"),
        ("sbatch job.sh", 3, "stopped before `sbatch`"),
        ("srun --mem 4G uv run --frozen python -c 'raise KeyError(7)'", 1, "KeyError: 7"),
        ("srun -J test -p test uv run --with true python -c 'raise KeyError(6)'", 1, "KeyError: 6"),
        ("mpirun -np 3 -H test conda run -n test sh -c 'echo world $WORLD_SIZE'", 3, "its last output: world 3"),
        ("srun -N 2 --ntasks-per-node=4 sh -c 'echo world $WORLD_SIZE'", 3, "its last output: world 8"),
        ("mpirun -np 3 sh -c 'echo world $OMPI_COMM_WORLD_SIZE'", 3, "its last output: world 3"),
        ("srun sh -c 'echo world ${WORLD_SIZE-open}' -n 4", 3, "its last output: world open"),
        ("uv run -m gone train.py", 1, "No module named gone"),
    ],
)
def test_a_command_that_starts_no_ranks_says_why(work, index, text, code, said):
    assert said in ended(work, index, text, code)


def test_it_changes_no_file_and_installs_nothing(work, index):
    index.add("extra", "1.0")
    kept = work.write("out/best.pt", "precious")
    installs = "pip install extra; python -m pip install extra; uv pip install extra"
    steps = f"set -e; rm -rf out; {installs}; python -c 'import extra'"
    assert "No module named 'extra'" in ended(work, index, steps, 1)
    assert kept.read_text() == "precious" and "extra" not in index.asked_for()


def test_where_there_is_no_tracer_a_shell_script_is_not_run(work, index):
    kept = work.write("out/best.pt", "precious")
    said = ended(work, index, "rm -rf out", preexec_fn=without_calls("ptrace"))
    assert kept.exists() and "nothing was run" in said


def test_it_ends_its_own_processes_and_no_other_job(work, index):
    with subprocess.Popen(["sleep", "600"]) as job:
        work.write("pid", str(job.pid))
        try:
            others = f"kill -9 {job.pid}; echo {job.pid} | xargs kill; pkill -F pid"
            assert "last output: 143" in ended(work, index, f"{others}; sleep 600 & kill $!; wait $!; echo $?")
            assert job.poll() is None
        finally:
            job.kill()


@pytest.fixture
def venv(work, index):
    """The team's own, with a torch that says which one it is, and a program."""
    folder = work.folder / ".venv"
    for version in ("1.0", "2.0"):
        index.add("torch", version, code="import models\nraise ImportError(f'{__version__} {models.__version__}')")
        index.add("models", version)
    uv = [Path(sys.executable).with_name("uv"), "--quiet", "--no-cache"]
    subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
    install = [*uv, "pip", "install", "--python", folder, "--default-index", index.url]
    subprocess.run([*install, "torch==1.0", "models==1.0"], check=True)
    work.write("train.py", "")
    return folder, install


def test_an_environment_is_a_side_and_is_never_written_to(work, venv):
    def state():
        return {path: path.lstat().st_mtime_ns for path in venv[0].rglob("*")}

    before = state()
    for bump, said in (("models==2.0", "1.0 2.0"), ("torch==2.0", "2.0 1.0")):
        answer = work.run("upgrade", ".venv", "--with", bump, "--json", "--no-search", "--", "train.py", expect=1).json
        (row,) = answer["rows"]
        assert row["old"]["error"].endswith("ImportError: 1.0 1.0") and row["new"]["error"].endswith(said)
        assert len(answer["packages"]) == 1
    assert "ImportError: 1.0 1.0" in work.run("parity", "--", ".venv/bin/python", "-c", "import torch", expect=3).out
    assert (
        "has models 1.0; name the version"
        in work.run("upgrade", ".venv", "--with=models", "--", "train.py", expect=2).err
    )
    assert state() == before


def test_a_row_goes_out_of_date_with_its_environment(work, venv):
    work.matrix({"here": {"environment": ".venv"}})
    store(work, "cpu-zero2(here)")
    work.run("report")
    subprocess.run([*venv[1], "models==2.0"], check=True)
    assert "a package in .venv" in work.run("report", expect=3).text


def test_with_keeps_the_other_versions_of_old(work, index):
    index.add("torch", "1.0", code="raise ImportError('tiny')")
    index.add("models", "1.0")
    index.add("models", "2.0")
    index.add("loose", "1.0")
    work.write("train.py", "")
    work.write("a b.txt", "torch==1.0\nloose")
    work.write("more.txt", "models==1.0")
    old = "'a b.txt' more.txt"
    work.run("parity", old, "--", "train.py", expect=3)
    index.add("loose", "2.0")
    answer = work.run("upgrade", old, "--with=models==2.0", "--json", "--no-search", "--", "train.py", expect=1).json
    assert ["models" in str(each) for each in answer["packages"]] == [True]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["upgrade", "r.txt", "--", "train.py"], "name NEW, or the bump"),
        (["parity", ".", "--", "train.py"], "is no environment"),
        (["parity", "r.txt", "--with", "torch=2", "--", "train.py"], "did you mean 'torch==2'"),
        (["parity", "r.txt", "--", "bash", "gone.sh"], "no file 'gone.sh'"),
    ],
)
def test_a_wrong_command_is_named(work, words, said):
    work.write("r.txt", "torch")
    work.write("train.py", "")
    assert said in work.run(*words, expect=2).err


def test_a_patch_of_a_library_is_seen_by_the_run_and_by_no_environment(work, index, tmp_path):
    """The environment's files are hard links into uv's cache, which other projects share."""
    index.add("models", "1.0", code="WHO = 'the release'")
    index.add("torch", "1.0", requires=["models"])
    work.write("patch.py", "WHO = 'the patch'")
    show = "python -c 'import models, torch; print(models.WHO)'"
    patching = f"""cp patch.py "$(python -c 'import models; print(models.__file__)')"; {show}"""
    work.matrix({"one": ["torch==1.0"]}, workloads={"it": {"script": "bash train.sh"}})
    for text, said in ((patching, "the patch"), (show, "the release")):
        work.write("train.sh", text)
        work.run("run", expect=3, env={"UV_CACHE_DIR": str(tmp_path / "uv")})
        assert work.row()["error"].endswith(said)
        assert not [path for path in (tmp_path / "uv").rglob("*.py") if b"the patch" in path.read_bytes()]
    kept = {path.parents[1].name for path in (tmp_path / "my cache/envs").rglob("__init__.*.pyc")}
    assert {"models", "torch"} <= kept


@pytest.mark.parametrize("guards_too", [False, True])
def test_a_killed_run_leaves_nothing_in_the_temporary_folder_or_in_shared_memory(work, index, guards_too):
    segment = Path(f"/dev/shm/zeromatrix-test-{os.getpid()}")
    index.add("torch", "1.0")
    work.write("train.sh", f"echo x > {segment}; sleep 600")
    work.matrix({"one": ["torch==1.0"]}, workloads={"it": {"script": "bash train.sh"}})
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:
        env = {"TMPDIR": temporary}
        running = work.start("run", env=env)
        wait_for(segment.exists, 60)
        victims = psutil.Process(running.pid).children(recursive=True) if guards_too else []
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for victim in (psutil.Process(running.pid), *victims):
                with contextlib.suppress(psutil.NoSuchProcess):
                    act(victim)
        running.communicate()
        if guards_too:
            assert segment.exists()
            work.run("clean", "--all", env=env)
        wait_for(lambda: not segment.exists() and not list(Path(temporary).glob("zeromatrix-*")), 30)
