"""The commands that teams start their training with, on real launchers."""

import json

import pytest

from tests.support import machine
from tests.support.parity import axes_of, first_difference, statuses
from tests.support.scripts import CONFIG, NO_SLOW_CHECKS, STACKS, fine_tune, scripts, two_sides
from tests.support.stand_in import on_the_stand_in

pytestmark = pytest.mark.real
full = pytest.mark.full
# It notes how each rank was started, and then trains.
NOTING = """
    import json, os, runpy, sys
    told = {"arguments": sys.argv[1:], "folder": os.path.basename(os.getcwd()), "variables": dict(os.environ)}
    json.dump(told, open(f"{os.path.dirname(__file__)}/seen/{os.environ['RANK']}.json", "w"))
    sys.argv = ["loop.py", os.environ.get("CONFIG", "ds.json")]
    runpy.run_path(f"{os.path.dirname(__file__)}/loop.py", run_name="__main__")
"""


def started(real, line, expect=0, **keys):
    """The row, and what each rank was told."""
    real.write("noting.py", NOTING)
    real.write("ds.json", json.dumps(CONFIG))
    (real.folder / "seen").mkdir()
    scripts(real, {"it": {"script": line, "writes": ["seen"], "checks": NO_SLOW_CHECKS, "steps": 2, **keys}})
    real.run("run", expect=expect)
    return real.row(), [json.loads(file.read_text()) for file in sorted((real.folder / "seen").iterdir())]


def test_a_shell_script_is_followed_to_its_launcher_and_no_further(real):
    real.write("hosts", "one.invalid slots=4\ntwo.invalid slots=4")
    real.write("settings.sh", "export API_TOKEN=s3cretvalue9 PYTHONPATH=lib PATH=/usr/bin:/bin RANK=5")
    real.write(
        "train.sh",
        """
        set -ex
        source settings.sh
        mkdir work && cd work && cp ../ds.json made.json
        CONFIG=made.json deepspeed --hostfile ../hosts ../noting.py --name "$1" 2>&1 | tee log.txt
        touch ../seen/after
        """,
    )
    row, ranks = started(real, "FRONT=1 bash train.sh 'a b'")
    assert (row["status"], row["ranks"]) == ("passed", "2")
    assert "rank count of 8 was set to 2, and the accumulation was raised from 3 to 12" in row["note"]
    assert [each["arguments"] for each in ranks] == [[f"--local_rank={rank}", "--name", "a b"] for rank in (0, 1)]
    assert {(each["folder"], each["variables"]["FRONT"], each["variables"]["API_TOKEN"]) for each in ranks} == {
        ("work", "1", "s3cretvalue9")
    }
    assert not (real.folder / "work").exists()
    assert not [path for path, content in real.stored_bytes().items() if b"s3cretvalue9" in content]
    real.write("settings.sh", "export CHANGED=1")
    assert "settings.sh" in real.run("report", expect=3).text


SELF_STARTING = """
    import subprocess, sys
    subprocess.run([sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "noting.py"], check=True)
    open("seen/after", "w")
"""


@full
@pytest.mark.parametrize(
    ("line", "keys", "arguments"),
    [
        ("torchrun --nproc-per-node 1 noting.py x", {}, [["x"]]),
        ("torchrun --nproc-per-node gpu -m noting", {"ranks": 2}, [[], []]),
        ("torchrun --nproc-per-node 8 noting.py", {"ranks": 1}, [[]]),
        (
            "python -m torch.distributed.launch --nproc_per_node 2 noting.py",
            {},
            [["--local-rank=0"], ["--local-rank=1"]],
        ),
        ("python -m deepspeed.launcher.runner --include localhost:0,1 --no_local_rank noting.py", {}, [[], []]),
        ("torchrun --nproc-per-node 2 --no-python sh -c 'python noting.py y'", {}, [["y"], ["y"]]),
        ("sh -c 'nohup deepspeed --num_gpus 1 --module noting > log.txt &'", {}, [["--local_rank=0"]]),
        ("mpirun -np 2 -H one.invalid,two.invalid python -W ignore noting.py", {}, [[], []]),
        ("python start.py", {}, [[], []]),
    ],
)
def test_each_launcher_gives_its_ranks_and_arguments(real, line, keys, arguments):
    real.write("start.py", SELF_STARTING)
    row, ranks = started(real, line, **keys)
    assert (row["status"], int(row["ranks"])) == ("passed", len(arguments))
    assert [each["arguments"] for each in ranks] == arguments


@full
def test_accelerate_launch_gives_its_config_and_trainer_keeps_the_global_batch(real):
    real.write(
        "zero.yaml",
        """
        distributed_type: DEEPSPEED
        num_processes: 8
        mixed_precision: bf16
        deepspeed_config: {zero_stage: 3, zero3_init_flag: true}
        """,
    )
    arguments = fine_tune()["script"].replace("--deepspeed {ds_config}", "--bf16")
    workload = {"script": f"accelerate launch --config_file zero.yaml {arguments}", "checks": NO_SLOW_CHECKS}
    scripts(real, {"it": workload}, "new")
    real.run("run")
    row = real.row()
    assert (row["status"], row["ranks"], row["dtype"]) == ("passed", "2", "bf16")
    assert "stage of 3 was set to 2" in row["note"] and "raised from 4 to 16" in row["note"]


@full
def test_a_loop_with_trainers_two_options_needs_no_placeholder(real):
    real.write("train.sh", "torchrun --nproc-per-node 4 splittable.py --mean batch $SPLIT")
    split = "SPLIT='--per_device_train_batch_size 2 --gradient-accumulation-steps=3'"
    scripts(real, {"it": {"script": f"{split} bash train.sh", "checks": NO_SLOW_CHECKS}})
    answer = real.run("parity", "--json", "--only=accumulation,ranks", expect=1).json
    assert statuses(answer) == {"accumulation": "failed", "ranks": "passed"}
    assert axes_of(answer)["accumulation"]["detail"].startswith("With accumulation 6")


@full
def test_on_devices_it_takes_those_that_there_are_whatever_the_script_names(real):
    real.write(
        "train.sh", "CUDA_VISIBLE_DEVICES=4,5,6,7 HABANA_VISIBLE_MODULES=7 deepspeed --no_local_rank splittable.py"
    )
    on_the_stand_in(real, {"it": {"script": "bash train.sh", "checks": NO_SLOW_CHECKS}})
    real.run("run")
    assert [real.row()[name] for name in ("status", "device", "ranks")] == ["passed", "hpu", "2"]


@full
def test_a_shell_script_that_passes_no_argument_on_is_restarted(real):
    real.write("train.sh", "mkdir -p out; torchrun --nproc-per-node 1 splittable.py --save out $MORE &> out/log.txt")
    scripts(real, {"it": {"script": "bash train.sh", "restart": "--resume out"}})
    assert statuses(real.run("parity", "--json", "--only=restart").json) == {"restart": "passed"}
    forgetful = real.run("parity", "--json", "--only=restart", expect=1, env={"MORE": "--forgetful"}).json
    assert first_difference(forgetful, "restart")[0] == "data" and not (real.folder / "out").exists()


def lightning(real, workloads, **top):
    workloads = {name: {"script": f"lit.py {more}"} for name, more in workloads.items()}
    two_sides(real, workloads, {"lit": [*STACKS["torch2.13"], "lightning==2.6.6"]}, steps=6, **top)


@full
def test_lightning_passes_on_a_cpu_and_leaves_the_users_checkpoints(real):
    kept = real.write("checkpoints/last.ckpt", "precious")
    lightning(real, {"it": ""}, stages=[3])
    answer = real.run("parity", "--json").json
    assert statuses(answer) == dict.fromkeys(["stage", "ranks", "restart"], "passed")
    assert "rank count of 4 was set to 2, and that changes the global batch" in answer["rows"][0]["note"]
    assert list(kept.parent.iterdir()) == [kept] and not (real.folder / "lightning_logs").exists()


@full
def test_lightning_fails_where_it_should(real):
    workloads = {"twice": "--accumulation 2", "inside": "--save_every 50", "ddp": "--strategy ddp"}
    lightning(real, workloads, ranks=1, checks={"settings": False, "export": False})
    answer = real.run("parity", "--json", "--only=accumulation,restart", expect=1).json
    assert statuses(answer, "twice") == {"accumulation": "failed", "restart": "passed"}
    assert "a steady factor of 8" in axes_of(answer, "twice")["accumulation"]["detail"]
    assert first_difference(answer, "restart", "inside")[0] == "data"
    assert axes_of(answer, "ddp") == {} and "no DeepSpeed strategy" in answer["rows"][2]["error"]


@full
def test_an_upgrade_of_lightning_is_go_and_says_that_no_epoch_ended(real):
    lightning(real, {"it": ""}, ranks=1)
    answer = real.run("upgrade", "lit", "--with=lightning==2.5.5", "--json").json
    assert any("Lightning saves between epochs" in each["reason"] for each in answer["not_checked"])


EXTENSION = """
    import setuptools
    from torch.utils.cpp_extension import BuildExtension, CppExtension
    modules = [CppExtension("built_for", ["built_for.cpp"], extra_compile_args=["-O0"])]
    setuptools.setup(name="built-for", version="1", ext_modules=modules, cmdclass={"build_ext": BuildExtension})
"""
SOURCE = """
    #include <Python.h>
    #include <c10/core/ScalarType.h>
    #include <torch/version.h>
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "built_for"};
    PyMODINIT_FUNC PyInit_built_for() {
      PyObject* module = PyModule_Create(&definition);
      PyModule_AddIntConstant(module, "minor", TORCH_VERSION_MINOR);
      PyModule_AddIntConstant(module, "size", c10::elementSize(c10::ScalarType::Float));
      return module;
    }
"""


@full
def test_an_extension_is_compiled_against_each_stacks_own_torch(real):
    real.write("extension/setup.py", EXTENSION)
    real.write("extension/built_for.cpp", SOURCE)
    real.matrix({name: [*STACKS[name], "./extension"] for name in ("torch2.8", "torch2.13")})
    ask = ["python", "-c", "import torch, built_for; print(built_for.minor, built_for.size)"]
    assert [real.run("shell", name, "--", *ask).out.strip() for name in ("torch2.8", "torch2.13")] == ["8 4", "13 4"]


@full
@pytest.mark.parametrize(
    ("spreader", "names"),
    [("srun -n 2", ["SLURM_PROCID", "SLURM_LOCALID"]), ("mpirun -np 2", ["OMPI_COMM_WORLD_RANK"])],
)
def test_the_ranks_get_the_variables_of_srun_and_mpirun(real, spreader, names):
    _, ranks = started(real, f"{spreader} python noting.py")
    assert [[told["variables"][name] for name in names] for told in ranks] == [["0"] * len(names), ["1"] * len(names)]
    assert "srun" not in spreader or ranks[0]["variables"]["SLURM_NTASKS_PER_NODE"] == "2"


@full
def test_packages_that_were_on_the_path_before_the_command_stay(real):
    before, added = (str(real.folder / name / "site-packages") for name in ("module", "other"))
    real.write("train.sh", f"PYTHONPATH=$PYTHONPATH:'{added}' torchrun --nproc-per-node 1 noting.py")
    _, (told,) = started(real, "bash train.sh", env={"PYTHONPATH": before})
    assert before in told["variables"]["PYTHONPATH"] and added not in told["variables"]["PYTHONPATH"]


@full
@pytest.mark.parametrize(
    "launcher", ["deepspeed --no_local_rank", "torchrun --nproc-per-node auto", "accelerate launch"]
)
def test_a_launcher_that_names_no_number_gets_every_device(real, launcher):
    workload = {"script": f"{launcher} splittable.py", "checks": NO_SLOW_CHECKS, "steps": 2}
    on_the_stand_in(real, {"it": {**workload, "install": ["accelerate==1.16.0"]}})
    machine.add_gaudis([0, 1, 2])
    real.run("run")
    assert [real.row()[name] for name in ("status", "ranks")] == ["passed", "3"]


@full
def test_running_out_of_memory_on_fewer_ranks_than_the_launchers_is_no_failure(real):
    real.write(
        "full.py",
        "import torch\ntorch.distributed.init_process_group('gloo')\nraise torch.OutOfMemoryError('out of memory')",
    )
    on_the_stand_in(real, {"it": {"script": "torchrun --nproc-per-node 8 full.py"}})
    real.run("run", expect=3)
    assert "it ran on 2 ranks instead of 8" in real.row()["error"]
