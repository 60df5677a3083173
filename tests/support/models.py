"""Workload modules for real cells."""

import textwrap

from tests.support.workspace import shipped_stack

TEMPLATE = """\
import ctypes, os, pathlib, signal, subprocess, sys, time
import torch

RANK = int(os.environ["RANK"])
calls = []
{top}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(16, 16)
        self.second = torch.nn.Linear(16, 16)

    def forward(self, x):
        x = self.first(x)
{forward}
        return self.second(x)


def model():
    calls.append("model")
{model}
    return Model()


def batch():
    calls.append("batch")
{batch}
    return torch.randn(4, 16)
"""


def module(top="", forward="", model="", batch=""):
    """Two Linear layers, with code planted at the given places."""
    indents = {"top": 0, "forward": 8, "model": 4, "batch": 4}
    code = {"top": top, "forward": forward, "model": model, "batch": batch}
    return TEMPLATE.format(
        **{name: textwrap.indent(textwrap.dedent(text).strip("\n"), " " * indents[name]) for name, text in code.items()}
    )


def plant(work, text, stack="torch2.13", writes=(), **settings):
    work.write("mine.py", text)
    work.matrix(
        {stack: shipped_stack(stack)}, workloads={"mine": {"module": "mine.py", "writes": list(writes)}}, **settings
    )


def marked_lines(text):
    return [number for number, line in enumerate(text.splitlines(), 1) if line.endswith("# here")]
