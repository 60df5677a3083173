"""`parity` of commands that this machine can't run as they are."""

import json
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from bench.cells import python_of
from bench.scripts import TRAINER_CONFIG, TRAINER_STACKS
from bench.timing import ON_A_CPU, ZEROMATRIX, Figure, against, timed, write_matrix
from zeromatrix.cells.project import Project

REQUIREMENTS = [*TRAINER_STACKS["new.txt"], "trl==1.21.0"]
LLAMA_70B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
SFT = (
    "torchrun --nproc-per-node 8 -m trl.scripts.sft --model_name_or_path model --dataset_name chats --output_dir out "
    "--deepspeed zero3.json --bf16 true --gradient_accumulation_steps 8"
)
MOST_SECONDS, MOST_GB = 300, 8


def _python(folder: Path) -> Path:
    (folder / "requirements.txt").write_text("\n".join(REQUIREMENTS))
    write_matrix(folder, {"one": REQUIREMENTS}, stages=[2])
    python = python_of(Project.load(folder / "matrix.yaml"))
    (folder / "matrix.yaml").unlink()
    return python


def _gigabytes(process: psutil.Process) -> float:
    """Of the process and its descendants, with shared pages counted once."""
    try:
        return sum(member.memory_full_info().pss for member in [process, *process.children(recursive=True)]) / 1e9
    except psutil.Error:  # one has just ended
        return 0.0


def _parity(folder: Path, command: str, exit_code: int) -> tuple[float, float]:
    """Its seconds and its peak memory."""
    start, peak = time.perf_counter(), 0.0
    words = [*ZEROMATRIX, "parity", "requirements.txt", "--", *command.split()]
    with (folder / "output.txt").open("w") as output:
        process = psutil.Popen(words, cwd=folder, stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            peak = max(peak, _gigabytes(process))
            time.sleep(0.5)
    if process.returncode != exit_code:
        raise SystemExit(f"{command} ended with code {process.returncode}:\n{(folder / 'output.txt').read_text()}")
    return time.perf_counter() - start, peak


def large_model(folder: Path) -> Iterator[Figure]:
    timed([_python(folder), Path(__file__).parents[1] / "tests/scripts/tiny_chat.py"], folder)
    (folder / "model/model.safetensors").unlink()
    (folder / "model/config.json").write_text(json.dumps(LLAMA_70B))
    zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
    (folder / "zero3.json").write_text(json.dumps({**TRAINER_CONFIG, "zero_optimization": zero}))
    for what, planted, exit_code in (
        ("go", "", 0),
        ("no-go, for a mean of the ranks' means", "--average_tokens_across_devices false", 1),
    ):
        seconds, gigabytes = _parity(folder, f"{SFT} {planted}", exit_code)
        yield Figure(
            f"`parity` of trl's SFT with a 70B config at ZeRO-3: {what}",
            f"{seconds:.0f} s and {gigabytes:.1f} GB",
            f"{MOST_SECONDS} s and {MOST_GB} GB",
            seconds <= MOST_SECONDS and gigabytes <= MOST_GB,
        )


def without_bf16(folder: Path) -> Iterator[Figure]:
    python, script = _python(folder), shutil.copy(Path(__file__).with_name("bf16_script.py"), folder)
    timed([python, script, "0"], folder)  # downloads the model
    variables = {**ON_A_CPU, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    ours = timed([*ZEROMATRIX, "parity", "requirements.txt", "--ranks=1", "--", script, "8"], folder, variables)
    theirs = timed([python, script, "8"], folder, variables)
    yield against(
        "`parity` of distilgpt2 in bf16 with AVX2 alone, against 8 bare steps", ours.seconds, theirs.seconds, 1
    )
