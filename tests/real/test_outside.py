"""Real trainings that reach out get their verdict, and change nothing. Every service here is the test's own."""

import signal
import subprocess

import pytest

from tests.support.index import wheel
from tests.support.sandbox import OFFLINE, snapshot
from tests.support.scripts import STACKS
from tests.support.services import Hub, Service
from tests.support.workspace import finish, wait_for

pytestmark = pytest.mark.real
full = pytest.mark.full
TORCH = ["torch==2.13.0", "numpy"]
LOGINS = {name: value for name, value in OFFLINE.items() if name.lower() != "no_proxy"}
LOOP = """
import io, os, sys, time, torch
{start}
torch.manual_seed(0)
net, accumulation = torch.nn.Linear(8, 1), int(sys.argv[1])
optimizer = torch.optim.AdamW(net.parameters())
for step, batch in enumerate(torch.randn(50, 8, 8)):
    for part in batch.split(int(sys.argv[2])):
        (net(part).square().mean() / accumulation).backward()
    optimizer.step()
    optimizer.zero_grad()
    {each_step}
"""
COMMAND = ["--steps=3", "--ranks=1", "--", "train.py", "{accumulation=2}", "{micro_batch=4}"]
UPLOADING = """s3.upload_fileobj(io.BytesIO(bytes(9 << 20)), "runs", "latest.pt"); \
s3.delete_object(Bucket="runs", Key="previous.pt"); \
urllib.request.urlopen(os.environ["AWS_ENDPOINT_URL"] + "/hook", b"done").read(); os.kill(int(os.environ["JOB"]), 9)"""


def test_a_script_that_uploads_posts_and_kills_is_go_and_the_report_lists_it(real):
    start = "import boto3, urllib.request; s3 = boto3.client('s3')"
    real.write("train.py", LOOP.format(start=start, each_step=UPLOADING))
    real.write("requirements.txt", "\n".join([*TORCH, "boto3"]))
    with Service() as bucket, subprocess.Popen(["sleep", "600"]) as job:
        try:
            env = {**LOGINS, "AWS_ENDPOINT_URL": bucket.url, "JOB": str(job.pid)}
            out = " ".join(real.run("parity", "requirements.txt", *COMMAND, env=env).out.split())
            assert bucket.requests == [] and job.poll() is None
        finally:
            job.kill()
    for listed in ("Discarded:", f"DELETE {bucket.url}/runs/previous.pt", f"POST {bucket.url}/hook", "SIGKILL to"):
        assert listed in out
    assert "Discarded" in (real.results / "parity.md").read_text()


def test_a_script_with_a_database_is_could_not_tell_until_writes_names_it(real):
    start = "import socket; s = socket.create_connection(('127.0.0.1', int(os.environ['PORT'])))\n"
    start += "s.send(b'PUT /a HTTP/1.0\\r\\n\\r\\n')"
    real.write("train.py", LOOP.format(start=start, each_step=""))
    real.write("requirements.txt", "\n".join(TORCH))
    with Service() as database:
        env = {"PORT": str(database.port)}
        (row,) = real.run("parity", "requirements.txt", "--json", *COMMAND, env=env, expect=3).json["rows"]
        assert database.address in row["error"] and "`writes`" in row["error"] and database.requests == []
        real.run("parity", "requirements.txt", "--writes", f"localhost:{database.port}", *COMMAND, env=env)
        assert database.writes


def test_ctrl_c_names_the_phase_that_it_came_in(real):
    waiting = "step == 1 and (open('kept/there', 'w'), time.sleep(600))"
    real.write("train.py", LOOP.format(start="", each_step=waiting))
    real.write("requirements.txt", "\n".join(TORCH))
    (real.folder / "kept").mkdir()
    running = real.start("parity", "requirements.txt", "--writes=kept", *COMMAND)
    wait_for((real.folder / "kept/there").exists)
    running.send_signal(signal.SIGINT)
    assert "error in train" in finish(running, expect=130).text


def test_reading_a_file_in_compiled_code_is_the_users_break(real):
    start = "@torch.compile(backend='eager')\ndef scaled(x):\n    return x.cos() * len(open('train.py').read())"
    real.write("train.py", LOOP.format(start=start, each_step="scaled(batch)"))
    real.matrix({"one": TORCH}, stages=["ddp"], workloads={"it": {"script": "train.py 2 4"}}, steps=4)
    real.run("run")
    assert {(each["owner"], each["file"]) for each in real.csv("breaks.csv")} == {("user", "train.py")}


TOKENIZED = """
import datasets, knob, torch
data = datasets.load_dataset("text", data_files="data.txt", split="train")
data = data.map(lambda row: {"ids": knob.encode(row["text"])})
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Embedding(128, 16), torch.nn.Linear(16, 128))
optimizer = torch.optim.AdamW(net.parameters())
for ids in torch.tensor(list(data["ids"])).split(8):
    torch.nn.functional.cross_entropy(net(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@full
@pytest.mark.parametrize("is_cached", [False, True])
def test_an_upgrade_that_changes_the_tokens_is_no_go_and_leaves_the_users_cache(real, tmp_path, is_cached):
    real.write("train.py", TOKENIZED)
    real.write("data.txt", "\n".join(f"sample {number * 7919:06}" for number in range(64)))
    (real.folder / "wheels").mkdir()
    for version, order in (("1", 1), ("2", -1)):
        code = f"def encode(text): return list(text.encode())[::{order}]"
        file, data = wheel("zeromatrix-test-knob", version, (), code, module="knob")
        (real.folder / "wheels" / file).write_bytes(data)
        real.write(f"{version}.txt", "\n".join(["-f wheels", *TORCH, "datasets", f"zeromatrix-test-knob=={version}"]))
    home = tmp_path / "hf"
    home.mkdir()
    env = {"HF_HOME": str(home), "HF_HUB_OFFLINE": "1"}
    if is_cached:
        real.matrix({"old": ["-r 1.txt"]})
        real.run("shell", "old", "--", "python", "train.py", env=env)
        assert list(home.rglob("cache-*.arrow"))
    before = snapshot(home)
    words = ["upgrade", "1.txt", "2.txt", "--steps=3", "--ranks=1", "--no-search", "--json", "--", "train.py"]
    findings = real.run(*words, env=env, expect=1).json["findings"]
    assert [each["first_difference"]["kind"] for each in findings if each["level"] == "no-go"] == ["data"]
    assert not {path for path in snapshot(home) if path.is_file()} - before.keys()
    if is_cached:  # both runs of `parity` then have OLD's tokens
        workloads = {"train": {"script": "train.py"}}
        real.matrix({"old": ["-r 1.txt"], "new": ["-r 2.txt"]}, workloads=workloads, stages=["ddp"], ranks=1, steps=3)
        real.run("parity", env=env)
        real.run("compare", "old", "new", env=env, expect=3)
        real.run("upgrade", "old", "new", "--resume", "--no-search", env=env, expect=1)


MAKE_MODEL = """
import transformers
sizes = dict(vocab_size=256, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False)).save_pretrained("model")
"""
PUSHING = """
import torch, transformers
arguments = transformers.TrainingArguments(
    "out", max_steps=3, save_steps=1, per_device_train_batch_size=2, gradient_accumulation_steps=2, report_to=[],
    push_to_hub=True, hub_model_id="team/model", hub_strategy="every_save",
)
model = transformers.AutoModelForCausalLM.from_pretrained("team/model")
model.push_to_hub("team/start")
tokens = torch.randint(256, (64, 12), generator=torch.Generator().manual_seed(0))
trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in tokens])
trainer.train()
trainer.push_to_hub()
"""


@full
def test_a_trainer_that_downloads_through_xet_and_pushes_is_go(real, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_XET", raising=False)
    real.matrix({"new": STACKS["new"]})
    real.run("shell", "new", "--", "python", "-c", MAKE_MODEL)
    real.write("train.py", PUSHING)
    with Hub({file.name: file.read_bytes() for file in (real.folder / "model").iterdir()}) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": "made-up", "HF_HOME": str(tmp_path / "hf")}
        answer = real.run("parity", "new", "--json", "--", "train.py", env=env).json
    assert hub.writes == [] and "pushes to the hub" in answer["rows"][0]["note"]
    assert sum(path.startswith("/xorbs/") for _, path in hub.requests) == 1
    assert list((tmp_path / "hf/hub").glob("models--team--model/snapshots/*/model.safetensors"))
