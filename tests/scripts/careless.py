"""Writes wherever it likes, in every usual way, and checks that it reads back what it wrote."""

import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import torch

HERE = os.path.dirname(os.path.abspath(__file__))


def write_everywhere():
    import safetensors.torch

    weights = {"w": torch.ones(3)}
    if torch.distributed.get_rank() == 0:
        shutil.rmtree("out")
        os.makedirs("out/last")
        torch.save(weights, "best.pt")
        torch.save(weights, "out/last/partial")
        os.replace("out/last/partial", os.path.join(HERE, "out/last/model.pt"))
        safetensors.torch.save_file(weights, os.path.join(HERE, "model.safetensors"))
        with sqlite3.connect("runs.db") as database:
            database.execute("create table runs (name)")
        subprocess.run("rm linked/old; echo child >> train.log", shell=True, check=True)
        Path("generated.py").write_text("ANSWER = 42")
        Path("kept/tokens").write_text("tokens")
    torch.distributed.barrier()
    assert torch.load("best.pt")["w"].sum() == torch.load("out/last/model.pt")["w"].sum() == 3
    assert safetensors.torch.load_file("model.safetensors")["w"].sum() == 3
    assert sqlite3.connect("runs.db").execute("select * from runs").fetchall() == []
    assert Path("train.log").read_text() == "real\nchild\n"
    assert (os.listdir("out"), os.listdir("linked")) == (["last"], [])
    sys.path_importer_cache.clear()
    assert __import__("generated").ANSWER == 42
