"""The name that a local checkout gives itself, read without running any of it."""

import ast
import configparser
import contextlib
from pathlib import Path

from zeromatrix.base import toml


def stated_name(checkout: Path) -> str | None:
    for file, read in (("pyproject.toml", _in_pyproject), ("setup.py", _in_setup_py), ("setup.cfg", _in_setup_cfg)):
        # The build names the fault of a file that can't be read.
        with contextlib.suppress(OSError, ValueError, SyntaxError, RecursionError, AttributeError, configparser.Error):
            name = read((checkout / file).read_text("utf-8-sig", "replace"))
            if name and isinstance(name, str):
                return name
    return None


def _in_pyproject(text: str) -> object:
    document = toml.loads(text)
    return document.get("project", {}).get("name") or document.get("tool", {}).get("poetry", {}).get("name")


def _in_setup_py(text: str) -> object:
    module = ast.parse(text)
    assigned = {
        ast.unparse(target): node.value
        for node in module.body
        if isinstance(node, ast.Assign)
        for target in node.targets
    }
    for node in ast.walk(module):
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == "setup":
            for keyword in node.keywords:
                if keyword.arg == "name":
                    return ast.literal_eval(assigned.get(ast.unparse(keyword.value), keyword.value))
    return None


def _in_setup_cfg(text: str) -> object:
    parser = configparser.RawConfigParser()
    parser.read_string(text)
    return parser.get("metadata", "name", fallback=None)
