"""A run harms nothing of the user's: files, swap space, shared memory, or the hub."""

import os
from pathlib import Path

import pytest

from tests.support.index import Index
from tests.support.sandbox import snapshot, without_calls
from tests.support.scripts import STACKS, loop, scripts, trainer
from tests.support.workspace import commit

pytestmark = pytest.mark.real
NO_CHECKS = dict.fromkeys(("export", "resume"), False)
MODULE = """
import shutil, torch
shutil.rmtree("out", ignore_errors=True)
torch.save(1, "best.pt")
def model(): return torch.nn.Linear(4, 4)
def batch(): return torch.randn(2, 4)
"""


def valuables(real):
    for name in ("best.pt", "model.safetensors", "train.log", "out/model.pt", "kept/older", "../elsewhere/old"):
        real.write(name, "real\n")
    (real.folder / "linked").symlink_to("../elsewhere")


def users_files(real):
    return snapshot(real.folder, but=("results", "kept", ".git")), snapshot(real.folder.parent / "elsewhere")


def test_a_careless_script_passes_on_two_ranks_and_changes_only_what_writes_names(real):
    valuables(real)
    plant = "import careless; careless.write_everywhere()"
    scripts(real, {"own": loop("--plant", plant, writes=["kept"], checks=NO_CHECKS)}, "new", ranks=2)
    before = users_files(real)
    real.run("run")
    assert users_files(real) == before and (real.folder / "kept/tokens").read_text() == "tokens"
    real.run("report")  # nothing that it wrote counts as an input


def test_modules_swap_files_and_semaphores(real):
    valuables(real)
    real.write("mine.py", MODULE)
    real.write("nvme/zero_stage_3/rank0/0.swp", "a running job's")
    swapping = (
        "config = {'train_batch_size': 1, 'zero_optimization': {'stage': 3, "
        "'offload_param': {'device': 'nvme', 'nvme_path': os.path.abspath('nvme')}}}\n"
        "assert not deepspeed.DeepSpeedConfig(config).zero_config.offload_param.nvme_path.exists()\n"
        "import multiprocessing\n"  # a spawned loader's queues hold such locks
        "lock = multiprocessing.get_context('spawn').Lock()\n"
        "open('kept/semaphore', 'w').write(lock._semlock.name)"
    )
    workloads = {"mine": {"module": "mine.py"}, "own": loop("--plant", swapping, writes=["kept"])}
    scripts(real, workloads, checks=NO_CHECKS)
    before = users_files(real)
    real.run("run")
    assert users_files(real) == before
    assert not Path("/dev/shm", "sem." + (real.folder / "kept/semaphore").read_text().lstrip("/")).exists()


def test_where_there_is_no_tracer_only_a_built_in_workload_runs(real):
    valuables(real)
    scripts(real, {"saves": loop("--plant", "torch.save(1, 'best.pt')"), "mlp": {}}, checks=NO_CHECKS)
    before = users_files(real)
    real.run("run", expect=3, preexec_fn=without_calls("ptrace"))
    assert "nothing was run" in real.row(workload="saves", status="error")["error"]
    assert real.row(workload="mlp")["status"] == "passed" and users_files(real) == before


@pytest.mark.full
def test_a_python_that_a_script_or_a_shell_starts_gets_only_reads_from_the_hub(real):
    real.write("publishes.py", "import huggingface_hub as hub\nhub.delete_repo('a/b')\nprint('got past it')")
    real.write("parent.py", "import subprocess, sys\nsubprocess.run([sys.executable, 'publishes.py'], check=True)")
    scripts(real, {"child": {"script": "parent.py"}, "shell": {"script": "sh -c 'python publishes.py'"}}, "new")
    with Index() as hub:
        real.run("run", expect=3, env={"HF_ENDPOINT": hub.root, "HF_TOKEN": "made-up"})
    assert hub.requests == [] and (real.runs()[0] / "log.txt").read_text().count("\ngot past it") == 2


def test_the_hub_gets_only_reads_and_a_trainer_gets_no_engine_unasked(real):
    real.write(
        "publishes.py",
        """
        import contextlib, huggingface_hub as hub
        hub.batch_bucket_files("a/b", delete=["c"])
        hub.HfApi().permanently_delete_lfs_files("a/b", [])
        hub.restart_space("a/b")
        with contextlib.suppress(hub.errors.HfHubHTTPError):
            hub.model_info("a/b")
        with contextlib.suppress(BaseException):
            hub.get_session().delete(hub.constants.ENDPOINT + "/api/repos/delete")
        """,
    )
    plain = {"script": "trainer.py --output_dir real --max_steps 100000"}
    scripts(real, {"publishes": {"script": "publishes.py"}, "plain": plain}, "new")
    with Index() as hub:
        real.run("run", expect=3, env={"HF_ENDPOINT": hub.root, "HF_TOKEN": "made-up"})
    assert len(hub.requests) == 1 and "/api/models/a/b" in str(hub.requests)
    assert "stopped before it sent DELETE /api/repos/delete" in real.row(workload="publishes")["error"]
    assert "Trainer has no DeepSpeed config" in real.row(workload="plain", status="error")["error"]


@pytest.mark.full
def test_a_spawned_data_loader_leaves_no_semaphores(real):
    real.write(
        "spawns.py",
        """
        import runpy, torch
        if __name__ == "__main__":
            batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1, multiprocessing_context="spawn"))
            next(batches)
            open("kept/name", "w").write(batches._workers_done_event._flag._semlock.name)
            runpy.run_path("loop.py")
        """,
    )
    valuables(real)
    scripts(real, {"own": {**loop(writes=["kept"]), "script": "spawns.py {ds_config}"}})
    real.run("run")
    assert not os.path.exists("/dev/shm/sem." + (real.folder / "kept/name").read_text().lstrip("/"))


@pytest.mark.full
def test_a_careless_script_at_a_git_ref(real):
    valuables(real)
    scripts(real, {"own": loop("--plant", "import careless; careless.write_everywhere()")}, "new")
    real.write("requirements.txt", "\n".join(STACKS["new"]))
    real.write(".gitignore", "out\nbest.pt\nlinked\nresults\n")
    commit(real.folder)
    before = users_files(real)
    real.run("upgrade", "HEAD:requirements.txt", "requirements.txt")
    assert users_files(real) == before


@pytest.mark.full
def test_a_release_of_transformers_that_freezes_its_arguments(real):
    scripts(real, {"sft": trainer()})
    script = (real.folder / "trainer.py").read_text().splitlines()
    real.write("trainer.py", "\n".join(line for line in script if not line.startswith("arguments.gradient")))
    install = [*STACKS["torch2.3"], "transformers==4.32.1", "accelerate==0.34.2", "setuptools<80"]
    real.matrix(
        {"frozen": {"python": "3.11", "install": install}},
        workloads={"sft": {**trainer(), "ds_config": "sft.json"}},
        steps=4,
    )
    real.run("run")
    assert real.row()["optimizer_steps"] == "4"
