"""Cuts a stand-alone script for one recipe from the source of `program/`, so that it runs what the trial ran."""

from __future__ import annotations

import ast
import pprint
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .recipe import Recipe

MODULES = ("model", "reference", "training", "export", "judge", "standalone")
RECIPE = "recipe"
# All that an expression may hold if its value is to be known as the script is written.
CONSTANT = (
    ast.Constant,
    ast.Tuple,
    ast.Compare,
    ast.UnaryOp,
    ast.BinOp,
    ast.cmpop,
    ast.unaryop,
    ast.operator,
    ast.Load,
)


def script_of(recipe: Recipe, cause: str, seen: str, extensions: Sequence[str] = ()) -> str:
    """`seen` says on which stack it went wrong, and how. `extensions` of torch, such as IPEX, may be the cause."""
    settings = asdict(recipe)
    tables = {name.upper(): value for name, value in settings.items() if isinstance(value, dict)}
    source = [Path(__file__).with_name("program").joinpath(f"{name}.py").read_text("utf-8") for name in MODULES]
    body = [_Specialiser(settings).visit(node) for text in source for node in ast.parse(text).body]
    kept = _reachable(body, "main")
    used = {name for node in kept for name in _names(node)}
    notes = [
        f"Fails with {cause}",
        seen,
        f"Run it with `python`. It needs only {', '.join(['torch', *extensions])} and DeepSpeed, and exits 1 if wrong.",
    ]
    first = [f"import {name}" for name in ("torch", *extensions)] if extensions else []
    return "\n\n\n".join(
        [
            "\n".join(
                [*(f"# {line}" for note in notes for line in textwrap.wrap(note, 110)), *first, _imports(body, used)]
            ),
            "\n".join(
                f"{name} = {pprint.pformat(value, width=110, sort_dicts=False)}" for name, value in tables.items()
            ),
            *(ast.unparse(ast.fix_missing_locations(node)) for node in kept),
            "if __name__ == '__main__':\n    main()\n",
        ]
    )


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _imports(body: list[ast.stmt], used: set[str]) -> str:
    lines = set()
    for node in body:
        if isinstance(node, ast.Import):
            lines |= {f"import {alias.name}" for alias in node.names if alias.name.partition(".")[0] in used}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            lines |= {f"from {node.module} import {alias.name}" for alias in node.names if alias.name in used}
    return "\n".join(sorted(lines, key=lambda line: (line.startswith("from"), line)))


def _reachable(body: list[ast.stmt], entry: str) -> list[ast.stmt]:
    """The definitions that `entry` needs, in their own order."""
    defined: dict[str, ast.stmt] = {}
    for node in body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            defined[node.name] = node
        elif isinstance(node, ast.Assign):
            defined[ast.unparse(node.targets[0])] = node
    wanted, waiting = set(), [entry]
    while waiting:
        wanted.add(name := waiting.pop())
        waiting += _names(defined[name]) & defined.keys() - wanted
    return [node for name, node in defined.items() if name in wanted]


def _is_recipe(node: ast.AST) -> bool:
    return (isinstance(node, ast.Name) and node.id == RECIPE) or (
        isinstance(node, ast.Attribute) and node.attr == RECIPE
    )


class _Specialiser(ast.NodeTransformer):
    """Puts the recipe's values in, and takes out the branches that they rule out, the recipe itself and the types."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings

    def generic_visit(self, node: Any) -> Any:
        node = super().generic_visit(node)
        if isinstance(node, (ast.Compare, ast.UnaryOp, ast.BinOp)) and all(
            isinstance(each, CONSTANT) for each in ast.walk(node)
        ):
            return ast.Constant(eval(ast.unparse(node)))
        if isinstance(getattr(node, "body", None), list):
            ends = [index for index, each in enumerate(node.body) if isinstance(each, ast.Return)]
            node.body = (node.body[: ends[0] + 1] if ends else node.body) or [ast.Pass()]
        return node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if not _is_recipe(node.value):
            return self.generic_visit(node)
        value = self.settings[node.attr]
        return ast.Name(node.attr.upper(), ast.Load()) if isinstance(value, dict) else ast.Constant(value)

    def visit_Assign(self, node: ast.Assign) -> Any:
        return None if _is_recipe(node.targets[0]) else self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        node.returns = None
        node.args.args = [argument for argument in node.args.args if argument.arg != RECIPE]
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.arg(node.arg)

    def visit_Call(self, node: ast.Call) -> Any:
        node.args = [argument for argument in node.args if not _is_recipe(argument)]
        self.generic_visit(node)
        if ast.unparse(node.func) == "getattr" and len(node.args) == 2 and isinstance(node.args[1], ast.Constant):
            return ast.Attribute(node.args[0], str(node.args[1].value), ast.Load())
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        self.generic_visit(node)
        deciding = isinstance(node.op, ast.Or)
        while len(node.values) > 1 and isinstance(first := node.values[0], ast.Constant):
            if bool(first.value) == deciding:
                return first
            del node.values[0]
        return node if len(node.values) > 1 else node.values[0]

    def visit_If(self, node: ast.If | ast.IfExp) -> Any:
        self.generic_visit(node)
        if not isinstance(node.test, ast.Constant):
            return node
        taken = node.body if node.test.value else node.orelse
        return [each for each in taken if not isinstance(each, ast.Pass)] if isinstance(taken, list) else taken

    visit_IfExp = visit_If
