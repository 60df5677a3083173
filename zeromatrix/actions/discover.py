"""Finds a repository's training script, its DeepSpeed config and its requirements, without running any of them."""

import ast
import contextlib
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from zeromatrix.base.errors import UsageError
from zeromatrix.base.files import read_user_text
from zeromatrix.matrix import accelerate_config, ds_config, requirement_files, script
from zeromatrix.tasks.sources import checkout_files

DEEPEST, MAX_MB = 4, 16
STARTS_TRAINING = re.compile(r"deepspeed\.initialize|initialize|(\w+\.)*(\w*Trainer|Accelerator)")
TAKES_TRAINING_ARGUMENTS = re.compile(r"(\w+\.)*(HfArgumentParser|TrlParser)")
ACCELERATE_FILE = re.compile(r"^distributed_type:\s*['\"]?DEEPSPEED", re.MULTILINE | re.IGNORECASE)


@dataclass(frozen=True)
class Script:
    path: str
    calls: list[ast.Call]
    texts: set[str]
    source: str

    def makes(self, callee: str | re.Pattern[str]) -> bool:
        return any(re.fullmatch(callee, ast.unparse(call.func)) for call in self.calls)

    @property
    def options(self) -> dict[str, bool]:
        """The options that the script gives argparse, each with whether it is required."""
        found = {}
        for call in self.calls:
            names = [each.value for each in call.args if isinstance(each, ast.Constant) and isinstance(each.value, str)]
            if names and ast.unparse(call.func).endswith(".add_argument"):
                keys = {each.arg: ast.unparse(each.value) for each in call.keywords}
                if not keys.get("action", "").startswith("'store_"):
                    positional = not names[0].startswith("-") and keys.get("nargs") not in ("'?'", "'*'")
                    found[max(names, key=len)] = positional or keys.get("required") == "True"
        return found


@dataclass(frozen=True)
class FoundTraining:
    name: str
    script: str
    command: str
    config: str | None
    stage: int | None
    # Required options for which only the user knows a value.
    unfilled: list[str]


@dataclass(frozen=True)
class Found:
    training: FoundTraining | None
    requirements: str | None
    # The scripts and configs that were not taken.
    others: list[str]


def discover(root: Path) -> Found:
    names = [name for name in checkout_files(root) if _is_near(PurePosixPath(name))] if root.is_dir() else []
    names.sort(key=lambda name: (name.count("/"), "train" not in name.lower(), name))
    scripts = list(_scripts(root, names))
    configs = [name for name in names if _is_config(root / name)]
    requirements = next((name for name in sorted(names, key=_is_no_lock) if _pins_deepspeed(root, name)), None)
    training = _training(root, scripts[0], configs) if scripts else None
    others = [
        *(each.path for each in scripts[1:]),
        *(name for name in configs if not training or name != training.config),
    ]
    return Found(training, requirements, others)


def _is_near(path: PurePosixPath) -> bool:
    aside = any(part.startswith(".") or part in ("tests", "test", "site-packages") for part in path.parts)
    return len(path.parts) <= DEEPEST and not aside


def _is_no_lock(name: str) -> tuple[int, bool, bool]:
    return name.count("/"), not requirement_files.LOCK_FILE.fullmatch(name), name != "requirements.txt"


def _text(path: Path) -> str:
    with contextlib.suppress(UsageError):
        return read_user_text(path, MAX_MB)
    return ""


def _scripts(root: Path, names: Sequence[str]) -> Iterator[Script]:
    for name in (name for name in names if name.endswith(".py")):
        source = _text(root / name)
        if re.search("deepspeed|transformers|accelerate|trl", source):
            with contextlib.suppress(SyntaxError, RecursionError):
                nodes = list(ast.walk(ast.parse(source)))
                texts = {each.value for each in nodes if isinstance(each, ast.Constant) and isinstance(each.value, str)}
                found = Script(name, [each for each in nodes if isinstance(each, ast.Call)], texts, source)
                if found.makes(STARTS_TRAINING):
                    yield found


def _is_config(path: Path) -> bool:
    if path.suffix.lower() in accelerate_config.SUFFIXES:
        return bool(ACCELERATE_FILE.search(_text(path)))
    return path.suffix.lower() in ds_config.SUFFIXES and ds_config.is_one(path)


def _pins_deepspeed(root: Path, name: str) -> bool:
    if not (requirement_files.LOCK_FILE.fullmatch(name) or re.fullmatch(r".*requirements.*\.txt", name)):
        return False
    # Its own text counts too, so that a file with a fault is taken and the fault is then named.
    with contextlib.suppress(UsageError):
        listed = requirement_files.read(requirement_files.Reference(name), root).packages
        return any("deepspeed" in each.requirement.text.lower() for each in listed)
    return "deepspeed" in _text(root / name).lower()


def _training(root: Path, found: Script, configs: Sequence[str]) -> FoundTraining:
    named = [
        name for name in configs if any(PurePosixPath(text).name == PurePosixPath(name).name for text in found.texts)
    ]
    config = next(iter([*named, *configs]), None)
    options = found.options
    if found.makes(TAKES_TRAINING_ARGUMENTS):
        options = {"--deepspeed": False, "--output_dir": False, **options}
    if found.makes(r"(\w+\.)?add_config_arguments"):
        options["--deepspeed_config"] = False
    values = {name: "{output}" for name in options if re.fullmatch(r"--out(put)?([_-]dir)?", name)}
    # A plain --config counts last, as it may be the script's own.
    takers = [
        *filter(script.CONFIG_OPTION.fullmatch, options),
        *(name for name in options if re.search("config|^ds$", name)),
    ]
    if config and takers:
        values[takers[0]] = "{ds_config}"
    words = [shlex.quote(found.path)]
    for name, value in sorted(values.items(), key=lambda entry: entry[1]):
        words += [name, value] if name.startswith("-") else [value]
    if config and not takers and "argv[1]" in found.source:
        words.append("{ds_config}")
    return FoundTraining(
        script.workload_name([found.path]),
        found.path,
        " ".join(words),
        config,
        stage=_stage(root / config) if config else None,
        unfilled=[name for name, required in options.items() if required and name not in values],
    )


def _stage(path: Path) -> int | None:
    if path.suffix.lower() in accelerate_config.SUFFIXES:
        stated = re.search(r"^\s+zero_stage:\s*([0-3])", _text(path), re.MULTILINE)
        return int(stated[1]) if stated else None
    zero = ds_config.parsed(path).get("zero_optimization", {})
    stage = zero.get("stage", 0) if isinstance(zero, dict) else None
    return int(stage) if isinstance(stage, (int, float)) and float(stage) in (0, 1, 2, 3) else None
