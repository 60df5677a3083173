"""Writes a starting matrix.yaml and noxfile into the user's repository."""

import json
import shlex
from importlib import resources
from pathlib import Path

from zeromatrix.base.files import write_whole
from zeromatrix.ci.origin import origin
from zeromatrix.matrix.schema import MatrixFile

RESULTS_IGNORE = (
    "# Everything here is output, but for the accepted figures.\n*\n!.gitignore\n!baseline.csv\n!README.md\n"
)


def json_schema() -> str:
    return json.dumps(MatrixFile.model_json_schema(), indent=1) + "\n"


def init(matrix: Path) -> dict[Path, bool]:
    """Each file, and whether it was written: one that exists is left as it is."""
    folder, templates = matrix.parent, resources.files("zeromatrix") / "templates"
    source = shlex.quote(origin(folder).requirement)
    advice = f"zeromatrix is not installed beside nox. Install it with: pip install {source}"
    noxfile = (templates / "noxfile.py.txt").read_text("utf-8").replace("@ADVICE@", repr(advice))
    if matrix.name != "matrix.yaml":
        noxfile = noxfile.replace("register(__file__)", f"register(__file__, {matrix.name!r})")
    files = {
        matrix: (templates / "matrix.yaml").read_text("utf-8"),
        folder / "noxfile.py": noxfile,
        folder / "matrix.schema.json": json_schema(),
    }
    if not (folder / "results").exists():  # a results folder of the user's own must not be hidden from git
        files[folder / "results" / ".gitignore"] = RESULTS_IGNORE
    written = {path: not path.exists() for path in files}
    for path in filter(written.get, files):
        write_whole(path, files[path])
    return written
