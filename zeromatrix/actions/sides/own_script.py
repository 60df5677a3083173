"""The workload that a command line after `--` stands for."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from zeromatrix.base.errors import UsageError
from zeromatrix.matrix import ds_config, script
from zeromatrix.matrix.load import Matrix
from zeromatrix.matrix.schema import Workload
from zeromatrix.matrix.stage_guess import guessed_stage
from zeromatrix.protocol.stages import USUAL_STAGE, Stage


def with_script(matrix: Matrix, typed: Sequence[str]) -> Matrix:
    """`matrix` with that script as its only workload."""
    try:
        words = script.parse(shlex.join(typed))
    except ValueError as error:
        raise UsageError(f"after --: {error}") from None
    if missing := script.missing_file(words, matrix.root):
        raise UsageError(f"after --: no file {missing!r}")
    if "{ds_config}" in " ".join(words):
        raise UsageError("after --: write the path of the config in place of {ds_config}")
    config = None
    # Any other command stays as it is written, since its launcher may read the file too.
    if script.command(words, matrix.root).is_python and (at := _config_position(words, matrix.root)) is not None:
        option, equals, config = words[at].rpartition("=")
        words[at] = f"{option}{equals}{{ds_config}}"
    name = script.workload_name(words)
    workload = Workload(script=shlex.join(words), ds_config=config)
    own = ds_config.read(matrix.root / config, for_script=True) if config else {}
    return replace(matrix, workloads={name: workload}, ds_configs={name: own}, launchers={})


def likely_stage(matrix: Matrix) -> Stage:
    """The ZeRO stage in the script's config, or the engine that its command seems to name. Only a run can be sure."""
    ((name, workload),) = matrix.workloads.items()
    stage = matrix.ds_configs[name].get("zero_optimization", {}).get("stage", 0)
    if not workload.ds_config:
        return guessed_stage(script.parse(workload.script or ""), matrix.root)
    if stage not in (0, 1, 2, 3, "auto"):
        raise UsageError(f"{workload.ds_config}: {stage!r} is not a ZeRO stage; choose from 0, 1, 2, 3")
    return USUAL_STAGE if stage == "auto" else int(stage)


def _config_position(words: Sequence[str], root: Path) -> int | None:
    """Which word names the ds_config: the value of an option such as --deepspeed, or a file that looks like one."""
    files = {at: word.rpartition("=")[2] for at, word in enumerate(words) if word.lower().endswith(ds_config.SUFFIXES)}
    for at, file in files.items():
        if script.CONFIG_OPTION.fullmatch(words[at].rpartition("=")[0] or words[at - 1]):
            if not (root / file).is_file():
                raise UsageError(f"after --: no file {file!r}")
            return at
    return next((at for at, file in files.items() if ds_config.is_one(root / file)), None)
