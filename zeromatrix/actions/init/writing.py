"""Writes a starting matrix.yaml and noxfile into the user's repository."""

import json
import math
import os
import shlex
from importlib import resources
from pathlib import Path

import yaml
from jinja2 import Environment, StrictUndefined

from zeromatrix.actions.init.training import FoundTraining, ProjectContents
from zeromatrix.base.files import write_whole
from zeromatrix.base.secrets import with_variables_for_secrets
from zeromatrix.base.text import some
from zeromatrix.ci.origin import origin
from zeromatrix.matrix.schema import MatrixFile
from zeromatrix.model.accelerators import accelerator_here
from zeromatrix.pages.output import RESULTS_IGNORE


def json_schema() -> str:
    return json.dumps(MatrixFile.model_json_schema(), indent=1) + "\n"


def _yaml(text: str) -> str:
    return yaml.safe_dump(text, width=math.inf, allow_unicode=True).removesuffix("...\n").strip()


def _matrix_text(template: str, found: ProjectContents) -> str:
    jinja = Environment(trim_blocks=True, keep_trailing_newline=True, undefined=StrictUndefined)
    jinja.filters["yaml"] = _yaml
    training = found.training
    return jinja.from_string(template).render(
        training=training,
        stages="[2, 3]" if training is None or training.stage is None else f"[{training.stage}]",
        install=found.install,
        # The pins that stand in for missing requirements are for the CPU.
        accelerator=accelerator_here() if found.install else "cpu",
    )


def remarks(found: ProjectContents) -> list[str]:
    """What was taken into matrix.yaml, and what the user must still add."""
    training, lines = found.training, []
    if training is None:
        lines.append("It found no training that it can be sure of, so the built-in model `mlp` stands in for yours.")
        if found.others:
            lines.append(f"Perhaps one of these starts yours: {some(found.others)}.")
    elif training.script:
        files = " and ".join(filter(None, [training.script, training.config]))
        lines.append(f"It guessed the training from {files}; check its `script` line.")
        if training.unfilled:
            lines.append(f"Add values for {', '.join(training.unfilled)} to that line.")
        if found.others:
            lines.append(f"Found too, and left out: {some(found.others)}.")
    else:
        lines.append(f"It trains with: {training.command}")
    if training and training.placeholders:
        lines.append(
            f"For a stronger test of the batch split, write {' '.join(training.placeholders)} in that command."
        )
    if training is None or training.script:
        lines.append("To name your own, paste the line that starts it as `script`, or after `zeromatrix init --`.")
    if found.install:
        lines.append(f"It installs {', '.join(entry.removeprefix('-r ') for entry in found.install)}.")
    elif training:
        lines.append("No file here lists the requirements, so add what the training needs to `install`.")
    return lines


def as_workload(training: FoundTraining) -> str:
    keys = {"script": training.command, **({"ds_config": training.config} if training.config else {})}
    return yaml.safe_dump({"workloads": {training.name: keys}}, width=math.inf, allow_unicode=True, sort_keys=False)


def init(matrix: Path, found: ProjectContents) -> dict[Path, bool]:
    """Each file, and whether it was written: one that exists is left as it is."""
    folder, templates = matrix.parent, resources.files("zeromatrix") / "templates"
    source = shlex.quote(with_variables_for_secrets(origin(folder).requirement, "TOKEN"))
    advice = f"zeromatrix is not installed beside nox. Install it with: pip install {source}"
    noxfile = (templates / "noxfile.py.txt").read_text("utf-8").replace("@ADVICE@", repr(advice))
    if matrix.name != "matrix.yaml":
        noxfile = noxfile.replace("register(__file__)", f"register(__file__, {matrix.name!r})")
    files = {
        matrix: _matrix_text((templates / "matrix.yaml.jinja").read_text("utf-8"), found),
        folder / "noxfile.py": noxfile,
        folder / "matrix.schema.json": json_schema(),
    }
    if not os.path.lexists(folder / "results"):  # a results folder of the user's own must not be hidden from git
        files[folder / "results" / ".gitignore"] = RESULTS_IGNORE
    written = {path: not os.path.lexists(path) for path in files}
    for path in filter(written.get, files):
        write_whole(path, files[path])
    return written
