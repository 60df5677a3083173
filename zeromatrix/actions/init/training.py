"""Finds a repository's training script and its DeepSpeed config, without running anything."""

import ast
import contextlib
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from zeromatrix.actions.init import requirements
from zeromatrix.actions.sides.own_script import likely_stage, with_script
from zeromatrix.base.errors import UsageError
from zeromatrix.base.files import read_user_text
from zeromatrix.base.secrets import with_variables_for_arguments
from zeromatrix.matrix import accelerate_config, ds_config, script
from zeromatrix.matrix.load import Matrix
from zeromatrix.matrix.stage_guess import guessed_stage
from zeromatrix.protocol import options as split_options
from zeromatrix.protocol.stages import Stage, is_zero
from zeromatrix.tasks.sources import checkout_files

DEEPEST, MAX_MB = 4, 16
STARTS_TRAINING = re.compile(r"deepspeed\.initialize|initialize|(\w+\.)*(\w*Trainer|Accelerator)")
TAKES_TRAINING_ARGUMENTS = re.compile(r"(\w+\.)*(HfArgumentParser|TrlParser)")
NO_TRAINING = re.compile(r"bench|example|demo|tutorial|(^|[/_])(docs?/|eval|infer|test)", re.IGNORECASE)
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
    command: str
    config: str | None
    stage: Stage | None
    # The file from which the command was guessed; empty for one that the user has typed.
    script: str = ""
    # Required options for which only the user knows a value.
    unfilled: Sequence[str] = ()
    # The script's options for its batch size and accumulation, each followed by its placeholder.
    placeholders: Sequence[str] = ()

    @property
    def needs_deepspeed(self) -> bool:
        return self.stage is None or is_zero(self.stage)


@dataclass(frozen=True)
class ProjectContents:
    training: FoundTraining | None
    install: list[str]
    # The commands, scripts and configs that were not taken.
    others: list[str]


def discover(root: Path, typed: Sequence[str]) -> ProjectContents:
    names = [name for name in checkout_files(root) if _is_near(PurePosixPath(name))] if root.is_dir() else []
    names.sort(key=lambda name: (name.count("/"), "train" not in name.lower(), name))
    if typed:
        training = _typed(root, typed)
        return ProjectContents(training, requirements.entries(root, names, training.needs_deepspeed), [])
    scripts, programs = list(_scripts(root, names)), _programs(root)
    configs = [name for name in names if _is_config(root / name)]
    likely = [each for each in scripts if not NO_TRAINING.search(each.path)]
    likely = [each for each in likely if "train" in PurePosixPath(each.path).name.lower()] or likely
    # A project with a program of its own is started through that.
    if len(likely) != 1 or programs:
        proposed = _in_the_readme(root, programs) or [each.path for each in likely or scripts]
        return ProjectContents(None, requirements.entries(root, names), proposed)
    training = _training(root, likely[0], configs)
    install = requirements.entries(root, names, training.needs_deepspeed)
    others = [*(each.path for each in scripts), *configs]
    return ProjectContents(
        training, install, [name for name in others if name not in (training.script, training.config)]
    )


def _typed(root: Path, typed: Sequence[str]) -> FoundTraining:
    matrix = with_script(Matrix.bare(root / "matrix.yaml"), typed)
    ((name, workload),) = matrix.workloads.items()
    words = with_variables_for_arguments(script.parse(workload.script or ""))
    command = " ".join(word if re.fullmatch(r"[\w=$-]*\{\w+\}", word) else shlex.quote(word) for word in words)
    proposed = _placeholders(root, words)
    return FoundTraining(name, command, workload.ds_config, likely_stage(matrix), placeholders=proposed)


def _placeholders(root: Path, words: Sequence[str]) -> list[str]:
    """From the command's options, and the defaults that its script gives argparse. Empty unless it has both."""
    values: dict[str, int] = {}
    scripts = _scripts(root, [word for word in words if word.endswith(".py")], any_kind=True)
    for call in (call for found in scripts for call in found.calls if ast.unparse(call.func).endswith(".add_argument")):
        names = [each.value for each in call.args if isinstance(each, ast.Constant) and isinstance(each.value, str)]
        default = next((ast.unparse(each.value) for each in call.keywords if each.arg == "default"), "")
        values |= {max(names, key=len): int(default)} if names and default.isdigit() else {}
    values |= {
        option.prefix.rstrip("=") or words[option.at - 1]: option.value for option in split_options.in_words(words)
    }
    proposed = []
    for placeholder, pattern in (("micro_batch", split_options.BATCH), ("accumulation", split_options.ACCUMULATION)):
        fitting = [name for name in values if name.startswith("-") and pattern.fullmatch(split_options.tidied(name))]
        proposed += [f"{name} {{{placeholder}={values[name]}}}" for name in fitting if len(fitting) == 1]
    is_known = any("per_device_train_batch_size" in option for option in proposed)
    return proposed if len(proposed) == 2 and not is_known and not script.split_placeholders(words) else []


def _programs(root: Path) -> list[str]:
    """The console scripts of the project that lies here."""
    table = re.search(r"(?ms)^\[project\.scripts\](.*?)(^\[|\Z)", _text(root / "pyproject.toml"))
    entries = re.findall(r"(?m)^[\"']?([\w.-]+)[\"']?\s*=", table[1]) if table else []
    return entries + re.findall(r"[\"']([\w.-]+)\s*=\s*[\w.]+:\w+[\"']", _text(root / "setup.py"))


def _in_the_readme(root: Path, programs: Sequence[str]) -> list[str]:
    starts = "|".join(map(re.escape, [*programs, "torchrun", "deepspeed", "accelerate launch"]))
    lines = re.findall(rf"(?m)^(?:\w+=\S+ +)*(?:{starts}) .*", re.sub(r"\s*\\\n\s*", " ", _text(root / "README.md")))
    return [f"`{line.strip()}`" for line in lines if re.search(r"\b(train|sft|\w+\.py)\b", line)][:2]


def _is_near(path: PurePosixPath) -> bool:
    aside = any(part.startswith(".") or part in ("tests", "test", "site-packages") for part in path.parts)
    return len(path.parts) <= DEEPEST and not aside


def _text(path: Path) -> str:
    with contextlib.suppress(UsageError):
        return read_user_text(path, MAX_MB)
    return ""


def _scripts(root: Path, names: Sequence[str], *, any_kind: bool = False) -> Iterator[Script]:
    for name in (name for name in names if name.endswith(".py")):
        source = _text(root / name)
        if any_kind or re.search("deepspeed|transformers|accelerate|trl", source):
            with contextlib.suppress(SyntaxError, RecursionError):
                nodes = list(ast.walk(ast.parse(source)))
                texts = {each.value for each in nodes if isinstance(each, ast.Constant) and isinstance(each.value, str)}
                found = Script(name, [each for each in nodes if isinstance(each, ast.Call)], texts, source)
                if any_kind or found.makes(STARTS_TRAINING):
                    yield found


def _is_config(path: Path) -> bool:
    if path.suffix.lower() in accelerate_config.SUFFIXES:
        return bool(ACCELERATE_FILE.search(_text(path)))
    return path.suffix.lower() in ds_config.SUFFIXES and ds_config.is_one(path)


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
        " ".join(words),
        config,
        script=found.path,
        stage=_stage(root / config) if config else _engine(root, found),
        unfilled=[name for name, required in options.items() if required and name not in values],
        placeholders=_placeholders(root, [found.path]),
    )


def _engine(root: Path, found: Script) -> Stage | None:
    """Without a config, Trainer and accelerate train with one of torch's engines, and a ZeRO cell would be `error`."""
    guess = guessed_stage([found.path], root)
    return None if is_zero(guess) or "deepspeed" in found.source.lower() else guess


def _stage(path: Path) -> int | None:
    if path.suffix.lower() in accelerate_config.SUFFIXES:
        stated = re.search(r"^\s+zero_stage:\s*([0-3])", _text(path), re.MULTILINE)
        return int(stated[1]) if stated else None
    zero = ds_config.parsed(path).get("zero_optimization", {})
    stage = zero.get("stage", 0) if isinstance(zero, dict) else None
    return int(stage) if isinstance(stage, (int, float)) and float(stage) in (0, 1, 2, 3) else None
