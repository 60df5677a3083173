"""The committed files that come from the code. `nox -s generate` writes them, and a test holds them current."""

from pathlib import Path

from releases import page
from zeromatrix.actions.init.writing import json_schema
from zeromatrix.base.files import write_whole
from zeromatrix.cells.project import Project
from zeromatrix.ci.github import GitHub
from zeromatrix.faults import catalogue

ROOT = Path(__file__).resolve().parents[1]


def generated():
    own, example = (Project.load(folder / "matrix.yaml") for folder in (ROOT, ROOT / "examples/deepspeed"))
    return {
        ROOT / "matrix.schema.json": json_schema(),
        ROOT / "docs/releases.md": page.render(catalogue.shipped()),
        own.root / GitHub.path: GitHub(own, own.root, ".").render(),
        example.root / GitHub.path: GitHub(example, example.root, example.matrix.file.ci.install).render(),
    }


if __name__ == "__main__":
    for path, text in generated().items():
        write_whole(path, text)
